"""A short way through a linear layer, for eager calls that would record nothing new.

Recognising a product and recording it costs more than multiplying by one token does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from qfast._torch import is_plain, own_parameters

from ..frames.frame import Frame
from ..frames.origins import only_activations
from ..operands.contraction import linear_geometry
from ..products.product import Product, run_product


def form_of(frame: Frame, args: Any) -> tuple[Any, ...] | None:
    """All that decides what is recorded of this call of `F.linear`. It is None unless a module
    applies its own `weight` and `bias` to an activation, with nothing unusual around it."""
    if len(args) != 3 or frame.listener is not None or frame.in_hooks or frame.in_parametrization:
        return None
    x, weight, bias = args
    own, tracks = own_parameters(frame.module), torch.is_grad_enabled()
    if weight is not own.get("weight") or bias is not own.get("bias"):
        return None
    if type(weight) is not Parameter or frame.projection is not None:
        return None
    # Gradients that have been turned off may mean the forward pass of a custom Function.
    if not only_activations((x,), frame.table) or (frame.had_gradients and not tracks):
        return None
    if not (type(x) is Tensor and is_plain(x) and is_plain(weight)):
        return None
    device = "cpu" if x.is_cpu else x.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return x.ndim, x.dtype, weight.ndim, weight.dtype, bias is None, autocast


def remember(frame: Frame, form: tuple[Any, ...], args: Any) -> None:
    """Notes that a call of this form has gone the long way."""
    x, weight, _ = args
    policy = frame.policy
    if frame.assignment is None or policy is None or "linear" not in policy.ops:
        return
    is_real = all(each.is_floating_point() and each.itemsize > 1 for each in (x, weight))
    if is_real and policy.grad_input is policy.grad_weight is policy.bias is None:
        geometry, roles = linear_geometry(x.ndim, weight.ndim), ("input", "weight")
        product = Product(geometry, functional.linear, roles, policy, frame.cache())
        frame.assignment.repeats[form] = product


def repeat(frame: Frame, form: tuple[Any, ...], args: Any) -> Tensor | None:
    product = None if frame.assignment is None else frame.assignment.repeats.get(form)
    return None if product is None else run_product(product, *args, product.policy.output)
