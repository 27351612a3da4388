"""qref's neighbours as floats, remembered, since the cases and the reference both need them."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qref import Format
from qref._rounding.neighbours import Neighbours, neighbours

Floats = NDArray[np.float64]


class Interval(NamedTuple):
    exact: Neighbours
    lo: float
    hi: float  # infinite when it is 2^1024
    half: float  # boundary - lo
    step: float  # hi - lo


@lru_cache(maxsize=1 << 17)
def interval_at(fmt: Format, magnitude: float) -> Interval:
    exact = neighbours(fmt, Fraction(magnitude))
    lo, step = float(exact.lo), float(exact.hi - exact.lo)
    return Interval(exact, lo, lo + step, float(exact.boundary - exact.lo), step)


def two_steps_past(fmt: Format, magnitude: float) -> float:
    """The second magnitude above one of the format's, as if the range had no end."""
    for _ in range(2):
        if math.isfinite(magnitude):
            magnitude = max(interval_at(fmt, magnitude).hi, math.nextafter(magnitude, math.inf))
    return magnitude
