"""The `vdpbf16ps` instruction itself, on a processor that has it."""

from collections.abc import Iterator

import torch

from qfast._backends import cpu

from ...cases.selection import Selection
from ...cases.suite import Suite
from ...cases.unit_cases import hardware_for
from ...cases.units.dots import Dots
from ...expected.results import Comparison
from .common import compare_dots, padded


def unavailable() -> str | None:
    if cpu.has_vdpbf16ps():
        return None
    return "vdpbf16ps needs a processor with avx512_bf16, and the compiled module"


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    for hardware in hardware_for(suite.fmt, selection):
        if hardware.gpu == "avx512_bf16":
            yield from compare_dots(suite.fmt, selection, hardware, _ask)


def _ask(dots: Dots) -> torch.Tensor:
    c = torch.from_numpy(dots.c).float()
    for a, b in zip(*(padded(x, 2).bfloat16().split(2, 1) for x in (dots.a, dots.b)), strict=True):
        c = cpu.vdpbf16ps(a.contiguous(), b.contiguous(), c)
    return c
