"""FP8 by the `mma.sync` instruction on Hopper and Blackwell, which runs it on the float16 core."""

from collections.abc import Sequence

from ..._core.exact import Exact, exact_sum
from ..._core.text import get_format
from ..names import display_name
from .aligned import TensorCore
from .base import ZERO, Rounder, Term
from .presets import FP8, Preset, PresetUnit, add_preset, find_preset


class InterleavedCore(PresetUnit):
    """Of each 32 terms, the float16 core sums from zero those with k mod 4 < 2, and goes on over
    the rest. c is then added, to nearest even."""

    _gpu, _instruction = "h100", "mma.sync"
    block = 32
    rounding = "nearest_even"

    @property
    def core(self) -> TensorCore:
        """The float16 core, which is the same on both generations."""
        halves, output = (get_format("float16"),) * 2, display_name(self.output)
        core = find_preset(self._gpu, halves, output, None).make(halves, output, None)
        assert isinstance(core, TensorCore)
        return core

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        core = self.core
        total = core._add_block([t for k, t in enumerate(terms) if k % 4 < 2], ZERO, rounded)
        total = core._add_block([t for k, t in enumerate(terms) if k % 4 >= 2], total, rounded)
        return rounded(exact_sum([total, c], "nearest_even"), self.output)


add_preset(
    ("h100", "h200", "b200"), Preset(FP8, InterleavedCore, ("float32", "float16"), "mma.sync")
)
