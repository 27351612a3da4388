"""The table kernel's arrays for a listed format, which csrc/core/constants.h describes.

The kernel counts the thresholds below an input, and gives the result at that place. So the mode,
the overflow rule, the sign of zero and the infinities are all settled here, by where those lie.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qref._formats import STOCHASTIC_MODES, ListedFormat

from .dtypes import FLOAT64, DType, Dyadic
from .rounding import Options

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
    """A kernel's searches, of which any may be absent, and their arrays end to end."""

    def __init__(self, *searches: Search | None) -> None:
        self.searches, self.arrays = searches, b""
        self.layouts: tuple[tuple[int, ...], ...] = ()
        for search in searches:
            levels, mirrored, arrays = (*search[:2], search.packed()) if search else (-1, 0, b"")
            self.layouts += ((levels, mirrored, len(self.arrays), len(arrays) // 3),)
            self.arrays += arrays


class _Entry(NamedTuple):
    value: float  # where it lies, for a stochastic mode
    result: float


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
    entries, keys = _entries(fmt, options, working)
    for infinity in (-math.inf, math.inf):
        # An infinite input needs an entry of its own if it does not go where the largest ones do.
        if listing.has(infinity) and options.overflow == "saturate_finite":
            result = infinity
        elif not listing.has(infinity) and fmt.infinity_gives_nan and not always_finite:
            result = math.nan
        else:
            continue
        if infinity < 0:
            entries.insert(0, _Entry(entries[0].value, result))
            keys.insert(0, ~working.infinity)
        else:
            entries.append(_Entry(entries[-1].value, result))
            keys.append(working.infinity - 1)

    levels = max((len(entries) - 1).bit_length(), fmt.bits * reads_codes)
    keys += [working.sign - 1] * ((1 << levels) - len(entries))

    def result_of(value: float) -> int:
        if writes_codes and not math.isnan(value):
            return working.pattern(Dyadic(listing.code_of(value) or 0, 0))
        return _stored(value, listing.values[-(value > 0)], working, held)

    values = listing.by_code if reads_codes else [entry.value for entry in (*entries, entries[-1])]
    exact = [REFUSED if v is None else _stored(v, v, FLOAT64, FLOAT64) for v in values]
    return Search(
        levels,
        not listing.draws_upward,
        _array(keys, working),
        _array([result_of(entry.result) for entry in entries], working),
        _array(exact, FLOAT64),
    )


def _entries(fmt: ListedFormat, options: Options, working: DType) -> tuple[list[_Entry], list[int]]:
    """What finite inputs can give, and between each two the key of the last input to go down."""
    listing, saturates = fmt._listing, options.overflow.startswith("saturate")
    first, dropped = (saturates * infinite for infinite in listing.infinite)
    entries: list[_Entry] = []
    keys: list[int] = []
    for index in range(first, len(listing.points) - dropped):
        value = listing.points[index]
        if index > first:
            keys.append(_threshold(fmt, index - 1, options.rounding, working))
        if Dyadic.of(value).steps == 0:
            zeros = [_Entry(0.0, zero) for zero in (-0.0, 0.0) if listing.has(zero)]
            entries += zeros
            keys += [_NEGATIVE_ZERO] * (len(zeros) - 1)
        else:
            is_finite = listing.values[0] <= value <= listing.values[-1]
            entries.append(_Entry(value, value if is_finite else value * math.inf))
    return entries, keys


def _threshold(fmt: ListedFormat, interval: int, rounding: str, working: DType) -> int:
    listing = fmt._listing
    lo, hi = map(_count, listing.points[interval : interval + 2])
    from_infinity, to_infinity = map(math.isinf, listing.ends(interval))
    if not fmt.underflows_to_zero and 0 in (lo, hi):
        return _ZERO if lo == 0 else _NEGATIVE_ZERO - 1
    if rounding in STOCHASTIC_MODES:
        # The search finds the entry that a draw starts from.
        mirrored = hi <= 0 and not listing.draws_upward
        return _last_key_up_to(lo, working) if mirrored else _last_key_below(hi, working)
    nearest = rounding.startswith("nearest")
    if nearest and (given := fmt._threshold(interval)) is not None:
        return _last_key_up_to(_count(given), working)
    own = listing.boundary(interval) if nearest else None

    # This settles a tie in a nearest mode, and the whole interval in any other.
    if rounding == "to_odd" and (from_infinity or to_infinity):
        goes_up = from_infinity
    elif rounding in ("nearest_even", "to_odd"):
        below, above = listing.codes(interval)
        odd = (below if below % 2 != above % 2 else interval + listing.infinite[0]) % 2
        goes_up = odd == (rounding == "nearest_even")
    elif rounding not in ("nearest_away", "toward_zero"):
        goes_up = rounding != "toward_negative"
    elif lo != -hi or from_infinity or to_infinity:
        upper_is_larger = to_infinity or (hi > -lo and not from_infinity)
        goes_up = upper_is_larger == (rounding == "nearest_away")
    elif own:
        goes_up = own > 0
    else:
        return _NEGATIVE_ZERO  # the input's sign decides

    if nearest:
        boundary = (lo + hi) // 2 if own is None else _count(own)
        return (_last_key_below if goes_up else _last_key_up_to)(boundary, working)
    if goes_up:
        return ~working.infinity if from_infinity else _last_key_up_to(lo, working)
    return working.infinity - 1 if to_infinity else _last_key_below(hi, working)


def _count(value: float) -> int:
    steps, exponent = Dyadic.of(value)
    return (-steps if math.copysign(1, value) < 0 else steps) << (exponent - _UNIT)


def _last_key_up_to(bound: int, working: DType) -> int:
    magnitude = Dyadic(abs(bound), _UNIT)
    if bound >= 0:
        return working.pattern(magnitude)
    steps, exponent = working.floor(magnitude)
    return ~(working.pattern(magnitude) + (steps << (exponent - _UNIT) != -bound))


def _last_key_below(bound: int, working: DType) -> int:
    return ~_last_key_up_to(-bound, working) - 1


def _stored(value: float, limit: float, working: DType, held: DType) -> int:
    """The pattern of a result that `held` must hold, with a magnitude not past the limit's."""
    if math.isnan(value):
        return working.nan
    sign = working.sign * (math.copysign(1, value) < 0)
    if math.isinf(value):
        return working.infinity | sign
    nearest, cap = held.nearest(Dyadic.of(value)), held.floor(Dyadic.of(limit))
    return min(working.pattern(nearest), working.pattern(cap)) | sign


def _array(words: list[int], dtype: DType) -> NDArray[Any]:
    return np.array(list(map(dtype.signed, words)), f"i{dtype.bits // 8}")
