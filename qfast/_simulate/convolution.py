"""Convolutions as products. a is a batch of inputs, and b the weight."""

import math

import torch
from torch import Tensor

from .geometry import A, B, C, Geometry, Lowered
from .operands import Dims


class Convolution(Geometry):
    def __init__(
        self,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        output_padding: list[int],
        groups: int,
    ) -> None:
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.transposed, self.output_padding, self.groups = transposed, output_padding, groups

    def native(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Through the functions that autocast knows."""
        n, options = len(self.stride), (self.stride, self.padding)
        if self.transposed:
            function = getattr(torch, f"conv_transpose{n}d")
            return function(
                x, weight, bias, *options, self.output_padding, self.groups, self.dilation
            )
        return getattr(torch, f"conv{n}d")(x, weight, bias, *options, self.dilation, self.groups)

    def dims(self, operand: int, made: int) -> Dims:
        # Split into groups, an activation is (batch, group, channel, *positions). A weight is
        # (group, output channel, input channel, *kernel), with those two swapped if transposed.
        space = tuple(range(3, 3 + len(self.stride)))
        if operand == B:
            summed = 1 if (made == C) == self.transposed else 2
            return Dims((summed,), (3 - summed,), space, (0, self.groups))
        if made == B:
            return Dims((0, *space), (2,), (), (1, self.groups))
        return Dims((2,), (0, *space), (), (1, self.groups))

    def gradient(self, made: int, tensors: list[Tensor]) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.transposed, self.output_padding)
        wanted = [made == A, made == B, False]
        x, weight, gradient = tensors
        return torch.ops.aten.convolution_backward(
            gradient, x, weight, None, *options, self.groups, wanted
        )[made]

    def bias_gradient(self, gradient: Tensor, bias: Tensor) -> Tensor:
        return gradient.sum([0, *range(2, gradient.ndim)])

    def lower(self, made: int, tensors: list[Tensor]) -> Lowered:
        # The kernel slides over the `wide` tensor, and each of its stops is an element of the
        # other.
        wide, narrow = (C, A) if self.transposed else (A, C)
        shape = tensors[B].shape
        windows = self._windows(tensors[wide], shape[2:], tensors[narrow].shape[2:])
        rows = self._by_group(tensors[narrow]).mT
        return Lowered(rows, windows, narrow, lambda y: y.reshape(shape))

    def _by_group(self, x: Tensor) -> Tensor:
        """From (batch, channel, *positions, *kernel) to (group, batch and positions, the rest)."""
        n = len(self.stride)
        x = x.unflatten(1, (self.groups, -1))
        x = x.permute(1, 0, *range(3, 3 + n), 2, *range(3 + n, x.ndim))
        return x.reshape(self.groups, math.prod(x.shape[1 : 2 + n]), math.prod(x.shape[2 + n :]))

    def _windows(self, x: Tensor, kernel: torch.Size, stops: torch.Size) -> Tensor:
        x = torch.nn.functional.pad(x, [p for pad in reversed(self.padding) for p in (pad, pad)])
        for d in range(len(kernel)):
            reach = self.dilation[d] * (kernel[d] - 1) + 1
            x = x.unfold(2 + d, reach, self.stride[d]).narrow(2 + d, 0, stops[d])
            x = x[..., :: self.dilation[d]]
        return self._by_group(x)
