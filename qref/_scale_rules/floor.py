"""The rule of the OCP MX specification. The largest elements of a block may saturate."""

from .._core.exact import floor_log2
from .._formats import Scaled
from .base import Block, PowerOfTwoRule, emax


class Floor(PowerOfTwoRule, name="floor"):
    def exponent(self, block: Block, fmt: Scaled) -> int:
        return floor_log2(block.amax.magnitude) - emax(fmt)
