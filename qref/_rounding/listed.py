"""Rounding to a table. Neighbours are taken on the signed line, and the ends saturate."""

from bisect import bisect_right
from fractions import Fraction

from .._core.exact import NAN, Exact, finite
from .._formats import STOCHASTIC_MODES, Table
from .modes import Draw, chances, round_unbounded
from .store import STORAGE


def round_to_table(x: Exact, table: Table, rounding: str, draw: Draw) -> Exact:
    return NAN if x.is_nan else finite(table._magnitude(_index(x, table, rounding, draw)))


def _index(x: Exact, table: Table, rounding: str, draw: Draw) -> int:
    if x.is_infinite:
        return 0 if x.negative else table._top_code
    below = bisect_right(table._values, x.value) - 1
    if below in (-1, table._top_code) or table._values[below] == x.value:
        return max(below, 0)
    return below + _goes_up(x, table, below, rounding, draw)


def _goes_up(x: Exact, table: Table, below: int, rounding: str, draw: Draw) -> bool:
    lo, hi = table._magnitude(below), table._magnitude(below + 1)
    if rounding in STOCHASTIC_MODES:
        # v is worked out with float64's precision.
        v = _to_53_bits(_to_53_bits(x.value - lo) / _to_53_bits(hi - lo))
        return chances(rounding, v, draw.bits) + draw.r >= 1 << draw.bits
    if rounding.startswith("nearest"):
        if table.thresholds is not None:
            return x.value > table.thresholds[below]
        if x.value != (lo + hi) / 2:
            return x.value > (lo + hi) / 2
    match rounding:
        case "nearest_even":
            return below % 2 == 1
        case "to_odd":
            return below % 2 == 0
        case "nearest_up" | "toward_positive":
            return True
        case "toward_negative":
            return False
    # Between two values of one magnitude, the input's own sign decides.
    if abs(lo) == abs(hi):
        return not x.negative
    return (abs(hi) > abs(lo)) == (rounding == "nearest_away")


def _to_53_bits(value: Fraction) -> Fraction:
    return round_unbounded(finite(value), STORAGE["float64"], "nearest_even", Draw()).magnitude
