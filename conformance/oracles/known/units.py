"""Where mmasim leaves qref.

A slip in one block is carried into the next. So a sum is followed block by block: with no slip it
must give qref's answer, and with the slip the oracle's.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

import qref
from qref import MatrixUnit

from ...expected.intervals import Floats
from ...expected.reference import same_bits
from ...expected.results import Comparison

# What mmasim gives for one block's a, b and c, if it slips there.
Slip = Callable[[MatrixUnit, Floats, Floats, float], float | None]

# Below the smallest normal float32, and below infinity.
_TIES = {2.0**-126 - 2.0**-150: 2.0**-126, 2.0**128 - 2.0**103: math.inf}


def rounds_twice(_: MatrixUnit, a: Floats, b: Floats, c: float) -> float | None:
    terms = [*(a * b), c]
    total = math.fsum(terms) if np.isfinite(terms).all() else math.nan
    return math.copysign(_TIES[abs(total)], total) if abs(total) in _TIES else None


def drops_c(unit: MatrixUnit, a: Floats, b: Floats, c: float) -> float | None:
    """It takes the exponent of an infinity or a NaN to be -1, and so finds c negligible."""
    exponents = (np.frexp(a)[1] + np.frexp(b)[1] - 2)[np.abs(a * b) > 0]
    if math.isfinite(c) or exponents.max(initial=0) < 25:
        return None
    return float(qref.matmul(a, b, unit))


def is_unslipped(comparison: Comparison) -> NDArray[np.bool_]:
    return same_bits(comparison.expected, followed(None, comparison))


def followed(slip: Slip | None, comparison: Comparison) -> Floats:
    """The results of the rows that hold a number near an end of the range. The rest are qref's."""
    results, rows = comparison.expected.copy(), np.column_stack(comparison.operands)
    a, b = np.hsplit(rows[:, 1:], 2)
    sizes = np.abs(np.column_stack([a * b, rows[:, 0]]))
    extreme = (~(sizes < 2.0**100) | ((sizes > 0) & (sizes < 2.0**-120))).any(1)
    results[extreme] = [_row(slip, comparison.unit, row.tobytes()) for row in rows[extreme]]
    return results


@lru_cache(maxsize=1024)
def _row(slip: Slip | None, unit: MatrixUnit, operands: bytes) -> float:
    row = np.frombuffer(operands)
    c, (a, b) = float(row[0]), np.split(row[1:], 2)
    for first in range(0, len(a), unit.block):
        x, y = a[first : first + unit.block], b[first : first + unit.block]
        slipped = slip(unit, x, y, c) if slip else None
        c = float(qref.matmul(x, y, unit, c=c)) if slipped is None else slipped
    return c
