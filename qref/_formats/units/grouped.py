"""Blackwell's unit for MXFP4 and NVFP4."""

from collections.abc import Sequence

from ..._core.exact import NAN, Exact, exact_sum
from ..scaled import Scaled
from .aligned import rounded_sum
from .base import Rounder, Term, all_finite, exponent, truncated_sum
from .presets import Preset, PresetUnit, add_preset


class GroupedCore(PresetUnit):
    """Each `group` of products is summed and scaled exactly. That sum's exponent is the sum of the
    two scales' exponents, whatever its size. The groups and c are then aligned and added as a
    `TensorCore` adds products."""

    _gpu = "b200"
    block = 64
    rounding = "toward_zero"
    group = 16
    fraction_bits = 35
    min_exponent = -139

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        if not all_finite([term.product for term in terms]):
            return NAN  # of the elements and the scales, only a scale can be, and only NaN
        if c.kind != "finite":
            return c
        fmt = self.inputs[0]
        assert isinstance(fmt, Scaled)
        addends = [c]
        exponents = [self.min_exponent] + ([] if c.is_zero else [exponent(c, self.output)])
        for start in range(0, self.block, self.group):
            products = [term.product for term in terms[start : start + self.group]]
            # Products that cancel still take part.
            if not all(x.is_zero for x in products):
                scales = terms[start].a_scale, terms[start].b_scale
                addends.append(exact_sum(products, "nearest_even"))
                exponents.append(sum(exponent(scale, fmt.scale) for scale in scales))
        place = max(exponents) - self.fraction_bits
        total = truncated_sum(addends, place)
        return rounded_sum(total, self.output, self.rounding, rounded)


for _name in ("mxfp4", "nvfp4", "scaled(e2m1,16)"):
    add_preset(("b200",), Preset((_name,), GroupedCore))
