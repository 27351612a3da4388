"""Spreads the element's range from a block's minimum to its maximum, with a zero point."""

from fractions import Fraction

from .._core.exact import finite
from .._formats import Fixed, Format, Scaled, short_name
from .._rounding.element import round_element
from .._rounding.modes import Draw
from .._rounding.precision import Precision, at_most
from .base import Block, BlockScale, DefinedRule, dividing


class MinMax(DefinedRule, name="minmax"):
    _has_zero_point = True

    def check(self, element: Format, scale: Format) -> None:
        # Then float32 holds each value, and the difference of any two.
        if not (isinstance(element, Fixed) and element.width <= 24):
            raise ValueError(
                "rule='minmax' has a zero point, which is for a Fixed of up to 24 bits, such as "
                f"'uint4', not {short_name(element)}. Other elements can take rule='absmax'"
            )
        if not 2.0**-64 <= element.smallest_subnormal <= 2.0**64:
            raise ValueError("rule='minmax' needs an element whose step is within 2^+-64")

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        values = [Fraction(0), *(x.value for x in block.values)]
        lo, hi, qmin, qmax = min(values), max(values), fmt.element._lowest, fmt.element._highest
        s = dividing(p.div(p.number(hi - lo), finite(qmax - qmin)), block, fmt, p).scale
        z = p.add(p.div(finite(-lo), s), finite(qmin))
        z = round_element(z, fmt.element, "nearest_even", "saturate", Draw())
        return BlockScale(
            s,
            lambda x: p.add(p.div(x, s), z),
            lambda q: at_most(p.mul(p.add(q, -z), s), p.largest),
            z,
        )
