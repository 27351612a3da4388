"""Takes amax up to a power of two, so that nothing saturates."""

from .._core.exact import ceil_log2
from .._formats import Scaled
from .base import Block, PowerOfTwoRule, emax


class Ceil(PowerOfTwoRule, name="ceil"):
    def exponent(self, block: Block, fmt: Scaled) -> int:
        return ceil_log2(block.amax.magnitude) - emax(fmt)
