"""The matrix products that level 1 asks for: summed in a format, or of operands in it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import qref
from qref import Accumulator, Format
from qref._formats import ROUNDING_MODES, overflow_rules

from ..expected.intervals import Floats
from .direct import answered
from .inputs import element_points, generator_for
from .selection import Selection
from .suite import Case

Cases = Iterator[tuple[Case, Floats]]

# These get every mode. Each other format gets nearest_even and two more.
_THOROUGH = tuple(
    map(qref.get_format, ("float16", "float32", "float64", "int8", "posit32", "hif8"))
)
_ROWS, _LENGTH, _COLUMNS = 3, 3, 6


def sum_cases(fmt: Format, selection: Selection) -> Cases:
    try:
        Accumulator(fmt)
    except ValueError:  # nothing can be summed in this listed format
        return
    for index, rounding in enumerate(ROUNDING_MODES):
        random = generator_for(selection.seed, fmt, rounding, "sums")
        if not (index == 0 or fmt in _THOROUGH or random.random() < 2 / 9):
            continue
        for variant in range(4) if fmt in _THOROUGH else (0, random.integers(1, 4)):
            how = _accumulator(fmt, rounding, int(variant), random)
            a, b, c = _operands(fmt, random, torch.float64 if variant % 2 else torch.float32)
            seed = int(random.integers(2**63))
            if selection.covers(rounding, how.overflow):
                yield _case(fmt, rounding, how.overflow, how, a, b, c, seed)


def _case(
    fmt: Format,
    rounding: str,
    overflow: str,
    how: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    seed: int = 0,
) -> tuple[Case, Floats]:
    options: dict[str, Any] = {"seed": seed, "b": b, "c": c, "accumulator": how}
    return answered(Case(a, fmt, rounding, overflow, a.dtype, via="matmul", **options))


def _accumulator(
    fmt: Format, rounding: str, variant: int, random: np.random.Generator
) -> Accumulator:
    options: Any = ({}, {"chunk": 2}, {"exact": True}, {"product": "posit(20,1)"})[variant]
    try:
        overflow = str(random.choice(overflow_rules(fmt))) if variant else "standard"
        return Accumulator(fmt, rounding, overflow=overflow, **options)
    except ValueError:  # a rule that this accumulator cannot have
        return Accumulator(fmt, rounding, **options)


def _operands(fmt: Format, random: np.random.Generator, dtype: torch.dtype) -> list[torch.Tensor]:
    """In row 0 a sum lands on a value or a boundary, and is nudged by far less than its last bit.

    Row 1 mixes magnitudes, and row 2 has a zero or a special value.
    """
    points = element_points(fmt, 8, random)
    points = np.append(points[(points > 2.0**-100) & (points < 2.0**100)], 1.0)
    targets = random.choice(points, _COLUMNS) * random.choice([-1, 1], _COLUMNS)
    c = np.tile(qref.quantize(targets, fmt, "toward_zero"), (_ROWS, 1))
    nudges = targets * 2.0 ** -random.integers(20, 70, _COLUMNS) * random.standard_normal(_COLUMNS)
    b = np.stack(
        [
            np.nan_to_num(targets - c[0]),
            nudges,
            random.permutation(targets) * random.random(_COLUMNS),
        ]
    )
    special = random.choice([0.0, -0.0, np.inf, np.nan], p=[0.35, 0.35, 0.2, 0.1])
    a = np.array(
        [
            [1 + 2.0**-23 * random.integers(2), 1, 0],
            random.standard_normal(_LENGTH),
            [special, -0.0, -1],
        ]
    )
    return [torch.from_numpy(array).to(dtype) for array in (a, b, c)]
