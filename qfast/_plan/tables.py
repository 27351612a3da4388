"""The table kernel's arrays for a listed format, which csrc/core/constants.h describes.

The kernel counts the thresholds below an input, and gives the result at that place. So the mode,
the overflow rule, the sign of zero and the infinities are all settled here, by where those lie.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qref._formats import STOCHASTIC_MODES, ListedFormat, Listing

from .dtypes import FLOAT64, DType, Dyadic
from .rounding import Options

Integers = NDArray[np.int64]

# Numbers here are whole counts of 2^-1075, which every float64 and every midpoint is.
_UNIT = FLOAT64.quantum - 1

# Entries past the end, for lookups that load whole vectors.
_PADDING = 32

# A key is a pattern as a signed integer in the order of the values.
_NEGATIVE_ZERO, _ZERO = -1, 0

# No code, and no value: all ones.
REFUSED = -1


class Search(NamedTuple):
    """The arrays hold signed integers, in ascending order of the entries' values."""

    levels: int
    mirrored: bool
    thresholds: NDArray[Any]
    results: NDArray[Any]
    exact: NDArray[Any]

    def packed(self) -> bytes:
        # Level l holds every 2^(levels - l)-th threshold, and starts at entry 2^l.
        steps = (1 << (self.levels - level) for level in range(self.levels))
        rows = (self.thresholds[step // 2 - 1 :: step] for step in steps)
        tree = np.concatenate([np.zeros(1, self.thresholds.dtype), *rows])
        size = 8 * ((1 << self.levels) + _PADDING)
        return b"".join(a.tobytes().ljust(size, b"\0") for a in (tree, self.results, self.exact))


class Tables:
    """A kernel's searches, of which any may be absent. Their arrays follow `first`, end to end."""

    def __init__(self, *searches: Search | None, first: bytes = b"") -> None:
        self.searches, self.arrays = searches, first
        self.layouts: tuple[tuple[int, ...], ...] = ()
        for search in searches:
            levels, mirrored, arrays = (*search[:2], search.packed()) if search else (-1, 0, b"")
            self.layouts += ((levels, mirrored, len(self.arrays), len(arrays) // 3),)
            self.arrays += arrays


class _Keys(NamedTuple):
    """For each of some numbers, the key of the last input up to it, and of the last below it."""

    up_to: Integers
    below: Integers


def search_for(
    options: Options,
    working: DType,
    held: DType,
    *,
    writes_codes: bool = False,
    reads_codes: bool = False,
    always_finite: bool = False,
) -> Search | None:
    """None unless the format is listed. `always_finite` is for scales, where even a takum's
    infinite input saturates."""
    fmt = options.fmt
    if not isinstance(fmt, ListedFormat):
        return None
    listing = fmt._listing

    # An entry has a place on the line, for stochastic modes, and a result. Keys lie between them.
    places, (low, high) = list(listing.points), listing.infinite
    results = [-math.inf] * low + fmt.values() + [math.inf] * high
    keys = _thresholds(fmt, options.rounding, working).tolist()
    if listing.has(-0.0):
        zero = low + listing.values.index(0)
        results[zero] = -0.0
        if listing.has(0.0):
            places.insert(zero, 0.0)
            results.insert(zero + 1, 0.0)
            keys.insert(zero, _NEGATIVE_ZERO)

    for end, infinity, key in (
        (0, -math.inf, ~working.infinity),
        (-1, math.inf, working.infinity - 1),
    ):
        if listing.has(infinity) and options.overflow.startswith("saturate"):
            del places[end], results[end], keys[end]
        # An infinite input needs an entry of its own if it does not go where the largest ones do.
        if listing.has(infinity) and options.overflow == "saturate_finite":
            result = infinity
        elif not listing.has(infinity) and fmt.infinity_gives_nan and not always_finite:
            result = math.nan
        else:
            continue
        at = len(places) if end else 0
        places.insert(at, places[end])
        results.insert(at, result)
        keys.insert(at, key)

    levels = max((len(places) - 1).bit_length(), fmt.bits * reads_codes)
    keys += [working.sign - 1] * ((1 << levels) - len(places))
    exact = np.array([*places, places[-1]]).view(np.int64)
    if reads_codes:
        values = np.array(listing.by_code, np.float64)
        exact = np.where(np.isnan(values), FLOAT64.nan, values.view(np.int64))
        exact[[value is None for value in listing.by_code]] = REFUSED
    patterns = _results(listing, results, working, None if writes_codes else held)
    words = f"i{working.bits // 8}"
    mirrored = not listing.draws_upward
    return Search(levels, mirrored, np.array(keys, words), patterns.astype(words), exact)


def _thresholds(fmt: ListedFormat, rounding: str, working: DType) -> Integers:
    """For each interval, the key of the last input that goes down."""
    listing, (points, boundaries) = fmt._listing, _keys(fmt, working)
    # As signed integers, magnitudes' bits compare as they do, with or without flush-to-zero.
    bits = np.array(listing.points).view(np.int64)
    sizes = bits & (FLOAT64.sign - 1)
    place = np.arange(len(bits) - 1)
    from_infinity = listing.infinite[0] & (place == 0)
    to_infinity = listing.infinite[1] & (place == len(place) - 1)
    lo_is_odd = _lo_is_odd(fmt)
    hi_is_larger = to_infinity | ((sizes[1:] > sizes[:-1]) & ~from_infinity)

    # This settles a tie in a nearest mode, and the whole interval in any other. In a stochastic
    # mode, the search finds the entry that a draw starts from.
    goes_up = {
        "nearest_even": lo_is_odd,
        "nearest_away": hi_is_larger,
        "nearest_up": True,
        "toward_zero": ~hi_is_larger,
        "toward_positive": True,
        "toward_negative": False,
        "to_odd": from_infinity | ~(lo_is_odd | to_infinity),
    }.get(rounding, (bits[1:] <= 0) & (not listing.draws_upward))
    if rounding.startswith("nearest"):
        keys = np.where(goes_up, boundaries.below, boundaries.up_to)
    else:
        keys = np.where(goes_up, points.up_to[:-1], points.below[1:])
    if not (rounding.startswith("nearest") or rounding in STOCHASTIC_MODES):
        # No finite input reaches an infinity that its mode rounds away from.
        keys[from_infinity & goes_up] = ~working.infinity
        keys[to_infinity & np.logical_not(goes_up)] = working.infinity - 1

    # Between two values of one magnitude, the input's sign says which is toward zero.
    for i in np.flatnonzero((sizes[1:] == sizes[:-1]) & ~(from_infinity | to_infinity)).tolist():
        own = listing.boundary(i) if rounding == "nearest_away" else None
        if own:
            keys[i] = (boundaries.below if own > 0 else boundaries.up_to)[i]
        elif rounding in ("nearest_away", "toward_zero"):
            keys[i] = _NEGATIVE_ZERO
    if rounding.startswith("nearest"):
        keys = np.where([t is not None for t in _given(fmt)], boundaries.up_to, keys)
    if not fmt.underflows_to_zero:
        keys[sizes[:-1] == 0], keys[sizes[1:] == 0] = _ZERO, _NEGATIVE_ZERO - 1
    return keys


# These loop over as many as 65,536 values, so each format's calls share them.


@lru_cache(maxsize=16)
def _given(fmt: ListedFormat) -> list[float | None]:
    return list(map(fmt._threshold, range(len(fmt._listing.points) - 1)))


@lru_cache(maxsize=16)
def widest_boundary(fmt: ListedFormat) -> int:
    """The most significant bits in any number at which a deterministic mode changes its answer."""
    counts = (abs(n) for numbers in _counts(fmt) for n in numbers)
    return max(n.bit_length() - (n & -n).bit_length() + 1 for n in counts)


@lru_cache(maxsize=16)
def _lo_is_odd(fmt: ListedFormat) -> NDArray[np.bool_]:
    """By its code, unless the other's is as odd. Then by its place among the finite values."""
    listing = fmt._listing
    place = np.arange(len(listing.points) - 1)
    below, above = np.array(list(map(listing.codes, place.tolist())), int).reshape(-1, 2).T % 2
    return np.where(below != above, below, (place + listing.infinite[0]) % 2) == 1


def _counts(fmt: ListedFormat) -> tuple[list[int], list[int]]:
    """The points, and each interval's threshold, boundary or midpoint."""
    points, boundaries = list(map(_count, fmt._listing.points)), []
    for interval, given in enumerate(_given(fmt)):
        own = fmt._listing.boundary(interval) if given is None else given
        boundaries.append(sum(points[interval : interval + 2]) // 2 if own is None else _count(own))
    return points, boundaries


@lru_cache(maxsize=16)
def _keys(fmt: ListedFormat, working: DType) -> tuple[_Keys, _Keys]:
    """Those of the points, and of the boundaries."""
    of_points, of_boundaries = (
        _Keys(*np.array([_around(n, working) for n in numbers], np.int64).reshape(-1, 2).T)
        for numbers in _counts(fmt)
    )
    return of_points, of_boundaries


def _results(listing: Listing, values: list[float], working: DType, held: DType | None) -> Integers:
    """Each value as `held` holds it, never past an end of the range. With no `held`, its code."""
    if held is None:
        codes = np.array([listing.code_of(value) or 0 for value in values], np.float64)
        return np.where(np.isnan(values), working.nan, _narrowed(codes.view(np.int64), working))
    bits = np.array(values).view(np.int64)
    sizes, negative = bits & (FLOAT64.sign - 1), bits < 0
    low, high = (working.pattern(held.floor(Dyadic.of(listing.values[end]))) for end in (0, -1))
    patterns = np.minimum(_narrowed(_nearest(sizes, held), working), np.where(negative, low, high))
    patterns[sizes == FLOAT64.infinity] = working.infinity
    return np.where(sizes > FLOAT64.infinity, working.nan, patterns | negative * -working.sign)


def _nearest(sizes: Integers, dtype: DType) -> Integers:
    """Rounds float64 magnitudes' bits to the precision of `dtype`, to nearest even."""
    if dtype == FLOAT64:
        return sizes
    steps, last = _steps(sizes, dtype)
    whole = np.floor(steps)  # np.rint would follow the processor's rounding direction
    whole += (steps - whole > 0.5) | ((steps - whole == 0.5) & (whole % 2 == 1))
    return np.ldexp(whole, last).view(np.int64)


def _narrowed(sizes: Integers, dtype: DType) -> Integers:
    """From the bits of float64 magnitudes that `dtype` has the precision for, to its own."""
    if dtype == FLOAT64:
        return sizes
    steps, last = _steps(sizes, dtype)
    return ((last - dtype.quantum) << dtype.man_bits) + steps.astype(np.int64)


def _steps(sizes: Integers, dtype: DType) -> tuple[NDArray[np.float64], Integers]:
    """Each magnitude as a count of the dtype's steps, and the step's exponent. That is exact, but
    for magnitudes far outside the dtype's range."""
    sizes = np.minimum(sizes, FLOAT64.pattern(Dyadic(1, dtype.bias + 1)))
    last = np.maximum((sizes >> FLOAT64.man_bits) - FLOAT64.bias - dtype.man_bits, dtype.quantum)
    return np.ldexp(sizes.view(np.float64), -last), last


def _count(value: float) -> int:
    steps, exponent = Dyadic.of(value)
    return (-steps if math.copysign(1, value) < 0 else steps) << (exponent - _UNIT)


def _around(bound: int, working: DType) -> tuple[int, int]:
    """The keys of the last input up to `bound`, and of the last below it."""
    if bound == 0:
        return _ZERO, _NEGATIVE_ZERO - 1
    steps, exponent = floor = working.floor(Dyadic(abs(bound), _UNIT))
    pattern, is_input = working.pattern(floor), steps << (exponent - _UNIT) == abs(bound)
    if bound > 0:
        return pattern, pattern - is_input
    return ~pattern - (not is_input), ~pattern - 1
