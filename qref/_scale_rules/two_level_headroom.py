"""`two_level` with room above the largest block's scale, so that a search can raise it."""

from fractions import Fraction

from .._core.exact import floor_log2, power_of_two
from .._formats import Format
from .two_level import TwoLevel


class TwoLevelHeadroom(TwoLevel, name="two_level_headroom"):
    def _usual_scale(self, scale: Format) -> Fraction:
        """256 for e4m3, in place of 448."""
        return power_of_two(floor_log2(scale._highest))
