"""The rows that have no target: sizes, layouts, formats and layers."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from qfast._backends.choice import backends
from qfast._plan.dtypes import dtype_name, get_format
from qref._formats import ListedFormat, Table, display_name, format_names

from ..work import peers, rounding
from ..work.rounding import View, ours, square, viewed
from .row import Row, Versus

FAMILIES = ("e4m3", "fixed(8,4)", "posit8")
CONTESTED = ("e4m3", "mxfp8", "mxfp4", "nvfp4")  # in the headline

_LARGE, _MEDIUM = 1 << 24, 1 << 20
_FORMATS = ("e4m3", "e5m2", "e2m1", "fixed(8,4)", "posit8", "nf4", "mxfp8", "mxfp4", "nvfp4")
_MODES = ("nearest_even", "stochastic")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def sizes(quick: bool, device: str) -> Iterator[Row]:
    section = f"By size{' on the GPU' * (device == 'cuda')}, float32, out="
    lines = [("e4m3", "nearest_even"), ("e4m3", "stochastic"), ("mxfp4", "nearest_even")]
    for power, (fmt, mode) in product(range(8, 27, 3 if quick else 1), lines):
        run, series = ours(fmt, mode, allocates=False), f"{fmt} {mode}"
        versus = Versus("copy_", rounding.copy)
        yield Row(
            section, f"2^{power} {series}", run, 1 << power, versus, device=device, series=series
        )


def _channels_last(x: Tensor) -> Tensor:
    return x.view(64, 64, 64, 64).permute(0, 3, 1, 2)


def _transposed(x: Tensor) -> Tensor:
    return square(x).T


def _every_other(x: Tensor) -> Tensor:
    return square(x)[:, ::2]


def _dense_half(x: Tensor) -> Tensor:
    return x[: len(x) // 2].view(4096, 2048)


def _half_rows(x: Tensor) -> Tensor:
    return x.view(-1, 128)[:, :64]


def layouts(quick: bool) -> Iterator[Row]:
    """Each beside a copy between the same two layouts."""

    def row(name: str, views: tuple[View, ...], *call: str, **options: Any) -> Row:
        versus = Versus("copy_", viewed(rounding.copy, *views))
        run = viewed(ours(*call, allocates=False, **options), *views)
        return Row(
            "Layouts, in 2^24 float32, out=",
            f"{name}, {' '.join(call)}",
            run,
            _LARGE,
            versus,
            streams=False,
        )

    arrangements: dict[str, tuple[View, ...]] = {
        "channels_last": (_channels_last,),
        "every other column": (_every_other, _dense_half),
        "transposed": (_transposed,),
        "64 of each 128": (_half_rows, lambda out: _dense_half(out).view(-1, 64)),
        "transposed to contiguous": (_transposed, square),
    }
    for name, views in list(arrangements.items())[: 2 if quick else None]:
        yield row(name, views, "e4m3", "nearest_even")
        yield row(name, views, "e4m3", "stochastic")
        yield row(name, views, "mxfp4", axis=1)


def formats(quick: bool, threads: int) -> Iterator[Row]:
    """Each format, dtype and number of threads, beside each peer that has it."""
    counts = sorted({1, threads, *(1 << power for power in range(threads.bit_length()))})
    chosen = ("e4m3", "posit8", "mxfp4") if quick else _FORMATS
    for count, fmt, dtype in product(counts, chosen, _DTYPES[: 2 if quick else 4]):
        if quick and count != threads and dtype != torch.float32:
            continue
        on = f"{count} thread{'s' * (count > 1)}"
        section = f"Formats, 2^20, allocating, {on}"
        name, versus = f"{fmt}, {dtype_name(dtype)}, qfast", Versus("clone", rounding.clone)
        yield Row(section, name, ours(fmt), _MEDIUM, versus, dtype, threads=count)
        # Compiling takes seconds a row, so only the headline's peers are compiled.
        contested = ((torch.float32, 1), (torch.float32, threads), (torch.bfloat16, threads))
        leads = fmt in CONTESTED and (dtype, count) in contested
        rivals = peers.rivals(fmt, dtype, compiled=leads)
        yield from contest(
            section, fmt, dtype, rivals, _MEDIUM, on if leads else None, threads=count
        )


def contest(
    section: str,
    fmt: str,
    dtype: torch.dtype,
    rivals: list[peers.Rival],
    elements: int,
    where: str | None,
    **fields: Any,
) -> Iterator[Row]:
    """Each rival beside qfast. With `where`, they compete for a line of the headline."""
    work, versus = f"{fmt}, {dtype_name(dtype)}", Versus("qfast", ours(fmt))
    for rival in rivals:
        row = (section, f"{work}, {rival.name}", rival.work, elements, versus, dtype, rival.package)
        yield Row(*row, compiled=rival.graphs > 0, contest=where and f"{work}, {where}", **fields)


def listed(quick: bool) -> Iterator[Row]:
    """Each named format that runs on the table kernel, and a float of each kind that flushes."""
    kinds = {name: get_format(name) for name in format_names()}
    specs = [
        n for n, f in kinds.items() if isinstance(f, ListedFormat) and not isinstance(f, Table)
    ]
    specs += ["float(5,10,subnormals=flush)", "float(8,7,subnormals=flush_after)"]
    for spec, mode in product(specs, _MODES[: 1 if quick else 2]):
        yield _beside_a_copy("More families, 2^24 float32, out=", spec, mode, "cpu")


def chosen(specs: Sequence[str]) -> Iterator[Row]:
    devices = ("cpu", "cuda") if "cuda" in backends() else ("cpu",)
    distinct = dict.fromkeys(str(get_format(spec)) for spec in specs)
    for device, spec, mode in product(devices, distinct, _MODES):
        section = f"Chosen formats{' on the GPU' * (device == 'cuda')}, 2^24 float32, out="
        yield _beside_a_copy(section, spec, mode, device)


def _beside_a_copy(section: str, spec: str, mode: str, device: str) -> Row:
    name, versus = display_name(get_format(spec)), Versus("copy_", rounding.copy)
    if "..." in name:  # shortened, so it might be another's too
        name += f" {zlib.crc32(spec.encode()):08x}"
    run = ours(spec, mode, allocates=False)
    return Row(section, f"{name} {mode}", run, _LARGE, versus, device=device)


def halves() -> Iterator[Row]:
    for fmt in ("float16", "bfloat16"):
        versus = Versus("torch's round trip", peers.torch_round_trip(fmt))
        yield Row(
            "Simulated 16-bit floats, 2^20 float32, allocating", fmt, ours(fmt), _MEDIUM, versus
        )


def layers(quick: bool) -> Iterator[Row]:
    """The ratio is the share that rounding the input, the weight and the output adds."""
    section = "Rounding as a share of a layer's forward time"
    calls = [("e4m3", "nearest_even"), ("e4m3", "stochastic"), ("mxfp8", "nearest_even")]
    shapes = {"linear": "linear, 1024 x 1024 x 1024", "conv": "3 x 3 conv, 16 x 64 x 32 x 32"}
    for (layer, shape), (fmt, mode) in product(shapes.items(), calls[: 1 if quick else 3]):
        run, versus = (
            rounding.layer_rounding(layer, fmt, mode),
            Versus("the layer", rounding.layer_alone(layer)),
        )
        yield Row(section, f"{shape}, {fmt} {mode}", run, _MEDIUM, versus, streams=False)
