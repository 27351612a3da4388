"""As `floor`, after rounding amax to the element's mantissa width with ties up."""

import math
from fractions import Fraction

from .._core.exact import floor_log2, power_of_two
from .._formats import Float, Format, Scaled
from .base import Block, PowerOfTwoRule, emax


class Even(PowerOfTwoRule, name="even"):
    def check(self, element: Format, scale: Format) -> None:
        if not isinstance(element, Float):
            raise ValueError("rule='even' rounds to a mantissa width, so it needs a Float element")

    def exponent(self, block: Block, fmt: Scaled) -> int:
        assert isinstance(fmt.element, Float)
        amax = block.amax.magnitude
        step = power_of_two(floor_log2(amax) - fmt.element.man_bits)
        return floor_log2(math.floor(amax / step + Fraction(1, 2)) * step) - emax(fmt)
