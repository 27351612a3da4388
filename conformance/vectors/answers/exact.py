"""Exact results as float64, rounded to odd.

A result that float64 does not hold gets its last bit set. It then lies on the same side as the
exact result of every number that needs fewer bits, and so rounds as that does to a narrower format.
"""

import math

import numpy as np

from ...expected.intervals import Floats
from ..codes import Mask

# For operands within 2^+-300, no product's rounding error is lost to underflow.
REACH = 2.0**300


def rounded_to_odd(op: str, x: Floats, rounding: str) -> tuple[Floats, Mask]:
    """`x` has a row of operands for each result, which for dot are a's, b's and any addend.
    Also says which results are exact."""
    a, b = x[:, 0], x[:, -1]
    match op:
        case "convert":
            nearest, error = a, np.zeros_like(a)
        case "add" | "sub":
            nearest, error = _sum(np.stack([a, b if op == "add" else -b], 1), None, rounding)
        case "mul":
            nearest, error = _product(a, b)
        case "div":
            nearest = a / b
            error = _remainder(a, nearest, b) * np.sign(b)
        case "sqrt":
            nearest = np.sqrt(a)
            error = _remainder(a, nearest, nearest)
        case "fma" | "dot":
            length = x.shape[1] // 2
            products, errors = _product(x[:, :length], x[:, length : 2 * length])
            nearest, error = _sum(np.hstack([products, x[:, 2 * length :]]), errors, rounding)
    exact = ~(np.abs(error) > 0) | ~np.isfinite(nearest)
    moves = ~exact & (np.ascontiguousarray(nearest).view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error)), nearest), exact


def _product(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """The nearest float64, and the rest of the exact product (Dekker, 1971)."""
    (a_high, a_low), (b_high, b_low), nearest = _halves(a), _halves(b), a * b
    return nearest, a_high * b_high - nearest + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Floats) -> tuple[Floats, Floats]:
    spread = x * (2**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _remainder(a: Floats, quotient: Floats, b: Floats) -> Floats:
    nearest, error = _product(quotient, b)
    return a - nearest - error


def _sum(terms: Floats, errors: Floats | None, rounding: str) -> tuple[Floats, Floats]:
    nearest, error = terms.sum(1), np.zeros(len(terms))
    finite = np.isfinite(nearest)
    rows = (terms if errors is None else np.hstack([terms, errors]))[finite]
    nearest[finite] = list(map(math.fsum, rows.tolist()))
    error[finite] = list(map(math.fsum, np.column_stack([rows, -nearest[finite]]).tolist()))
    # Zeros of one sign keep it. Terms that cancel give +0, or -0 when rounding down.
    signs = np.signbit(terms)
    negative = signs.any(1) if rounding == "toward_negative" else signs.all(1)
    return np.where(nearest == 0, np.where(negative, -0.0, 0.0), nearest), error
