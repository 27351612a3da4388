"""What is timed, and the targets. The targets are for 2 threads."""

from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any

import torch

import qfast

from ..work import peers, rounding
from ..work.calls import Work
from ..work.rounding import ours
from . import arithmetic, gpu, matrices, models, surveys
from .row import Row, Versus
from .surveys import FAMILIES

LARGE, MEDIUM, SMALL = 1 << 24, 1 << 20, 64
_GROUPED = {"minmax": "uint4", "symmetric": "int4"}  # each rule's usual element


def rows(quick: bool, threads: int = 2, formats: Sequence[str] = ()) -> list[Row]:
    """With `formats`, only a few rows for each of those."""
    if formats:
        return list(surveys.chosen(formats))
    return [
        *_modes(quick),
        *_dtypes(quick),
        *_scaled(quick),
        *_scale_rules(quick),
        *_scaled_bfloat16(quick),
        *_allocating(),
        *surveys.layouts(quick),
        *_peers(),
        *_scaled_peers(quick),
        *_codes(),
        *_portable(),
        *surveys.halves(),
        *surveys.listed(quick),
        *surveys.formats(quick, threads),
        *surveys.layers(quick),
        *models.rows(quick),
        *matrices.rows(quick),
        *arithmetic.rows(quick),
        *_small(),
        *surveys.sizes(quick, "cpu"),
        *(gpu.rows(quick) if "cuda" in qfast.backends() else ()),
    ]


def _modes(quick: bool) -> Iterator[Row]:
    for fmt in FAMILIES:
        for mode in ("nearest_even", "stochastic") if quick else qfast.ROUNDING_MODES:
            versus = Versus("copy_", rounding.copy, at_most=1.6 if "stochastic" in mode else 1.25)
            run = ours(fmt, mode, allocates=False)
            yield Row("2^24 float32, out=", f"{fmt} {mode}", run, LARGE, versus)


def _dtypes(quick: bool) -> Iterator[Row]:
    for fmt in FAMILIES[:1] if quick else FAMILIES:
        for mode in ("nearest_even",) if quick else ("nearest_even", "stochastic"):
            run = ours(fmt, mode, allocates=False)
            for dtype, bound in ((torch.float16, 1), (torch.bfloat16, 1), (torch.float64, 3)):
                name = f"{fmt} {mode}, {str(dtype).removeprefix('torch.')}"
                versus = Versus("float32", run, at_most=bound, dtype=torch.float32)
                yield Row("2^24 other dtypes, out=", name, run, LARGE, versus, dtype)


def _scaled(quick: bool) -> Iterator[Row]:
    def row(name: str, fmt: str, bound: float | None, **options: Any) -> Row:
        run = ours(fmt, allocates=False, **options)
        return Row(
            "4096 x 4096 float32, out=", name, run, LARGE, Versus("copy_", rounding.copy, bound)
        )

    def fp8(block: str) -> str:
        return f"scaled(e4m3,{block},scale=float32,rule=absmax)"

    for name in ("mxfp4",) if quick else ("mxfp4", "mxfp6_e3m2", "mxfp8", "mxint8"):
        yield row(f"{name}, last axis", name, 1.3)
        yield row(f"{name}, first axis", name, 1.6, axis=0)
    yield row("nvfp4", "nvfp4", 2)
    yield row("e4m3 per tensor", fp8("tensor"), 2)
    yield row("nf4, a table of 16", "nf4", 2)
    if not quick:
        yield row("mxfp4 stochastic", "mxfp4", None, rounding="stochastic")
        yield row("nvfp4 16 x 16", "scaled(e2m1,(16,16),scale=e4m3,rule=two_level)", None)
        yield row("e4m3 per channel", fp8("channel"), None, axis=0)
        yield row("e4m3 1 x 128", fp8("128"), None)
        yield row("e4m3 128 x 128", fp8("(128,128)"), None)
        yield row("nf4 in blocks of 64", "scaled(nf4,64,scale=float32,rule=absmax)", None)
        yield row("uint8, given scale", "uint8", None, scale=0.02, zero_point=128)
        for size, bound in ((256, 2.5), (65536, 6)):
            # Even steps are the easiest to search, so there are uneven ones too.
            even = [8 * (i / size) - 4 for i in range(size)]
            uneven = [NormalDist().inv_cdf((i + 0.5) / size) for i in range(size)]
            yield row(f"a table of {size}", f"table({even})", bound)
            yield row(f"a table of {size} normal quantiles", f"table({uneven})", bound)


def _grouped(element: str, rule: str, block: int = 128, scale: str = "float16") -> str:
    return f"scaled({element},{block},scale={scale},rule={rule})"


def _scale_rules(quick: bool) -> Iterator[Row]:
    def row(name: str, run: Work, versus: Versus) -> Row:
        return Row("4096 x 4096 float32, out=", name, run, LARGE, versus)

    def into(fmt: str, **options: Any) -> Work:
        return ours(fmt, allocates=False, **options)

    copy, two_copies = Versus("copy_", rounding.copy), Versus("copy_", rounding.copy, 2)
    for rule, element in _GROUPED.items():
        yield row(f"{element} {rule}, groups of 128", into(_grouped(element, rule)), two_copies)
    yield row("nvfp4_4over6", into("nvfp4_4over6"), Versus("nvfp4", into("nvfp4"), 2))
    if quick:
        return
    yield row("nvfp4, given tensor scale", into("nvfp4", tensor_scale=0.002), copy)
    yield row("uint4, given scales for each 128", rounding.with_given_blocks("uint4", 128), copy)
    searched = qfast.Scaled("int4", 128, scale="float16", rule="symmetric", search=(1, 0.9, 0.8))
    yield row("int4 symmetric, a search of 3", into(str(searched)), copy)
    for rule, element in _GROUPED.items():
        name, fmt = f"{element} {rule}, groups of", _grouped(element, rule)
        yield row(f"{name} 32", into(_grouped(element, rule, 32)), copy)
        yield row(f"{name} 128, first axis", into(fmt, axis=0), copy)


