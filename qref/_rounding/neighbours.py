"""Step 1 of rounding: the two magnitudes of a format that lie around a given one."""

import math
from fractions import Fraction
from functools import singledispatch
from typing import NamedTuple

from .._core.exact import floor_log2
from .._families.posit import posit_magnitude
from .._formats import Fixed, Float, Format, Posit, power_of_two


class Neighbours(NamedTuple):
    """lo <= magnitude < hi, or lo == hi where the format leaves no choice."""

    lo: Fraction
    hi: Fraction
    boundary: Fraction  # where rounding to nearest changes from lo to hi
    code: int  # the code of lo, which says whether it is even or odd


def _halfway(lo: Fraction, step: Fraction, code: int) -> Neighbours:
    return Neighbours(lo, lo + step, lo + step / 2, code)


def _only(fmt: Format, code: int) -> Neighbours:
    value = fmt._magnitude(code)
    return Neighbours(value, value, value, code)


@singledispatch
def neighbours(fmt: Format, magnitude: Fraction) -> Neighbours:
    """A Float or a Fixed goes on past its largest value here, as if its range had no end."""
    raise TypeError(f"{type(fmt).__name__} is not a format family that qref defines")


@neighbours.register
def _fixed(fmt: Fixed, magnitude: Fraction) -> Neighbours:
    code = magnitude // fmt._step
    return _halfway(code * fmt._step, fmt._step, code)


@neighbours.register
def _float(fmt: Float, magnitude: Fraction) -> Neighbours:
    smallest_normal = power_of_two(fmt._min_exponent)
    if magnitude >= smallest_normal:
        exponent = floor_log2(magnitude)
    elif fmt.subnormals:
        exponent = fmt._min_exponent
    elif fmt.zero:
        return _halfway(Fraction(0), smallest_normal, code=0)
    else:
        return _only(fmt, code=0)
    step = power_of_two(exponent - fmt.man_bits)
    significand = magnitude // step
    # A normal significand's leading bit adds the last 1 to the exponent field.
    code = ((exponent + fmt.bias - 1) << fmt.man_bits) + significand
    return _halfway(significand * step, step, code)


@neighbours.register
def _posit(fmt: Posit, magnitude: Fraction) -> Neighbours:
    if magnitude == 0:
        return _only(fmt, code=0)
    if magnitude * fmt._highest < 1:  # below minpos, which is 1 / maxpos
        return _only(fmt, code=1)
    if magnitude >= fmt._highest:
        return _only(fmt, fmt._top_code)
    # Write the magnitude as a posit of unlimited width, and keep the bits that fit.
    scale = floor_log2(magnitude)
    regime, exponent = divmod(scale, 1 << fmt.es)
    regime_bits = "1" * (regime + 1) + "0" if regime >= 0 else "0" * -regime + "1"
    fraction = magnitude / power_of_two(scale) - 1
    unlimited = int(regime_bits, 2) + (exponent + fraction) / (1 << fmt.es)
    code = math.floor(unlimited * power_of_two(fmt.width - 1 - len(regime_bits)))
    # The boundary is the posit, one bit wider, that lies between the two.
    boundary = posit_magnitude(2 * code + 1, fmt.width + 1, fmt.es)
    return Neighbours(fmt._magnitude(code), fmt._magnitude(code + 1), boundary, code)
