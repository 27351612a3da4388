"""Runs a kernel on strided memory. The callers have checked every argument."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from qref._formats import Scaled

from ._call import Call
from ._dtypes import dtype_name
from ._memory import view_of

Dense = Tensor | NDArray[Any]


class Extras(NamedTuple):
    """The operands beside the input and the output."""

    key: int = 0
    offset: int = 0
    noise: Dense | None = None
    axis: int = -1
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    block_scales: Tensor | None = None  # receives each amax, each scale, and the tensor scale


NO_EXTRAS = Extras()


def round_strided(call: Call, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool:
    """`fresh` says that `out` was just allocated. Returns False if any element was refused."""
    src, dst = view_of(x), view_of(out)
    shape = src.shape
    if 0 in shape:
        return True

    noise, noise_strides = (0, 0, 0, extras.key, extras.offset), None
    if call.stochastic and extras.noise is not None:
        given = view_of(extras.noise)
        is_signed = dtype_name(extras.noise.dtype).startswith("int")
        noise, noise_strides = (given.address, given.itemsize, is_signed, 0, 0), given.strides

    arrays = [array for array in (extras.scale, extras.zero_point) if array is not None]
    if arrays:
        arrays = [array.to(call.carrier).contiguous() for array in torch.broadcast_tensors(*arrays)]
    scale, zero_point, *_ = *(array.data_ptr() for array in arrays), 0, 0
    kept = 0 if extras.block_scales is None else extras.block_scales.data_ptr()

    strides = (src.strides, dst.strides, noise_strides)
    dims, blocks = _geometry(call, shape, strides, extras.axis, arrays[0].shape if arrays else None)
    scales = (scale, zero_point, blocks, kept)
    return call.kernel.strided(dims, src.address, dst.address, noise, scales, fresh)


@lru_cache(maxsize=256)
def _geometry(
    call: Call,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...] | None],
    axis: int,
    given: tuple[int, ...] | None,
) -> tuple[list[tuple[int, ...]], int]:
    """A kernel's dimensions, and how many blocks it must find scales for.

    Scales lie in a dense grid, with one for each block of `lengths`. `given` is that grid's shape.
    """
    fmt, lengths, blocks = call.options.fmt, list(shape), 0
    if isinstance(fmt, Scaled):
        lengths = fmt._block_shape(shape, axis)
        blocks = math.prod(grid_shape(shape, lengths)) if given is None else 0
    elif given is not None:
        sizes = (1,) * (len(shape) - len(given)) + given
        lengths = [whole // size for whole, size in zip(shape, sizes, strict=True)]
    src, dst, noise = strides
    indices = row_major_strides(shape) if call.stochastic else [0] * len(shape)
    scales = row_major_strides(grid_shape(shape, lengths))
    return list(zip(shape, src, dst, noise or indices, scales, lengths, strict=True)), blocks


def round_tensor(
    call: Call, x: Tensor, dtype: torch.dtype, extras: Extras, out: Tensor | None = None
) -> Tensor:
    fresh = out is None
    if out is None:
        out = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
    simple = call.elementwise and extras.noise is None
    if simple and x.is_contiguous() and (fresh or out.is_contiguous()):
        key, offset = extras.key, extras.offset
        call.kernel.contiguous(x.data_ptr(), out.data_ptr(), x.numel(), key, offset, fresh)
    else:
        round_strided(call, x, out, extras, fresh)
    return out


def grid_shape(shape: Sequence[int], lengths: Sequence[int]) -> tuple[int, ...]:
    """How many blocks lie along each dimension."""
    return tuple(-(-size // length) for size, length in zip(shape, lengths, strict=True))


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for d in reversed(range(len(shape) - 1)):
        strides[d] = strides[d + 1] * shape[d + 1]
    return strides
