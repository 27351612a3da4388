"""Takes a block's largest magnitude to the element's largest value."""

from .._formats import Scaled
from .._rounding.precision import Precision
from .base import Block, BlockScale, DefinedRule, dividing


class AbsMax(DefinedRule, name="absmax"):
    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        return dividing(p.div(block.amax, p.number(fmt.element._highest)), block, fmt, p)
