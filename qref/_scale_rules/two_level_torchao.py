"""NVFP4's block scales under a tensor scale, in torchao's order."""

from .._core.exact import Exact, exact
from .._formats import Scaled
from .._rounding.precision import Precision, at_least, at_most
from .base import Block, BlockScale, DefinedRule, least_scale, multiplied, times, to_scale_format


class TwoLevelTorchao(DefinedRule, name="two_level_torchao"):
    _has_tensor_scale = True

    def _tensor_scale(self, tensor_amax: Exact, fmt: Scaled, p: Precision) -> Exact:
        return p.div(tensor_amax, p.number(fmt.element._highest * fmt.scale._highest))

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        largest = p.number(fmt.element._highest)
        t = block.tensor_scale or self._tensor_scale(block.tensor_amax, fmt, p)
        least = p.number(least_scale(min(fmt.scale.smallest_normal, fmt.scale.max), fmt, p))
        candidate = multiplied(p.div(p.div(block.amax, largest), t), block, p)
        s = to_scale_format(at_least(candidate, least), fmt, p)
        inverse, both = p.div(p.div(exact(1), t), s), at_most(p.mul(t, s), p.largest)
        # The inverse is infinite for a tiny tensor, and a zero must not become NaN.
        return BlockScale(
            s, lambda x: x if x.is_zero else p.mul(x, inverse), lambda q: times(q, both, fmt, p)
        )
