"""Rounding to a listed format. Neighbours are found on the signed line."""

import math
from bisect import bisect_right
from fractions import Fraction
from functools import lru_cache

from .._core.exact import NAN, Exact, compare, exact, finite
from .._formats import STOCHASTIC_MODES, ListedFormat
from .modes import Draw, chances, round_unbounded
from .precision import at_most
from .store import STORAGE

_LARGEST = finite(STORAGE["float64"]._highest)


def round_listed(x: Exact, fmt: ListedFormat, rounding: str, overflow: str, draw: Draw) -> Exact:
    if x.is_nan:
        return NAN
    listing = fmt._listing
    result = _infinite(x, fmt) if x.is_infinite else _finite(x, fmt, rounding, draw)
    saturates = overflow == "saturate" or (overflow == "saturate_finite" and not x.is_infinite)
    if math.isinf(result) and saturates:
        result = listing.values[-(result > 0)]
    if result == 0:
        signed = -0.0 if x.negative else 0.0
        result = signed if listing.has(signed) else -signed
    return exact(result)


def _infinite(x: Exact, fmt: ListedFormat) -> float:
    if fmt._listing.has(float(x)):
        return float(x)
    return math.nan if fmt.infinity_gives_nan else fmt._listing.values[-(not x.negative)]


def _finite(x: Exact, fmt: ListedFormat, rounding: str, draw: Draw) -> float:
    listing = fmt._listing
    # How many values are at or below x. The nearest float64 finds that quickly, unless it is one.
    nearest = float(at_most(x, _LARGEST))
    count = bisect_right(listing.values, nearest)
    if count and listing.values[count - 1] == nearest:
        side = compare(x.value, nearest)
        if side == 0:
            return nearest
        count -= side < 0
    interval = count - 1 + listing.infinite[0]
    if interval in (-1, len(listing.points) - 1):
        return listing.values[max(count - 1, 0)]
    return listing.ends(interval)[_goes_up(x, fmt, interval, rounding, draw)]


def _goes_up(x: Exact, fmt: ListedFormat, interval: int, rounding: str, draw: Draw) -> bool:
    listing, value = fmt._listing, x.value
    lower, upper = listing.ends(interval)
    lo, hi = listing.points[interval : interval + 2]
    if not fmt.underflows_to_zero and 0 in (lower, upper):
        return lower == 0
    if rounding in STOCHASTIC_MODES:
        if x.negative and not listing.draws_upward:
            return not _draws_far(-value, -hi, -lo, rounding, draw)
        return _draws_far(value, lo, hi, rounding, draw)
    if rounding.startswith("nearest"):
        if (threshold := fmt._threshold(interval)) is not None:
            return compare(value, threshold) > 0
        own = listing.boundary(interval)
        boundary = _midpoint(lo, hi) if own is None else own
        if side := compare(value, boundary):
            return side > 0
    match rounding:
        case "nearest_even":
            return _lower_is_odd(fmt, interval)
        case "to_odd" if math.isinf(lower) or math.isinf(upper):
            return math.isinf(lower)  # as in IEEE 754, it never overflows
        case "to_odd":
            return not _lower_is_odd(fmt, interval)
        case "nearest_up" | "toward_positive":
            return True
        case "toward_negative":
            return False
    # Between two values of one magnitude, the input's own sign decides.
    if abs(lower) == abs(upper):
        return not x.negative
    return (abs(upper) > abs(lower)) == (rounding == "nearest_away")


def _midpoint(lo: float, hi: float) -> Fraction:
    (n, d), (m, e) = lo.as_integer_ratio(), hi.as_integer_ratio()
    return Fraction(n * e + m * d, 2 * d * e)


def _lower_is_odd(fmt: ListedFormat, interval: int) -> bool:
    """By its code or, if both codes are odd or both even, by its place among the finite values."""
    below, above = fmt._listing.codes(interval)
    place = interval - fmt._listing.infinite[0]
    return (below if (below - above) % 2 else place) % 2 == 1


def _draws_far(x: Fraction, near: float, far: float, rounding: str, draw: Draw) -> bool:
    """v is worked out with float64's precision. Past an infinity's place it is 0 or 1."""
    v = _share(x.as_integer_ratio(), near.as_integer_ratio(), far.as_integer_ratio())
    return chances(rounding, v, draw.bits) + draw.r >= 1 << draw.bits


@lru_cache(maxsize=1 << 12)
def _share(*ratios: tuple[int, int]) -> Fraction:
    """It takes pairs of integers, since a Fraction is slow to hash."""
    x, near, far = (Fraction(*ratio) for ratio in ratios)
    return _to_53_bits(_to_53_bits(min(max(x, near), far) - near) / _to_53_bits(far - near))


def _to_53_bits(value: Fraction) -> Fraction:
    return round_unbounded(finite(value), STORAGE["float64"], "nearest_even", Draw()).magnitude
