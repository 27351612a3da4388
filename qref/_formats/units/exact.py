"""The matrix cores of AMD's MI100."""

from collections.abc import Sequence

from ..._core.exact import Exact, exact_sum
from ..names import display_name
from .base import ZERO, Rounder, Term
from .presets import Preset, PresetUnit, add_preset


class ExactCore(PresetUnit):
    """The exact sum of c and 4 float16 or 2 bfloat16 products, rounded once. If it is zero, it is
    +0."""

    _gpu = "mi100"
    rounding = "nearest_even"

    @property
    def block(self) -> int:  # type: ignore[override]
        return 4 if display_name(self.inputs[0]) == "float16" else 2

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        addends = [ZERO, c, *(term.product for term in terms)]
        return rounded(exact_sum(addends, "nearest_even"), self.output)


for _name in ("float16", "bfloat16"):
    add_preset(("mi100",), Preset((_name,), ExactCore))