def _scaled_bfloat16(quick: bool) -> Iterator[Row]:
    section = "4096 x 4096 bfloat16, out="
    for fmt, bound in (("mxfp8", 1.3), ("mxfp4", 1.3), ("nvfp4", 2.2)):
        run = ours(fmt, allocates=False)
        for name, versus in (
            (fmt, Versus("copy_", rounding.copy, bound)),
            (f"{fmt}, beside float32", Versus("float32", run, 1, dtype=torch.float32)),
        ):
            yield Row(section, name, run, LARGE, versus, torch.bfloat16)
    for rule, element in () if quick else _GROUPED.items():
        run, name = ours(_grouped(element, rule), allocates=False), f"{element} {rule}"
        versus = Versus("copy_", rounding.copy)
        yield Row(section, f"{name}, groups of 128", run, LARGE, versus, torch.bfloat16)


def _scaled_peers(quick: bool) -> Iterator[Row]:
    section = "1024 x 1024 float32, allocating"
    for fmt, times in (("mxfp4", 50), ("nvfp4", 40)):
        yield Row(section, f"qfast {fmt}", ours(fmt), MEDIUM, Versus("clone", rounding.clone))
        versus = Versus("qfast", ours(fmt), at_least=times)
        yield Row(
            section, f"torchao {fmt}", peers.torchao_round_trip(fmt), MEDIUM, versus, peer="torchao"
        )
    for rule in () if quick else _GROUPED:
        fmt, name = _grouped("int4", rule, scale="float32"), f"compressed-tensors int4 {rule}"
        theirs, versus = peers.compressed_tensors_round_trip(fmt), Versus("qfast", ours(fmt))
        yield Row(section, name, theirs, MEDIUM, versus, peer="compressed_tensors")


def _codes() -> Iterator[Row]:
    for function, fmt, bound in (
        ("encode", "e4m3", None),
        ("decode", "e4m3", None),
        ("pack", "mxfp4", 1.5),
        ("unpack", "mxfp4", None),
    ):
        versus = Versus("quantize", ours(fmt), bound)
        yield Row(
            "2^20 float32, codes",
            f"{function} {fmt}",
            rounding.codes(function, fmt),
            MEDIUM,
            versus,
        )


def _allocating() -> Iterator[Row]:
    for mode in ("nearest_even", "stochastic"):
        versus = Versus("clone", rounding.clone, at_most=1)
        yield Row("2^24 float32, allocating", f"e4m3 {mode}", ours("e4m3", mode), LARGE, versus)


def _peers() -> Iterator[Row]:
    section = "2^20 float32, allocating"
    nearest, stochastic, posit = ours("e4m3"), ours("e4m3", "stochastic"), ours("posit(8,1)")

    def peer(package: str, name: str, theirs: Work, mine: Work, times: float | None = None) -> Row:
        versus = Versus("qfast", mine, at_least=times)
        return Row(section, f"{package} {name}", theirs, MEDIUM, versus, peer=package)

    for name, run in (("e4m3", nearest), ("e4m3 stochastic", stochastic), ("posit(8,1)", posit)):
        yield Row(section, f"qfast {name}", run, MEDIUM, Versus("clone", rounding.clone))
    yield peer("torch", "e4m3 round trip", peers.torch_round_trip("e4m3"), nearest, 10)
    for package in peers.COMPILING:
        for mode, mine, times in (("nearest", nearest, 30), ("stochastic", stochastic, 60)):
            theirs = peers.qpytorch(package, "e4m3", mode)
            yield peer(package, f"(4,3) {mode}", theirs, mine, times)
    yield peer("qtorch_plus", "posit(8,1)", peers.qpytorch("qtorch_plus", "posit(8,1)"), posit, 100)


def _portable() -> Iterator[Row]:
    section = "2^20 float32, portable backend"
    nearest = rounding.on_backend("portable", ours("e4m3"))
    for fmt, mode in (("e4m3", "nearest_even"), ("e4m3", "stochastic"), ("mxfp4", "nearest_even")):
        run = rounding.on_backend("portable", ours(fmt, mode))
        yield Row(section, f"{fmt} {mode}", run, MEDIUM, Versus("compiled", ours(fmt, mode)))
    theirs = peers.qpytorch("qtorch", "e4m3")
    versus = Versus("portable", nearest, at_least=1)
    yield Row(section, "qtorch nearest", theirs, MEDIUM, versus, peer="qtorch")


def _small() -> Iterator[Row]:
    def row(name: str, run: Work, versus: Versus) -> Row:
        return Row("64 float32, allocating", name, run, SMALL, versus)

    plain, cast = ours("e4m3"), peers.torch_round_trip("e4m3")
    yield row("e4m3 nearest_even", plain, Versus("torch", cast, 1.5))
    yield row("e4m3, needing a gradient", rounding.tracked(plain), Versus("torch", cast, 2.5))
    yield row("e4m3, scale=0.5", ours("e4m3", scale=0.5), Versus("no scale", plain, 2))
    for fmt in ("mxfp8", "nvfp4"):
        yield row(fmt, rounding.viewed(ours(fmt), lambda x: x.view(2, 32)), Versus("e4m3", plain))
