"""Identities whose backward pass rounds the gradient, or looks at it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qfast._ops.tracing import exporting_to_onnx, is_tracing
from qfast._torch import transforms_active

from .cast import UNROUNDED, Cast, call
from .saturation import flag_saturation, given_tensors, round_and_flag
from .stateful import is_frozen

_library = torch.library.Library("qfast", "FRAGMENT")
# A traced or exported graph cannot hold a Python function, so it gets this operator.
_library.define(
    "round_gradient(Tensor x, str fmt, str rounding, str overflow, int random_bits, int axis, "
    "Tensor? scale, Tensor? zero_point, int? block=None, Tensor? tensor_scale=None) -> Tensor"
)


class _OnGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, change: Callable[[Tensor], Tensor], copies: bool) -> Tensor:
        return x.clone() if copies else x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.change, ctx.copies = inputs[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.change(gradients[0]), None, None


class _OnGradientWithTangent(_OnGradient):
    """A class of its own, since forward-mode autograd needs `jvp` and the compiler refuses it."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _OnGradient.forward(tangents[0], ctx.change, ctx.copies)


def on_gradient(x: Tensor, change: Callable[[Tensor], Tensor], copies: bool) -> Tensor:
    """Returns `x`, with `change` applied to its gradient in the backward pass.

    Without `copies` the result is a view that autograd forbids writing to.
    """
    if not torch.compiler.is_compiling() and transforms_active():
        return _OnGradientWithTangent.apply(x, change, copies)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return _OnGradient.apply(x, change, copies or x.layout != torch.strided)


def round_gradient(cast: Cast, gradient: Tensor) -> Tensor:
    """The rounded gradient, or NaN if it went out of range under a dynamic loss scale."""
    if cast.fmt is None:  # a function's range is unknown, but it must not hide an infinity
        return flag_saturation(UNROUNDED, gradient, call(cast, gradient))
    return round_and_flag(cast, gradient)


def rounding_gradient(x: Tensor, cast: Cast | None, copies: bool) -> Tensor:
    """Returns `x`, with its gradient rounded in the backward pass."""
    if cast is None or exporting_to_onnx():
        return x
    is_stored = is_tracing() or torch.compiler.is_exporting()
    if not (is_stored if cast._state is None else is_frozen()):
        return on_gradient(x, partial(round_gradient, cast), copies)
    if cast.fmt is None:
        raise ValueError(f"a traced graph cannot keep {cast!r} for its backward pass. Use a Cast")
    if cast.generator is not None:
        raise ValueError(
            "a traced graph cannot keep the generator of a backward cast. Leave it out"
        )
    cast = cast._for(x)
    options = (str(cast.fmt), cast.rounding, cast.overflow, cast.random_bits, cast.axis)
    return torch.ops.qfast.round_gradient(x, *options, *given_tensors(cast, x))


def _copy(x: Tensor, *_: object) -> Tensor:
    return x.clone()


def _keep_cast(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    names = ("fmt", "rounding", "overflow", "random_bits", "axis", "scale", "zero_point")
    ctx.cast = Cast(**dict(zip((*names, "block", "tensor_scale"), inputs[1:], strict=True)))


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return round_gradient(ctx.cast, gradient), *[None] * (len(ctx.needs_input_grad) - 1)


_library.impl("round_gradient", _copy, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::round_gradient", _copy, lib=_library)
torch.library.register_autograd(
    "qfast::round_gradient", _backward, setup_context=_keep_cast, lib=_library
)
