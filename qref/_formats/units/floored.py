"""The matrix cores of AMD's MI300."""

from collections.abc import Sequence
from fractions import Fraction

from ..._core.exact import Exact, exact_sum, finite, infinity
from .base import Rounder, Term, all_finite, exponent, floored, truncated_sum
from .presets import Preset, PresetUnit, add_preset


class FlooredCore(PresetUnit):
    """Sums the products apart from c, and then aligns the two by rounding down.

    The products are aligned to their largest exponent and truncated to `fraction_bits`. In FP8 the
    even and the odd positions are summed apart, and the two sums are aligned by rounding down.
    """

    _gpu = "mi300"
    rounding = "nearest_even"
    fraction_bits = 24  # of each product, and of c
    dot_bits = 32  # of the products' sum, beside c
    sum_bits = 31  # of the total, before it is rounded

    @property
    def is_fp8(self) -> bool:
        return self.inputs[0].bits == 8

    @property
    def block(self) -> int:  # type: ignore[override]
        return {8: 16, 16: 8}.get(self.inputs[0].bits, 4)

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        addends = [c, *(_overflowed(term.product) for term in terms)]
        if not all_finite(addends):
            return exact_sum(addends, "nearest_even")
        parts = (terms[0::2], terms[1::2]) if self.is_fp8 else (terms,)
        sums = [found for part in parts if (found := self._aligned_sum(part))]
        dot_exponent = max((top for _, top in sums), default=-999)
        dot = sum((floored(x, dot_exponent - self.fraction_bits) for x, _ in sums), Fraction(0))

        c_exponent = exponent(c, self.output)
        top = max(dot_exponent, c_exponent)
        total = floored(dot, top - self.dot_bits)
        if not (self.is_fp8 and c_exponent < top - self.fraction_bits - 1):
            total += floored(c.value, top - self.fraction_bits)
        total = floored(total, exponent(finite(total), self.output) - self.sum_bits)
        return rounded(finite(total), self.output)

    def _aligned_sum(self, terms: Sequence[Term]) -> tuple[Fraction, int] | None:
        """The sum and its exponent, unless every product is zero."""
        a, b = self.inputs
        exponents = [exponent(t.a, a) + exponent(t.b, b) for t in terms if not t.product.is_zero]
        if not exponents:
            return None
        top = max(exponents)
        return truncated_sum((term.product for term in terms), top - self.fraction_bits), top


def _overflowed(x: Exact) -> Exact:
    return infinity(x.negative) if x.magnitude >= 2**128 else x


for _names in (("float16",), ("bfloat16",), ("tf32",), ("float8_e4m3fnuz", "float8_e5m2fnuz")):
    add_preset(("mi300",), Preset(_names, FlooredCore))
