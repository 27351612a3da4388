"""NVIDIA's rule: the least power of two at which nothing saturates."""

from .._core.exact import ceil_log2
from .._formats import Scaled
from .base import Block, PowerOfTwoRule


class RatioCeil(PowerOfTwoRule, name="rceil"):
    def exponent(self, block: Block, fmt: Scaled) -> int:
        return ceil_log2(block.amax.magnitude / fmt.element._highest)
