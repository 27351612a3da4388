"""The rows that run on a GPU, and their targets."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

import qfast
from qfast._plan.dtypes import dtype_name

from ..work import peers, rounding
from ..work.rounding import ours
from . import surveys
from .row import Row, Versus

_HUGE = 1 << 26
_MODES = ("nearest_even", "stochastic")
_WITH_TARGETS = (torch.float32, torch.bfloat16)


def rows(quick: bool) -> Iterator[Row]:
    yield from _beside_a_copy(quick)
    yield from _beside_peers()
    yield from surveys.sizes(True, "cuda")


def _share(fmt: str, mode: str) -> float:
    """Of a device copy's bandwidth. NVFP4 reads its input twice."""
    return 0.6 if fmt == "nvfp4" else 0.75 if "stochastic" in mode else 0.9


def _beside_a_copy(quick: bool) -> Iterator[Row]:
    def row(
        name: str, fmt: str, mode: str, dtype: torch.dtype, target: bool = True, **options: Any
    ) -> Row:
        bound = 1 / _share(fmt, mode) if target and dtype in _WITH_TARGETS else None
        name += f", {dtype_name(dtype)}" * (dtype != torch.float32)
        run = ours(fmt, mode, allocates=False, **options)
        versus = Versus("copy_", rounding.copy, bound)
        return Row("2^26 on the GPU, out=", name, run, _HUGE, versus, dtype, device="cuda")

    nearest = _MODES[0]
    for dtype in _WITH_TARGETS:
        in_float32 = dtype == torch.float32
        modes = qfast.ROUNDING_MODES if in_float32 and not quick else _MODES
        for fmt, mode in product(surveys.FAMILIES, modes):
            yield row(f"{fmt} {mode}", fmt, mode, dtype)
        yield row("e4m3, given scale", "e4m3", nearest, dtype, scale=0.02)
        for fmt in ("mxfp8", "mxfp4", "nvfp4"):
            yield row(fmt if in_float32 else f"{fmt} {nearest}", fmt, nearest, dtype)
    for dtype in (torch.float16, torch.float64):
        for fmt, mode in (*product(["e4m3"], _MODES), ("mxfp4", nearest)):
            yield row(f"{fmt} {mode}", fmt, mode, dtype)
    for fmt in ("nf4", "scaled(e4m3,tensor,scale=float32,rule=absmax)"):
        yield row(fmt, fmt, nearest, torch.float32, target=False)
    yield row("mxfp4, first axis", "mxfp4", nearest, torch.float32, target=False, axis=0)


def _beside_peers() -> Iterator[Row]:
    """One graph is enough here: two would write the codes to memory, and read them again."""
    section = "2^26 on the GPU, allocating"
    for fmt, dtype in product(surveys.CONTESTED, _WITH_TARGETS):
        package, theirs = (
            ("torch", peers.torch_round_trip)
            if fmt == "e4m3"
            else ("torchao", peers.torchao_round_trip)
        )
        rivals = [peers.Rival(package, theirs(fmt, graphs), graphs) for graphs in (0, 1)]
        yield from surveys.contest(section, fmt, dtype, rivals, _HUGE, "on the GPU", device="cuda")
