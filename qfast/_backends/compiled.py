"""What the compiled backends share: they see addresses, sizes and strides."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qref._formats import Scaled

from .._plan.arithmetic.constants import Arithmetic
from .._plan.dtypes import dtype_name, kernel_dtype, signed_dtype, torch_dtype
from .._plan.geometry import grid_shape, row_major_strides
from .._plan.plan import pack_words
from .call import Call, Dense, Extras
from .memory import view_of

# Given noise's address, itemsize and signedness; the key and the offset.
Noise = tuple[int, int, int, int, int]


class Operands(NamedTuple):
    """csrc/call/arguments.h reads these."""

    # Size; strides of the input, output, noise and scales; elements to a scale.
    dims: list[tuple[int, ...]]
    src: int
    dst: int
    noise: Noise
    # Addresses of the scales and zero points; blocks to find scales for; where to keep those.
    # Where there are such blocks, the first address is that of any given tensor scale.
    scales: tuple[int, int, int, int]


class Computation(NamedTuple):
    """csrc/call/arguments.h reads these too."""

    how: bytes
    inputs: list[tuple[int, list[tuple[int, ...]]]]  # each operand's dtype and `dims`
    addresses: list[int]
    dst: int
    noise: Noise


class CompiledCall(Call):
    def operands(self, x: Dense, out: Dense, extras: Extras, key: int) -> tuple[Operands, object]:
        """Also returns what must stay alive until the kernel has been started."""
        src, dst = view_of(x), view_of(out)
        noise, noise_strides = self._noise(extras, key)

        arrays = self.given_scales(extras, self._bits_of)
        given_shape = arrays[0].shape if arrays else None
        if extras.tensor_scale is not None:
            arrays = self.given_scales(Extras(scale=extras.tensor_scale), self._bits_of)
        scale, zero_point, *_ = *map(Tensor.data_ptr, arrays), 0, 0
        kept = 0 if extras.block_scales is None else extras.block_scales.data_ptr()

        strides = (src.strides, dst.strides, noise_strides)
        dims, blocks = dims_of(
            self, src.shape, strides, extras.axis, given_shape, extras.block, bool(kept)
        )
        scales = (scale, zero_point, blocks, kept)
        return Operands(dims, src.address, dst.address, noise, scales), arrays

    def computation(
        self, how: Arithmetic, operands: list[Tensor], out: Tensor, extras: Extras, key: int
    ) -> Computation:
        """`operands` are on the device."""
        noise, strides = self._noise(extras, key)
        views = tuple([(x.dtype, x.shape, x.stride()) for x in operands])
        inputs = _inputs(views, out.shape, out.stride(), strides, self.stochastic)
        addresses = [x.data_ptr() for x in operands]
        return Computation(pack_words(how), inputs, addresses, out.data_ptr(), noise)

    def _noise(self, extras: Extras, key: int) -> tuple[Noise, tuple[int, ...] | None]:
        """With the strides of any that is given."""
        if not self.stochastic or extras.noise is None:
            return (0, 0, 0, key, extras.offset), None
        given = view_of(extras.noise)
        is_signed = dtype_name(extras.noise.dtype).startswith("int")
        return (given.address, given.itemsize, is_signed, 0, 0), given.strides

    def _bits_of(self, values: Tensor) -> Tensor:
        working = torch_dtype(self.plan.working)
        return values.to(working).view(signed_dtype(working.itemsize))


@lru_cache(maxsize=1024)
def _inputs(
    views: tuple[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]], ...],
    shape: tuple[int, ...],
    dst: tuple[int, ...],
    noise: tuple[int, ...] | None,
    stochastic: bool,
) -> list[tuple[int, list[tuple[int, ...]]]]:
    """Each operand, broadcast to `shape`. The output is dense, so `dst` only orders the walk."""
    zeros, inputs = [0] * len(shape), []
    indices = noise or (row_major_strides(shape) if stochastic else zeros)
    for dtype, sizes, strides in views:
        own = [step * dtype.itemsize * (n > 1) for n, step in zip(sizes, strides, strict=True)]
        dims: Any = zip(shape, zeros[len(own) :] + own, dst, indices, zeros, shape, strict=True)
        # An int64 holds a number from the host.
        inputs.append(
            (
                kernel_dtype("an operand", dtype if dtype.is_floating_point else "float64").code,
                [*dims],
            )
        )
    return inputs


@lru_cache(maxsize=256)
def dims_of(
    call: Call,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...] | None],
    axis: int,
    given: tuple[int, ...] | None,
    block: int | None,
    keeps_scales: bool,
) -> tuple[list[tuple[int, ...]], int]:
    """A kernel's dimensions, and how many blocks it must find scales for."""
    lengths = call.lengths(shape, axis, given, block)
    grid = grid_shape(shape, lengths)
    blocks = math.prod(grid) if isinstance(call.options.fmt, Scaled) and given is None else 0
    src, dst, noise = strides
    indices = row_major_strides(shape) if call.stochastic else [0] * len(shape)
    scales = row_major_strides(grid)
    if blocks and not keeps_scales:
        # Nobody else sees these, and in the output's own order its dimensions can merge.
        order = sorted(range(len(shape)), key=lambda d: -abs(dst[d]))
        for d, stride in zip(order, row_major_strides([grid[d] for d in order]), strict=True):
            scales[d] = stride
    return list(zip(shape, src, dst, noise or indices, scales, lengths, strict=True)), blocks
