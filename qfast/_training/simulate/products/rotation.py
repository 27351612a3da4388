"""Rotates an operand along the dimension that its product sums over, and then rounds it."""

import torch
from torch import Tensor

from qfast._training.casts.cast import Cast

from ..operands.layout import Dims, round_operand
from .hadamard import rotate
from .unscaled import Unscaled, split


def rotated(x: Tensor, dims: Dims) -> Tensor:
    """In float32 or wider. `dims` has one summed dimension, which grows to whole blocks."""
    assert dims.rotation is not None
    (axis,), groups = dims.summed, dims.groups
    x = x if groups is None else x.unflatten(groups[0], (groups[1], -1))
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        y = rotate(x.movedim(axis, -1), *dims.rotation).movedim(-1, axis)
    return y if groups is None else y.flatten(groups[0], groups[0] + 1)


def as_rounded(x: Tensor, dims: Dims) -> tuple[Tensor, Dims]:
    """The values that the operand's cast is given, and their dimensions."""
    if len(dims.summed) == 1:
        return rotated(x, dims), dims._replace(rotation=None)
    kept = [d for d in range(x.ndim) if d not in dims.summed]
    x = x.permute(*kept, *dims.summed).reshape([*[x.shape[d] for d in kept], -1])
    across = tuple([kept.index(d) for d in dims.kept])
    return as_rounded(x, Dims((len(kept),), across, rotation=dims.rotation))


def round_rotated(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Tensor:
    return round_operand(cast, rotated(x, dims), dims, is_gradient).to(x.dtype)


def split_rotated(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Unscaled:
    y = rotated(x, dims)
    return split(cast, y.to(x.dtype) if cast is None else y, dims, is_gradient)
