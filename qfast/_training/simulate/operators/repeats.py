"""A short way through a linear layer, for eager calls that would record nothing new.

Recognising a product and recording it costs more than multiplying by one token does.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from qfast._backends.call import NO_EXTRAS, Call
from qfast._backends.choice import chosen_backend
from qfast._backends.prepare import prepare
from qfast._torch import is_plain, own_parameters, unobserved
from qfast._training.casts.cast import Cast, is_stochastic

from ..frames.frame import Frame
from ..frames.origins import is_activation
from ..operands.contraction import linear_geometry
from ..operands.geometry import B, C
from ..operands.layout import round_operand
from ..policies.state import with_static_scales
from ..products.precision import in_full_precision
from ..products.product import Product, run_product

Form = tuple[Any, ...]


def form_of(around: Frame, x: Any, weight: Any, bias: Any) -> Form | None:
    """All that decides how a module's call of `F.linear` on its own `weight` and `bias` runs and is
    recorded. It is None unless `x` is an activation, and nothing unusual is around the call."""
    if around.listener is not None or around.in_parametrization or type(weight) is not Parameter:
        return None
    if not (is_activation(x, around.table) and is_plain(x) and is_plain(weight)):
        return None
    if bias is not None and type(bias) is not Parameter:
        return None
    kind, device = ("cpu", None) if x.is_cpu else (x.device.type, x.device)
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    backend = chosen_backend.get()
    return x.ndim, x.dtype, weight.ndim, weight.dtype, bias is None, device, autocast, backend


def form_in(frame: Frame, args: Any) -> Form | None:
    """`form_of` a call that the mode has seen in this frame."""
    # Gradients that have been turned off may mean the forward pass of a custom Function.
    turned_off = frame.had_gradients and not torch.is_grad_enabled()
    if len(args) != 3 or turned_off or frame.in_hooks or frame.projection is not None:
        return None
    own = own_parameters(frame.module)
    is_own = args[1] is own.get("weight") and args[2] is own.get("bias")
    return form_of(frame, *args) if is_own else None


def remember(frame: Frame, form: Form, x: Tensor, weight: Tensor) -> None:
    """Notes that a call of this form has gone the long way."""
    policy = frame.policy
    if frame.assignment is None or policy is None or "linear" not in policy.ops:
        return
    if frame.assignment.scales is not None and frame.assignment.scales.casts:
        policy = with_static_scales(frame.assignment.scales, policy)
        if policy is None:
            return
    is_real = all(each.is_floating_point() and each.itemsize > 1 for each in (x, weight))
    if is_real and policy.grad_input is policy.grad_weight is policy.bias is None:
        geometry, roles = linear_geometry(x.ndim, weight.ndim), ("input", "weight")
        casts = (policy.input, policy.weight, policy.grad_output)
        product = Product(geometry, functional.linear, roles, policy, casts, frame.cache())
        frame.assignment.repeats[form] = Repeat(product, x)


class Repeat:
    """Runs the calls of one form."""

    __slots__ = ("_cache", "_call", "_dims", "_is_direct", "_product", "_weight")

    def __init__(self, product: Product, x: Tensor) -> None:
        policy, self._product = product.policy, product
        self._cache, self._weight = product.cache, policy.weight
        self._dims, self._call = product.geometry.dims(B, C), _kernel(policy.input, x)
        has_input = policy.input is None or self._call is not None
        self._is_direct = has_input and all(
            x is None for x in (policy.output, policy.accumulator, policy.rotation)
        )

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        direct = self._is_direct and not torch.is_grad_enabled() and unobserved()
        if not (direct and x.stride() == _row_major(x.shape)):
            return run_product(self._product, x, weight, bias, self._product.policy.output)
        # The steps of `Product.forward`, less the checks that the form has settled.
        if self._call is not None:
            x = self._call.round(x, x.dtype, NO_EXTRAS)
        if self._cache is None or self._weight is None:
            weight = round_operand(self._weight, weight, self._dims)
        else:
            weight = self._cache.get_part(round_operand, self._weight, weight, self._dims, weight)
        return in_full_precision("matmul", functional.linear, x, weight, bias)


def _kernel(cast: Cast | None, x: Tensor) -> Call | None:
    """What rounds a linear layer's input, if that takes no other operand and no new layout."""
    if cast is None or is_stochastic(cast) or not cast.scale is cast.zero_point is None:
        return None
    if (
        cast.fmt is None
        or cast.tensor_scale is not None
        or type(getattr(cast.fmt, "block", 1)) is not int
    ):
        return None
    options = (cast.fmt, cast.rounding, cast.overflow, cast.random_bits)
    return prepare(*options, x.dtype, x.dtype, None, x.device)


@lru_cache(maxsize=256)
def _row_major(shape: torch.Size) -> tuple[int, ...]:
    """Unlike `is_contiguous`, comparing with these takes in the dimensions of size 1."""
    return tuple(shape[d + 1 :].numel() for d in range(len(shape)))
