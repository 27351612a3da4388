"""Compares qref with another account of a matrix unit."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from qref import Format

from ...cases.selection import Selection
from ...cases.unit_cases import Hardware, answered_dots
from ...cases.units.dots import Dots
from ...expected.intervals import Floats
from ...expected.results import Comparison


def compare_dots(
    fmt: Format, selection: Selection, hardware: Hardware, ask: Callable[[Dots], torch.Tensor]
) -> Iterator[Comparison]:
    """The operands are c, then a's elements, b's, and any scales of each."""
    for dots, expected in answered_dots(hardware.unit(), selection.seed, selection.level):
        operands = np.column_stack([dots.c, dots.a, dots.b, *(dots.scales or ())])
        names = "c, a, b and their scales" if dots.scales else "c, a and b"
        detail = (
            f"{' '.join(filter(None, hardware[::3]))} {dots.unit}, where the inputs are {names}"
        )
        got = ask(dots).double().numpy()
        yield Comparison(
            fmt, tuple(operands.T), expected, got, "matmul", detail=detail, unit=dots.unit
        )


def padded(x: Floats, multiple: int, value: float = 0.0) -> torch.Tensor:
    """Hardware takes whole blocks."""
    filled = np.pad(x, ((0, 0), (0, -x.shape[1] % multiple)), constant_values=value)
    return torch.from_numpy(filled).float()
