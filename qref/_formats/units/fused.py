"""The `vdpbf16ps` instruction of x86 processors."""

from collections.abc import Sequence

from ..._core.exact import Exact, exact_sum, product
from ..._families.floating import Float
from .base import Rounder, Term, is_below_normal
from .presets import Preset, PresetUnit, add_preset

_FLUSHING = Float(8, 23, subnormals="flush_after")


class FusedCore(PresetUnit):
    """For each pair, two float32 fused multiply-adds, the odd element first. A subnormal operand,
    c or result is a zero of its sign."""

    _gpu = "avx512_bf16"
    block = 2
    rounding = "nearest_even"

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        for term in reversed(terms):
            addends = [_read(c), product(_read(term.a), _read(term.b))]
            c = rounded(exact_sum(addends, "nearest_even"), _FLUSHING)
        return c


def _read(x: Exact) -> Exact:
    """bfloat16 and float32 have the same smallest normal."""
    return Exact(x.negative) if is_below_normal(x, _FLUSHING) else x


add_preset(("avx512_bf16",), Preset(("bfloat16",), FusedCore))
