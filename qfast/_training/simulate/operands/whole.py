"""Extends the part of a weight that ran, such as one expert, to the whole."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Dims


class Part(NamedTuple):
    """A strided view of a parameter. The offset counts from the parameter's first element."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, parameter: Tensor) -> Tensor:
        offset = int(parameter.storage_offset()) + self.offset
        return parameter.detach().as_strided(self.sizes, self.strides, offset)


def viewed(parameter: Tensor, x: Tensor) -> Part:
    """The part of `parameter` that its view `x` covers. An expanded dimension gets size 1."""
    sizes = tuple(size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True))
    return Part(int(x.storage_offset() - parameter.storage_offset()), sizes, x.stride())


def positions(parameter: Tensor) -> Tensor:
    """A tensor like `parameter`, each of whose elements is its own place in memory."""
    places = torch.arange(parameter.numel(), dtype=torch.float64, device=parameter.device)
    return places.as_strided(parameter.shape, parameter.stride())


def gathered(parameter: Tensor, places: Tensor, dims: Dims) -> Part:
    """The layout of one whole matrix of `parameter`, inferred from a copy that indexing made.

    `places` has the position in the parameter of each of the copy's elements.
    """
    matrix = dims._replace(summed=dims.summed + dims.kept + dims.window).unsplit()
    own = {
        step: size
        for size, step in zip(parameter.shape, parameter.stride(), strict=True)
        if size > 1
    }
    sizes, strides = [1] * places.ndim, [1] * places.ndim
    for d in matrix:
        line = places[tuple(slice(None) if each == d else 0 for each in range(places.ndim))]
        steps = set(line.diff().long().tolist())
        common = math.gcd(*steps)
        if (
            common
            and len(steps) == 1
            and min(steps) > 0
            and len(line) * common in (*own, parameter.numel())
        ):
            sizes[d], strides[d] = len(line), common
        elif common:  # some of the indices along one of the parameter's dimensions
            strides[d] = max(step for step in own if common % step == 0)
            sizes[d] = own[strides[d]]
    return Part(0, tuple(sizes), tuple(strides))


def like_parts(part: Part, count: int) -> list[Part] | None:
    """Parts with the strides of `part` that tile `count` elements, or None if none can.

    They have the part's own shape where that divides what holds it. Otherwise they are larger.
    """
    sizes = list(part.sizes)
    moving = sorted((d for d, size in enumerate(sizes) if size > 1), key=part.strides.__getitem__)
    bounds = [part.strides[d] for d in moving] + [count]
    repeats = [range(bounds[0])]
    for d, stride, bound in zip(moving, bounds, bounds[1:], strict=False):
        if bound % stride or sizes[d] * stride > bound:
            return None
        start = part.offset % bound // stride
        if bound // stride % sizes[d] or start % sizes[d]:
            sizes[d] = bound // stride
        repeats.append(range(0, bound, sizes[d] * stride))
    offsets = map(sum, itertools.product(*reversed(repeats)))
    return [Part(offset, tuple(sizes), part.strides) for offset in offsets]
