"""Given scales and block scales, on float32 tensors."""

import math
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, FLOAT64
from qfast._plan.rounding import Options
from qfast._plan.scaling import Rule, exponent_range, kernel_rule, scaling_for
from qref._formats import Scaled

from .elements import (
    HIGHEST,
    LOWEST,
    binade,
    constant,
    either,
    finish,
    is_negative,
    powers,
    round_elements,
    round_magnitude,
)

_LARGEST = float(np.finfo(np.float32).max)


def round_with_given_scale(
    x: Tensor, options: Options, scale: Tensor | None, zero_point: Tensor | None
) -> Tensor:
    scale = constant(1, x) if scale is None else scale.to(x)
    quotient = (x / scale).double()
    if zero_point is None:
        return round_elements(quotient, options, FLOAT32).float() * scale
    zero_point, negative = zero_point.to(quotient), is_negative(quotient)
    rounded = round_magnitude(quotient.abs(), negative, options)
    q = torch.where(
        quotient.abs() < constant(np.inf, quotient),
        torch.where(negative, -rounded, rounded),
        quotient,
    )
    q = q + zero_point
    q = finish(q, q.abs(), q < constant(0, q), options, FLOAT64)
    return (q - zero_point).float() * scale


def round_blocks(x: Tensor, options: Options, axis: int, tensor_scale: Tensor | None) -> Tensor:
    fmt = options.fmt
    assert isinstance(fmt, Scaled)
    finite = x.abs() < constant(np.inf, x)
    magnitudes = torch.where(finite, x.abs(), constant(0, x))
    amax = _over_blocks(torch.where(finite, magnitudes, constant(np.inf, x)), fmt, axis)
    element = options._replace(fmt=fmt.element, overflow="saturate")
    ordinary = (amax > constant(0, x)) & (amax < constant(np.inf, x))
    # A block of zeros is multiplied by 0, and one that is not finite by NaN.
    special = amax * constant(0, x)

    if fmt._rule._is_exact:
        scale = _power_of_two(amax.double(), fmt)
        q = round_elements(x.double() / scale, element, FLOAT64)
        return _limited(q * torch.where(ordinary, scale, special.double())).float()

    if fmt._rule._has_zero_point:
        values, zero = torch.where(finite, x, constant(0, x)), constant(0, x)
        below, above = (torch.maximum(_over_blocks(v, fmt, axis), zero) for v in (-values, values))
        scale, _ = _factors(below + above, amax, None, options)
        nearest = element._replace(rounding="nearest_even")
        z = round_elements(
            (below / scale + constant(fmt.min, x)).double(), nearest, FLOAT32
        ).float()
        q = round_elements((values / scale + z).double(), element, FLOAT32).float()
        return _limited((q - z) * torch.where(ordinary, scale, special))

    given = None if tensor_scale is None else tensor_scale.to(x).reshape(())
    before, after = _factors(amax, magnitudes.max(), given, options)
    before = torch.where(ordinary & (x != constant(0, x)), before, constant(1, x))
    quotient = (x / before if kernel_rule(fmt) == Rule.absmax else x * before).double()
    q = round_elements(_limited(quotient, 2.0**HIGHEST), element, FLOAT32).float()
    return _limited(q * torch.where(ordinary, after, special))


def _limited(x: Tensor, largest: float = _LARGEST) -> Tensor:
    """It keeps NaN and the sign of a zero."""
    magnitude = torch.where(x.abs() > constant(largest, x), constant(largest, x), x.abs())
    return magnitude * either(is_negative(x), -1, 1, x)


def _over_blocks(a: Tensor, fmt: Scaled, axis: int) -> Tensor:
    """Each element's block's largest. It broadcasts to `a`."""
    # A length that no size reaches stands for a whole dimension, so that sizes may stay symbolic.
    endless = 1 << 62
    for d, length in enumerate(fmt._block_shape([endless] * a.ndim, axis)):
        if length == endless:
            a = a.amax(d, keepdim=True)
        elif length > 1:
            a, size = a.transpose(d, -1), a.shape[d]
            padded = torch.nn.functional.pad(a, (0, (size + length - 1) // length * length - size))
            blocks = padded.reshape(*a.shape[:-1], -1, length)
            a = blocks.amax(-1, keepdim=True).expand_as(blocks).flatten(-2)[..., :size]
            a = a.transpose(d, -1)
    return a


def _power_of_two(amax: Tensor, fmt: Scaled) -> Tensor:
    scaling = scaling_for(
        Options(fmt, "nearest_even", "saturate", 32), False, FLOAT64, FLOAT64, False
    )
    index = binade(amax)
    # The first mantissa that carries into the next exponent.
    carries = amax >= powers(amax)[index] * constant(2 - math.ldexp(scaling.carry, -52), amax)
    exponents = np.arange(LOWEST, HIGHEST + 2) - scaling.emax
    scales = np.ldexp(1.0, np.clip(exponents, *exponent_range(fmt.scale)))
    return constant(scales, amax)[index + carries.long()]


def _factors(
    amax: Tensor, tensor_amax: Tensor, given: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """What an element is divided or multiplied by, and what it is multiplied by afterwards.

    `given` is a tensor scale, in place of the one from `tensor_amax`.
    """
    fmt = options.fmt
    assert isinstance(fmt, Scaled)
    k = scaling_for(options, False, FLOAT32, FLOAT32, False)
    largest, reach, least, one = (
        constant(np.uint32(bits).view(np.float32), amax)
        for bits in (k.element_max, k.reach, k.least, FLOAT32.bias << FLOAT32.man_bits)
    )

    def to_scale(s: Tensor) -> Tensor:
        rounding = Options(fmt.scale, "nearest_even", "saturate", 32)
        return round_elements(_limited(s.double(), 2.0**HIGHEST), rounding, FLOAT32).float()

    def at_least(s: Tensor) -> Tensor:
        return torch.where(s > least, s, least)

    match k.rule:
        case Rule.absmax | Rule.minmax:
            scale = to_scale(at_least(amax / largest))
            return scale, scale
        case Rule.two_level:
            stretch = _limited(reach / tensor_amax if given is None else one / given)
            # onnxruntime would rewrite (1 / a) b as b / a, so no Mul follows such a Div directly.
            scale = to_scale(amax * _limited(stretch * (one / largest).abs()))
            after = _limited(((one / stretch).abs() if given is None else given) * scale)
            return _limited(one / after), after
        case Rule.two_level_torchao:
            tensor_scale = tensor_amax / reach if given is None else given
            scale = to_scale(at_least(amax / largest / tensor_scale))
            return one / tensor_scale / scale, _limited(tensor_scale * scale)
        case Rule.none | Rule.given | Rule.power_of_two:
            raise ValueError(f"ONNX cannot express the rule {fmt.rule!r}")
        case _:
            assert_never(k.rule)
