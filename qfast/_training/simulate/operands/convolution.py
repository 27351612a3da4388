"""Convolutions as products. a is a batch of inputs, and b the weight."""

import math
from typing import Any

import torch
from torch import Tensor

from .geometry import A, B, C, Geometry, Lowered
from .layout import Dims


class Convolution(Geometry):
    kernel = "conv"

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

    def description(self) -> tuple[Any, ...]:
        ones = (1,) * len(self.stride)
        return ones, ones, ones, self.transposed, ones, 1

    def native(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """torch's own convolution, through the functions that autocast applies to."""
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

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return y + bias.to(y.dtype).view(-1, *[1] * len(self.stride))

    def keeps_blocks(self, operand: int, made: int) -> bool:
        return made == B and operand == (A if self.transposed else C)

    def misalignment(self, operand: int, made: int, tensors: list[Tensor]) -> str | None:
        if made != B or self.keeps_blocks(operand, made):
            return None
        moves = max([*tensors[B].shape[2:], *self.stride]) > 1
        if not (moves or max([*self.padding, *self.output_padding]) > 0):
            return None
        return (
            "in a convolution's weight gradient, each tap of the kernel meets other positions of "
            "them. Give the policy hadamard= or rotation=, which round after unfolding, or freeze "
            "the weight, or give this layer a policy with no tensor core"
        )

    def taps(self, made: int, tensors: list[Tensor]) -> int:
        return 1 if made == B else math.prod(tensors[B].shape[2:])

    def first(self, made: int) -> int:
        return B if made != B else A if self.transposed else C

    def lower(self, made: int, tensors: list[Tensor]) -> Lowered:
        """Sums run over channels and then the kernel, or over the batch and then positions."""
        # The kernel slides over the `wide` tensor, and each position gives one element of the
        # `narrow` one. A transposed convolution swaps the two.
        wide, narrow = (C, A) if self.transposed else (A, C)
        shape = tensors[B].shape
        sizes = {A: list(tensors[A].shape[2:]), C: self._output_sizes(tensors[A], tensors[B])}
        if made == B:
            windows = self._windows(tensors[wide], shape[2:], sizes[narrow], False)
            rows = self._by_group(tensors[narrow].flatten(2)[:, :, None])
            return Lowered(rows, windows.mT, narrow, lambda y: y.reshape(shape))

        source, weight = (
            wide if made == narrow else narrow,
            tensors[B].unflatten(0, (self.groups, -1)),
        )
        weight = (weight if made == narrow else weight.transpose(1, 2)).flatten(2)
        windows, batch = (
            self._windows(tensors[source], shape[2:], sizes[made], made == wide),
            len(tensors[source]),
        )

        def finish(y: Tensor) -> Tensor:
            return (
                y.reshape(self.groups * weight.shape[1], batch, *sizes[made])
                .transpose(0, 1)
                .contiguous()
            )

        return Lowered(weight, windows, B, finish)

    def _output_sizes(self, x: Tensor, weight: Tensor) -> list[int]:
        sizes = []
        for d, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
            extra = self.dilation[d] * (kernel - 1) + 1 - 2 * self.padding[d]
            if self.transposed:
                sizes.append((size - 1) * self.stride[d] + extra + self.output_padding[d])
            else:
                sizes.append((size - extra) // self.stride[d] + 1)
        return sizes

    def _by_group(self, x: Tensor) -> Tensor:
        """From (batch, channel, kernel, positions) to (group, channel and kernel, the rest)."""
        batch, channels, kernel, positions = x.shape
        return x.permute(1, 2, 0, 3).reshape(
            self.groups, channels // self.groups * kernel, batch * positions
        )

    def _windows(self, x: Tensor, kernel: torch.Size, targets: list[int], backward: bool) -> Tensor:
        """im2col: the element of `x` under each kernel tap at each target position, or zero."""
        n = len(kernel)
        index = torch.zeros((), dtype=torch.int64, device=x.device)
        inside = index == 0
        for d in range(n):
            taps = torch.arange(kernel[d], device=x.device).view(-1, *[1] * (2 * n - 1 - d))
            stops = torch.arange(targets[d], device=x.device).view(-1, *[1] * (n - 1 - d))
            reach = taps * self.dilation[d] - self.padding[d]
            place = stops * self.stride[d] + reach
            if backward:
                place, inside = (
                    (stops - reach) // self.stride[d],
                    inside & ((stops - reach) % self.stride[d] == 0),
                )
            inside = inside & (place >= 0) & (place < x.shape[2 + d])
            index = index * x.shape[2 + d] + place
        padded = torch.nn.functional.pad(x.flatten(2), (1, 0))
        chosen = padded.index_select(2, ((index + 1) * inside).flatten())
        return self._by_group(chosen.view(*x.shape[:2], math.prod(kernel), math.prod(targets)))
