"""Takes a block's largest magnitude to half of the element's range: 7.5 for int4."""

from .._formats import Format, Scaled, short_name
from .._rounding.precision import Precision
from .base import Block, BlockScale, DefinedRule, dividing


class Symmetric(DefinedRule, name="symmetric"):
    def check(self, element: Format, scale: Format) -> None:
        if element.min >= 0:
            raise ValueError(
                f"rule='symmetric' needs an element with negative values, not {short_name(element)}"
                ". Use a signed one, or rule='minmax'"
            )
        if element.max - element.min >= 2.0**128:
            raise ValueError("rule='symmetric' needs an element whose range float32 holds")

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        half_range = p.number((fmt.element._highest - fmt.element._lowest) / 2)
        return dividing(p.div(block.amax, half_range), block, fmt, p)
