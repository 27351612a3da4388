"""How a block's largest magnitude, amax, sets its scale."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from .._core.exact import Exact, finite, floor_log2, product
from .._formats import Float, Scaled, power_of_two
from .._rounding.modes import Draw, round_unbounded
from .._rounding.overflow import apply_overflow
from .._rounding.precision import Precision, at_least, at_most
from .._rounding.store import store

# A power-of-two scale and its reciprocal are both normal float64s.
_WIDEST_EXPONENT = 1022

_ONE = finite(Fraction(1))


class BlockScale(NamedTuple):
    scale: Exact  # a value of the scale format
    divide: Callable[[Exact], Exact]  # from an input to what the element rounds
    multiply: Callable[[Exact], Exact]  # from an element to its value


def block_scale(fmt: Scaled, amax: Exact, tensor_amax: Exact, precision: Precision) -> BlockScale:
    if fmt.rule == "absmax":
        return _absmax(fmt, amax, precision)
    if fmt.rule == "two_level":
        return _two_level(fmt, amax, tensor_amax, precision)
    if fmt.rule == "two_level_torchao":
        return _two_level_torchao(fmt, amax, tensor_amax, precision)
    s = _exponent(fmt, amax.magnitude)
    scale, inverse = finite(power_of_two(s)), finite(power_of_two(-s))
    return BlockScale(scale, lambda x: product(x, inverse), lambda q: product(q, scale))


def _exponent(fmt: Scaled, amax: Fraction) -> int:
    lowest = max(floor_log2(Fraction(fmt.scale.smallest_subnormal)), -_WIDEST_EXPONENT)
    highest = min(floor_log2(fmt.scale._highest), _WIDEST_EXPONENT)
    if amax == 0:
        return lowest
    element = fmt.element
    emax = floor_log2(element._highest)
    if fmt.rule == "rceil":
        s = _ceil_log2(amax / element._highest)
    elif fmt.rule == "ceil":
        s = _ceil_log2(amax) - emax
    elif fmt.rule == "even" and isinstance(element, Float):
        step = power_of_two(floor_log2(amax) - element.man_bits)
        s = floor_log2(math.floor(amax / step + Fraction(1, 2)) * step) - emax
    else:
        s = floor_log2(amax) - emax
    return min(max(s, lowest), highest)


def _ceil_log2(x: Fraction) -> int:
    return -floor_log2(1 / x)


def _to_scale_format(x: Exact, fmt: Scaled, w: Precision) -> Exact:
    rounded = round_unbounded(x, fmt.scale, "nearest_even", Draw())
    saturated = apply_overflow(rounded, fmt.scale, "nearest_even", "saturate")
    return store(saturated, fmt.scale, "saturate", w.dtype)


def _absmax(fmt: Scaled, amax: Exact, w: Precision) -> BlockScale:
    smallest = at_least(finite(Fraction(fmt.scale.smallest_subnormal)), w.smallest)
    s = _to_scale_format(at_least(w.div(amax, w.number(fmt.element._highest)), smallest), fmt, w)
    return BlockScale(s, lambda x: w.div(x, s), lambda q: _times(q, s, fmt, w))


def _two_level(fmt: Scaled, amax: Exact, tensor_amax: Exact, w: Precision) -> BlockScale:
    """NVFP4 in the order of NVIDIA's Transformer Engine."""
    largest, reach = (
        w.number(fmt.element._highest),
        w.number(fmt.element._highest * fmt.scale._highest),
    )
    stretch = at_most(w.div(reach, tensor_amax), w.largest)
    t = w.div(_ONE, stretch)
    per_step = at_most(w.mul(stretch, w.div(_ONE, largest)), w.largest)
    s = _to_scale_format(w.mul(amax, per_step), fmt, w)
    both = at_most(w.mul(t, s), w.largest)
    inverse = at_most(w.div(_ONE, both), w.largest)
    return BlockScale(s, lambda x: w.mul(x, inverse), lambda q: _times(q, both, fmt, w))


def _two_level_torchao(fmt: Scaled, amax: Exact, tensor_amax: Exact, w: Precision) -> BlockScale:
    """NVFP4 in torchao's order."""
    largest, reach = (
        w.number(fmt.element._highest),
        w.number(fmt.element._highest * fmt.scale._highest),
    )
    t = w.div(tensor_amax, reach)
    smallest = at_least(finite(Fraction(min(fmt.scale.smallest_normal, fmt.scale.max))), w.smallest)
    s = _to_scale_format(at_least(w.div(w.div(amax, largest), t), w.number(smallest)), fmt, w)
    inverse, both = w.div(w.div(_ONE, t), s), at_most(w.mul(t, s), w.largest)
    # The inverse is infinite for a tiny tensor, and a zero must not become NaN.
    return BlockScale(
        s, lambda x: x if x.is_zero else w.mul(x, inverse), lambda q: _times(q, both, fmt, w)
    )


def _times(q: Exact, scale: Exact, fmt: Scaled, w: Precision) -> Exact:
    return at_most(w.mul(store(q, fmt.element, "saturate", w.dtype), scale), w.largest)
