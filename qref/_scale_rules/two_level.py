"""NVFP4's block scales under a tensor scale, in the order of NVIDIA's Transformer Engine."""

from .._core.exact import exact
from .._formats import Scaled
from .._rounding.precision import Precision, at_most
from .base import Block, BlockScale, DefinedRule, times, to_scale_format

_ONE = exact(1)


class TwoLevel(DefinedRule, name="two_level"):
    _has_tensor_scale = True

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        largest = p.number(fmt.element._highest)
        reach = p.number(fmt.element._highest * fmt.scale._highest)
        stretch = at_most(p.div(reach, block.tensor_amax), p.largest)
        t = p.div(_ONE, stretch)
        per_step = at_most(p.mul(stretch, p.div(_ONE, largest)), p.largest)
        s = to_scale_format(p.mul(block.amax, per_step), fmt, p)
        both = at_most(p.mul(t, s), p.largest)
        inverse = at_most(p.div(_ONE, both), p.largest)
        return BlockScale(s, lambda x: p.mul(x, inverse), lambda q: times(q, both, fmt, p))
