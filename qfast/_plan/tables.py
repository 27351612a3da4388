"""The arrays of a table's search, which csrc/core/constants.h describes."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qref._formats import STOCHASTIC_MODES, Table

from .dtypes import FLOAT64, DType, Dyadic

# Numbers here are whole counts of 2^-1075, which every float64 and every midpoint is.
_UNIT = FLOAT64.quantum - 1

# Entries past the end, for lookups that load whole vectors.
_PADDING = 32


class Search(NamedTuple):
    """Signed integers, in the order of the table's values."""

    levels: int
    thresholds: NDArray[Any]
    results: NDArray[Any]
    exact: NDArray[Any]

    def packed(self) -> list[bytes]:
        # Level l holds every 2^(levels - l)-th threshold, and starts at entry 2^l.
        steps = (1 << (self.levels - level) for level in range(self.levels))
        rows = (self.thresholds[step // 2 - 1 :: step] for step in steps)
        tree = np.concatenate([np.zeros(1, self.thresholds.dtype), *rows])
        size = 8 * ((1 << self.levels) + _PADDING)
        return [array.tobytes().ljust(size, b"\0") for array in (tree, self.results, self.exact)]


def search_for(
    table: Table, rounding: str, working: DType, held: DType, gives_codes: bool
) -> Search:
    values = list(map(_count, table.values()))
    levels = (len(values) - 1).bit_length()
    given = table.thresholds if rounding.startswith("nearest") else None
    if given is None:
        keys = [_threshold(i, *gap, rounding, working) for i, gap in enumerate(pairwise(values))]
    else:
        keys = [_last_key_up_to(_count(threshold), working) for threshold in given]
    keys += [working.sign - 1] * ((1 << levels) - len(values))

    if gives_codes:
        results = [working.pattern(Dyadic(code, 0)) for code in range(len(values))]
    else:
        results = [_stored(value, values[-(value > 0)], working, held) for value in values]
    exact = [_stored(value, value, FLOAT64, FLOAT64) for value in (*values, values[-1])]

    def array(words: list[int], dtype: DType) -> NDArray[Any]:
        return np.array(list(map(dtype.signed, words)), f"i{dtype.bits // 8}")

    return Search(levels, array(keys, working), array(results, working), array(exact, FLOAT64))


def _count(value: float) -> int:
    steps, exponent = Dyadic.of(value)
    return (-steps if value < 0 else steps) << (exponent - _UNIT)


def _threshold(index: int, lo: int, hi: int, rounding: str, working: DType) -> int:
    """The key of the largest input that goes down to lo."""
    if rounding in STOCHASTIC_MODES:
        goes_up = False  # the search finds the value below, and the draw comes after
    elif rounding in ("nearest_away", "toward_zero"):
        if lo == -hi:
            return -1  # the key of -0, so the sign decides
        goes_up = (hi > -lo) == (rounding == "nearest_away")
    elif rounding in ("nearest_even", "to_odd"):
        goes_up = index % 2 == (rounding == "nearest_even")
    else:
        goes_up = rounding != "toward_negative"
    # In a nearest mode that settled only a tie. In the others it settled the whole gap.
    if rounding.startswith("nearest"):
        return (_last_key_below if goes_up else _last_key_up_to)((lo + hi) // 2, working)
    return _last_key_up_to(lo, working) if goes_up else _last_key_below(hi, working)


def _last_key_up_to(bound: int, working: DType) -> int:
    """A key is a pattern as a signed integer in the order of the values: -1 is -0, and 0 is +0."""
    magnitude = Dyadic(abs(bound), _UNIT)
    if bound >= 0:
        return working.pattern(magnitude)
    steps, exponent = working.floor(magnitude)
    return ~(working.pattern(magnitude) + (steps << (exponent - _UNIT) != -bound))


def _last_key_below(bound: int, working: DType) -> int:
    return ~_last_key_up_to(-bound, working) - 1


def _stored(value: int, limit: int, working: DType, held: DType) -> int:
    nearest, cap = held.nearest(Dyadic(abs(value), _UNIT)), held.floor(Dyadic(abs(limit), _UNIT))
    return min(working.pattern(nearest), working.pattern(cap)) | working.sign * (value < 0)
