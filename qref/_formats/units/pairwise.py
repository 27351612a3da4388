"""The matrix cores of AMD's MI250."""

from collections.abc import Sequence

from ..._core.exact import Exact, exact_sum, product
from ..._core.format import Format
from .base import ZERO, Rounder, Term, is_below_normal
from .presets import Preset, PresetUnit, add_preset


class PairwiseCore(PresetUnit):
    """c += (p0 + p1) + (p2 + p3), in float32 operations.

    An operand or a first c that is subnormal or zero is read as +0. A subnormal product or sum
    becomes a zero of its sign.
    """

    _gpu = "mi250"
    block = 4
    rounding = "nearest_even"

    def _start(self, c: Exact) -> Exact:
        return _read(c, self.output)

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        def flushed(x: Exact) -> Exact:
            x = rounded(x, self.output)
            return Exact(x.negative) if is_below_normal(x, self.output) else x

        def add(x: Exact, y: Exact) -> Exact:
            return flushed(exact_sum([x, y], "nearest_even"))

        a, b = self.inputs
        p0, p1, p2, p3 = (flushed(product(_read(t.a, a), _read(t.b, b))) for t in terms)
        return add(c, add(add(p0, p1), add(p2, p3)))


def _read(x: Exact, fmt: Format) -> Exact:
    return ZERO if is_below_normal(x, fmt) else x


for _name in ("float16", "bfloat16"):
    add_preset(("mi250",), Preset((_name,), PairwiseCore))
