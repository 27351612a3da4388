"""The intervals between a format's values, as floats. The cases and the reference share them."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qref import Float, Format
from qref._core.computed import Neighbours
from qref._formats import ListedFormat, Tuned, family_of

Floats = NDArray[np.float64]


class Interval(NamedTuple):
    exact: Neighbours
    lo: float
    hi: float  # infinite when it is 2^1024
    half: float  # boundary - lo
    step: float  # hi - lo


@lru_cache(maxsize=1 << 17)
def interval_at(fmt: Tuned, magnitude: float) -> Interval:
    exact = fmt._neighbours(magnitude)
    count, hi, boundary, exponent, _ = exact
    n, d = (1 << exponent, 1) if exponent >= 0 else (1, 1 << -exponent)
    lo, step = count * n / d, (hi - count) * n / d
    return Interval(exact, lo, lo + step, (boundary - count) * n / d, step)


def two_steps_past(fmt: Tuned, magnitude: float) -> float:
    """The second magnitude above one of the format's, as if the range had no end."""
    for _ in range(2):
        if math.isfinite(magnitude):
            magnitude = max(interval_at(fmt, magnitude).hi, math.nextafter(magnitude, math.inf))
    return magnitude


def most_precision(fmt: Format) -> int:
    """A Float's significant bits. For any other format, its width."""
    return fmt.man_bits + 1 if isinstance(fmt, Float) else fmt.bits


def as_tuned(fmt: Format) -> Tuned:
    family = family_of(fmt)
    if isinstance(family, ListedFormat):
        raise TypeError(f"{type(fmt).__name__} is listed, so its intervals are not worked out")
    return family


def flushing_points(fmt: Tuned) -> list[float]:
    """The magnitude just below the smallest normal, in a Float that flushes, whose interval has no
    code at its lower end."""
    flushes = isinstance(fmt, Float) and isinstance(fmt.subnormals, str)
    return [math.nextafter(fmt.smallest_normal, 0)] * flushes


@lru_cache(maxsize=8)
def listed_boundaries(fmt: ListedFormat) -> Floats:
    """Where rounding to nearest changes in each interval, to float64's precision."""
    listing = fmt._listing
    points = np.array(listing.points)
    boundaries = points[:-1] / 2 + points[1:] / 2
    for interval in range(len(boundaries)):
        for own in (listing.boundary(interval), fmt._threshold(interval)):
            if own is not None:
                boundaries[interval] = own
    return boundaries
