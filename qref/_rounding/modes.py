"""Steps 1 and 2 of rounding: the family gives two neighbours, and the mode chooses one."""

from fractions import Fraction
from typing import NamedTuple

from .._core.exact import Exact, dyadic
from .._formats import STOCHASTIC_MODES, Tuned


class Draw(NamedTuple):
    """What a stochastic mode is given: R, a random integer of N bits."""

    r: int = 0
    bits: int = 32


def takes_hi(rounding: str, side: int, lo_is_odd: bool, negative: bool) -> bool:
    """Whether a deterministic mode takes the larger magnitude, for a number between the two.

    `side` is -1 below the boundary, 0 on it and 1 above it.
    """
    match rounding:
        case "nearest_even":
            return side > 0 or (side == 0 and lo_is_odd)
        case "nearest_away":
            return side >= 0
        case "nearest_up":
            return side > 0 or (side == 0 and not negative)
        case "toward_zero":
            return False
        case "toward_positive":
            return not negative
        case "toward_negative":
            return negative
        case "to_odd":
            return not lo_is_odd
    raise ValueError(f"{rounding!r} is not a deterministic mode")


def chances(rounding: str, v: Fraction, bits: int) -> int:
    """K: how many of the 2^N draws take hi, for a number that lies v of the way from lo to hi."""
    scaled, unit = v.numerator << bits, v.denominator
    match rounding:
        case "stochastic":
            return scaled // unit
        case "stochastic_b":
            return (2 * scaled + unit) // (2 * unit)
        case "stochastic_c":
            return round(Fraction(scaled, unit))  # to nearest even
    raise ValueError(f"{rounding!r} is not a stochastic mode")


def round_unbounded(x: Exact, fmt: Tuned, rounding: str, draw: Draw) -> Exact:
    """Round as if the range had no ends. NaN and infinity are kept."""
    if x.kind != "finite":
        return x
    lo, hi, boundary, exponent, code = fmt._neighbours(x.magnitude)
    n, d = x.magnitude.as_integer_ratio()
    n, d = (n, d << exponent) if exponent >= 0 else (n << -exponent, d)  # n / d of their units
    if n and n == lo * d:
        return x
    if n == 0 or lo == hi:
        up = False
    elif rounding in STOCHASTIC_MODES:
        v = Fraction(n - lo * d, (hi - lo) * d)
        up = chances(rounding, v, draw.bits) + draw.r >= 1 << draw.bits
    else:
        side = (n > boundary * d) - (n < boundary * d)
        up = takes_hi(rounding, side, code % 2 == 1, x.negative)
    # -0 is not a negative number, so in an unsigned format it becomes what +0 does.
    negative = x.negative and (n > 0 or fmt._ends[1].negative)
    return Exact(negative, dyadic(hi if up else lo, exponent))
