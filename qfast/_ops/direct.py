"""Rounds a plain tensor with no operator, where nothing but autograd needs to see the call.

torch's dispatcher costs many times more than rounding a small tensor does.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends.call import NO_EXTRAS, Call, Extras
from .._backends.memory import check_writable, view_of
from .._torch import bare_apply, increment_versions, is_plain
from .affine import checked_extras
from .operator import check_tensors
from .randomness import draw_key_unobserved


class DirectStraightThrough(torch.autograd.Function):
    """The derivative is 1. With a `setup_context`, torch would inspect `forward` on every call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, how: tuple[Call, torch.dtype, Extras]) -> Tensor:
        call, dtype, extras = how
        return call.round(x, dtype, extras)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        # Autograd itself casts the gradient to the input's dtype.
        return gradients[0], None


_tracked = bare_apply(DirectStraightThrough)


def round_directly(
    call: Call,
    x: Tensor,
    dtype: torch.dtype,
    generator: torch.Generator | None,
    seed: int | None,
    extras: Extras,
    out: Tensor | None,
) -> Tensor | None:
    """`quantize` for a plain tensor. It checks the operands in `extras`, and draws the random key.

    Scales and zero points that are numbers must have been checked. If an operand needs the
    operator after all, it gives None, and has drawn nothing.
    """
    simple = (extras is NO_EXTRAS and not call.tiled) or _plainly_valid(call, x, extras)
    if not (simple and (out is None or _plainly_writable(out, x))):
        checked = _checked(call, x, extras, out)
        if checked is None:
            return None
        extras = checked
    if call.stochastic and extras.noise is None:
        key = draw_key_unobserved(generator, seed, call.device)
        extras = Extras(key) if extras is NO_EXTRAS else Extras(key, *extras[1:])
    wants_gradient = x.requires_grad or (out is not None and out.requires_grad)
    if wants_gradient and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        result: Tensor = _tracked(x, (call, dtype, extras))
        return result if out is None else out.copy_(result)
    if out is not None:
        increment_versions((out,))
    return call.round(x, dtype, extras, out)


def _plainly_valid(call: Call, x: Tensor, extras: Extras) -> bool:
    """The common case, which needs none of the general checks."""
    _, _, noise, axis, scale, zero_point, _, block, tensor_scale = extras
    ndim = x.ndim
    return (
        noise is None
        and block is None
        and (tensor_scale is None or type(tensor_scale) is float)
        and (type(scale) is float or (scale is None and zero_point is None))
        and type(axis) is int
        and (-ndim <= axis < ndim or axis == -1)
        and (ndim > 1 or not call.tiled)
    )


def _plainly_writable(out: Tensor, x: Tensor) -> bool:
    if not (is_plain(out) and out.is_contiguous() and x.is_contiguous()):
        return False
    gap = out.data_ptr() - x.data_ptr()
    return gap >= x.nbytes or -gap >= out.nbytes or (gap == 0 and x.itemsize == out.itemsize)


def _checked(call: Call, x: Tensor, extras: Extras, out: Tensor | None) -> Extras | None:
    """The operands as a kernel takes them, or None if the operator must see one."""
    _, _, noise, axis, scale, zero_point, _, block, tensor_scale = extras
    named = {"noise": noise, "scale": scale, "zero_point": zero_point, "tensor_scale": tensor_scale}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    if not _plainly_valid(call, x, extras):
        check_tensors(call.options.fmt, x, noise, axis, scale, zero_point, block, tensor_scale)
    if not all(map(is_plain, tensors.values())) or (out is not None and not is_plain(out)):
        return None
    if "scale" in tensors or "zero_point" in tensors or "tensor_scale" in tensors:
        extras = checked_extras(call.options.fmt, x.dtype is torch.float64, extras)
    if out is not None:
        check_writable(view_of(out), view_of(x), tensors)
    # Only the operator has the gradient of a scale.
    if "scale" in tensors and tensors["scale"].requires_grad and torch.is_grad_enabled():
        return None
    return extras
