"""Where numbers lie among a format's values: their neighbours, and the steps between two."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qref import Float, Format, ListedFormat, Posit

from .answers import rounded
from .intervals import Floats, as_tuned, interval_at, listed_boundaries

_TABULATED_BITS = 16


def neighbours(fmt: Format, x: Floats) -> tuple[Floats, Floats]:
    """The values below and above each number. They are equal at a value, and outside the range."""
    if not _is_tabulated(fmt):
        return (
            rounded(fmt, x, "toward_negative", "saturate"),
            rounded(fmt, x, "toward_positive", "saturate"),
        )
    values = _values(fmt)
    above = values.searchsorted(x)
    up = values.take(above, mode="clip")
    return np.where(up == x, up, values.take(above - 1, mode="clip")), up


def boundaries(fmt: Format, down: Floats, up: Floats) -> Floats:
    """Where rounding to nearest changes, between neighbours."""
    middle = down / 2 + up / 2
    if isinstance(fmt, Posit):  # geometric, where the regime has cut off exponent bits
        wide = np.abs(np.log2(up / down)) > 1
        return np.where(wide, np.copysign(np.sqrt(down * up), up), middle)
    if isinstance(fmt, ListedFormat) and len(listed := listed_boundaries(fmt)):
        return listed.take(np.searchsorted(fmt._listing.points, middle, "right") - 1, mode="clip")
    return middle


def steps_apart(fmt: Format, a: Floats, b: Floats) -> Floats:
    """Infinite unless both are finite values of the format. The two zeros are one value."""
    (first, a_is_value), (second, b_is_value) = (_positions(fmt, numbers) for numbers in (a, b))
    return np.where(a_is_value & b_is_value, np.abs(first - second).astype(np.float64), np.inf)


def _is_tabulated(fmt: Format) -> bool:
    return fmt.bits <= _TABULATED_BITS or isinstance(fmt, ListedFormat)


@lru_cache(maxsize=8)
def _values(fmt: Format) -> Floats:
    return np.array(fmt.values())


def _positions(fmt: Format, x: Floats) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    if _is_tabulated(fmt):
        values = _values(fmt)
        positions = values.searchsorted(x)
        return positions, values.take(positions, mode="clip") == x
    distinct, which = np.unique(x, return_inverse=True)
    found = [_position(fmt, number) for number in distinct.tolist()]
    # Python's integers, since a distance in a 64-bit format can overflow NumPy's.
    numbers = np.array([position or 0 for position in found], object)
    return numbers[which], np.array([position is not None for position in found], bool)[which]


def _position(fmt: Format, x: float) -> int | None:
    if not fmt.min <= x <= fmt.max or (interval := interval_at(as_tuned(fmt), abs(x))).lo != abs(x):
        return None
    code = interval.exact.code
    skipped = fmt._first_positive_code - 1 if isinstance(fmt, Float) else 0
    return 0 if x == 0 else code - skipped if x > 0 else skipped - code
