"""Attaches a chosen derivative to a function that autograd cannot differentiate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


class _WithDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, function: Function, derivative: Function | None) -> Tensor:
        return function(x.contiguous())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.derivative = inputs[2]
        if ctx.derivative is not None:
            ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        if ctx.derivative is None:
            return gradients[0], None, None
        return gradients[0] * ctx.derivative(*ctx.saved_tensors), None, None


def straight_through(function: Function, x: Tensor) -> Tensor:
    return _WithDerivative.apply(x, function, None)


def like_tanh(function: Function, x: Tensor) -> Tensor:
    """Its derivative is 1 - y^2."""
    return _WithDerivative.apply(x, function, lambda y: 1 - y * y)
