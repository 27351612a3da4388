"""Lays an operand out so that its blocks run along the dimensions that its product sums over."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from qfast._training.casts.cast import Cast, call
from qfast._training.casts.gradients import round_gradient
from qref._formats import Scaled

from .memo import memoized

Axes = tuple[int, ...]


class Dims(NamedTuple):
    """How an operand enters a product. Dimensions are numbered after any split into groups."""

    summed: Axes
    kept: Axes  # not summed, and absent from the other operand
    window: Axes = ()  # summed too, but no block runs along them: a convolution's kernel
    groups: tuple[int, int] | None = None  # a dimension, and how many groups it is split into
    rotation: tuple[int, int] | None = None  # the size and the seed of one that precedes rounding

    def unsplit(self) -> Axes:
        """`summed`, as dimensions of the operand itself."""
        return tuple(d - (self.groups is not None and d > self.groups[0]) for d in self.summed)


class Arranged(NamedTuple):
    """Round `tensor` with `cast`, and give the result to `restore`."""

    tensor: Tensor
    cast: Cast
    inverse: Axes | None = None  # the permutation that puts it back, if it was laid out for blocks
    permuted_shape: Sequence[int] = ()

    def restore(self, y: Tensor, like: Tensor) -> Tensor:
        if self.inverse is None:
            return y
        if self.inverse:
            y = y.reshape(self.permuted_shape).permute(self.inverse)
        # Even if the shape is right, this settles the strides of dimensions of size 1. torch
        # chooses a product's kernel by those, and so the order of its sums.
        return y.reshape_as(like)


def permutation(order: Sequence[int]) -> Axes:
    """`order`, or nothing if it moves no dimension. A permute costs as much as a small rounding."""
    return () if list(order) == list(range(len(order))) else tuple(order)


def has_tensor_scale(cast: Cast) -> bool:
    """Whether it takes one scale from all of a tensor's elements."""
    fmt = cast.fmt
    if not isinstance(fmt, Scaled):
        return False
    return fmt.block == "tensor" or (fmt._rule._has_tensor_scale and cast.tensor_scale is None)


def has_axis(cast: Cast | None) -> bool:
    """Whether its result may depend on the axis, as that of a function may."""
    return cast is not None and (cast.fmt is None or isinstance(cast.fmt, Scaled))


def arrange(cast: Cast, x: Tensor, dims: Dims | None) -> Arranged:
    """With no `dims`, the tensor is a result, and the cast keeps its own axis."""
    fmt = cast.fmt
    # A function has no format, and is given an axis as if it had blocks.
    block = fmt.block if isinstance(fmt, Scaled) else "axis" if fmt is None else "tensor"
    if dims is None or block == "tensor":
        return Arranged(x, cast)
    if dims.groups is not None:
        x = x.unflatten(dims.groups[0], (dims.groups[1], -1))
    line = dims.summed
    if isinstance(fmt, Scaled) and block == "channel":
        # One scale for all that an output channel or a token sums.
        line, cast = tuple(sorted(line + dims.window)), cast._with("fmt", fmt._by_lines)
    tiled = isinstance(block, tuple)
    runs, order, inverse, axis = _layout(x.ndim, line, dims.kept if tiled else None)
    if not tiled and axis != cast.axis:
        cast = cast._with("axis", axis)
    if not runs:
        return Arranged(x, cast, ())
    sizes = x.shape
    shape = [math.prod([sizes[d] for d in run]) for run in runs]
    x = x.permute(order) if order else x
    return Arranged(x.reshape(shape), cast, inverse, x.shape)


@memoized
def _layout(ndim: int, line: Axes, across: Axes | None) -> tuple[list[Axes], Axes, Axes, int]:
    """The runs of dimensions to merge, or none if the operand will do as it is; the permutation
    that brings each run together, and its inverse; and the axis of the blocks.

    Blocks run along `line`, which stays in place where it can, so that most operands need no copy.
    A tile's other side runs along `across`.
    """
    runs: list[Axes] = [(d,) for d in range(ndim) if d not in line + (across or ())]
    if across is None:
        runs.insert(len([run for run in runs if line and run[0] < line[-1]]), line)
    else:
        runs += [across, line]
    order = permutation([d for run in runs for d in run])
    inverse = tuple([order.index(d) for d in range(len(order))])
    axis = runs.index(line) - len(runs)
    return [] if runs == [(d,) for d in range(ndim)] else runs, order, inverse, axis


def _is_laid_out(cast: Cast, dims: Dims) -> bool:
    """The usual case in eager code, for which `arrange` would only choose the axis."""
    in_line = len(dims.summed) == 1 and dims.groups is None and not is_compiling()
    return in_line and type(getattr(cast.fmt, "block", None)) is int


def round_operand(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Tensor:
    if cast is None:
        return x
    rounding = round_gradient if is_gradient else call
    if _is_laid_out(cast, dims):
        axis = dims.summed[0] - x.ndim
        y = rounding(cast if axis == cast.axis else cast._with("axis", axis), x)
        return y.reshape_as(x) if 1 in x.shape else y  # as in `restore`
    arranged = arrange(cast, x, dims)
    return arranged.restore(rounding(arranged.cast, arranged.tensor), x)
