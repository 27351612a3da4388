"""NVFP4's block scales under a tensor scale, in the order of NVIDIA's Transformer Engine."""

from .._core.exact import Exact
from .._formats import Scaled
from .._rounding.precision import Precision, at_most
from .base import ONE, Block, BlockScale, DefinedRule, multiplied, times, to_scale_format


def _stretch(tensor_amax: Exact, fmt: Scaled, p: Precision) -> Exact:
    reach = p.number(fmt.element._highest * fmt._rule._usual_scale(fmt.scale))
    return at_most(p.div(reach, tensor_amax), p.largest)


class TwoLevel(DefinedRule, name="two_level"):
    _has_tensor_scale = True

    def _tensor_scale(self, tensor_amax: Exact, fmt: Scaled, p: Precision) -> Exact:
        return p.div(ONE, _stretch(tensor_amax, fmt, p))

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        largest = p.number(fmt.element._highest)
        if (t := block.tensor_scale) is None:
            stretch = _stretch(block.tensor_amax, fmt, p)
            t = p.div(ONE, stretch)
        else:
            stretch = at_most(p.div(ONE, t), p.largest)
        per_step = at_most(p.mul(stretch, p.div(ONE, largest)), p.largest)
        s = to_scale_format(multiplied(p.mul(block.amax, per_step), block, p), fmt, p)
        both = at_most(p.mul(t, s), p.largest)
        inverse = at_most(p.div(ONE, both), p.largest)
        return BlockScale(s, lambda x: p.mul(x, inverse), lambda q: times(q, both, fmt, p))
