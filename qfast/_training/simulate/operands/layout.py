"""Lays an operand out so that its blocks run along the dimensions that its product sums over."""

import math
from typing import NamedTuple

from torch import Tensor

from qfast._training.casts.cast import Cast, call
from qfast._training.casts.gradients import round_gradient
from qref._formats import Scaled

Axes = tuple[int, ...]


class Dims(NamedTuple):
    """How an operand enters a product. Dimensions are numbered after any split into groups."""

    summed: Axes
    kept: Axes  # not summed, and absent from the other operand
    window: Axes = ()  # summed too, but no block runs along them: a convolution's kernel
    groups: tuple[int, int] | None = None  # a dimension, and how many groups it is split into

    def unsplit(self) -> Axes:
        """`summed`, as dimensions of the operand itself."""
        return tuple(d - (self.groups is not None and d > self.groups[0]) for d in self.summed)


class Arranged(NamedTuple):
    """Round `tensor` with `cast`, and give the result to `restore`."""

    tensor: Tensor
    cast: Cast
    order: list[int]
    permuted_shape: list[int]

    def restore(self, y: Tensor, like: Tensor) -> Tensor:
        if not self.order:
            # A 0-d operand was given an axis for its block.
            return y if y.ndim == like.ndim else y.reshape(like.shape)
        inverse = [self.order.index(d) for d in range(len(self.order))]
        return y.reshape(self.permuted_shape).permute(inverse).reshape(like.shape)


def has_tensor_scale(cast: Cast) -> bool:
    """Whether it takes one scale from all of a tensor's elements."""
    fmt = cast.fmt
    return isinstance(fmt, Scaled) and (fmt.block == "tensor" or fmt._rule._has_tensor_scale)


def arrange(cast: Cast, x: Tensor, dims: Dims | None) -> Arranged:
    """With no `dims`, the tensor is a result, and the cast keeps its own axis."""
    fmt = cast.fmt
    if dims is None or not isinstance(fmt, Scaled) or fmt.block == "tensor":
        return Arranged(x, cast, [], [])
    if dims.groups is not None:
        x = x.unflatten(dims.groups[0], (dims.groups[1], -1))
    line = dims.summed
    if fmt.block == "channel":  # one scale for all that an output channel or a token sums
        line, cast = tuple(sorted(line + dims.window)), cast._with("fmt", fmt._by_lines)

    # Each run of dimensions is merged into one. `line`, which the blocks run along, stays in place
    # where it can, so that most operands need no copy.
    if isinstance(fmt.block, tuple):
        runs = [(d,) for d in range(x.ndim) if d not in line + dims.kept] + [dims.kept, line]
    else:
        runs = [(d,) for d in range(x.ndim) if d not in line]
        runs.insert(len([run for run in runs if line and run[0] < line[-1]]), line)
        cast = cast._with("axis", runs.index(line))
    order = [d for run in runs for d in run]
    shape = [math.prod([x.shape[d] for d in run]) for run in runs]
    return Arranged(x.permute(order).reshape(shape), cast, order, [x.shape[d] for d in order])


def round_operand(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Tensor:
    if cast is None:
        return x
    arranged = arrange(cast, x, dims)
    rounding = round_gradient if is_gradient else call
    return arranged.restore(rounding(arranged.cast, arranged.tensor), x)
