"""The compiled kernels for the CPU."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._plan.arithmetic.constants import Arithmetic
from .._plan.summing import Matrices, Summing, packed
from .call import Call, Dense, Extras
from .compiled import CompiledCall, dims_of
from .loader import missing_reason, native
from .memory import in_bytes

_PRODUCTS_AT_A_TIME = 1 << 24  # for each thread


def _on_host(key: int | Tensor) -> int:
    return key if type(key) is int else int(key) % (1 << 64)


class CpuCall(CompiledCall):
    def load(self) -> None:
        self._kernel = native.Kernel(self.backend, self.plan.packed())

    def round(
        self, x: Tensor, dtype: torch.dtype, extras: Extras, out: Tensor | None = None
    ) -> Tensor:
        fresh = out is None
        if out is None:
            out = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
        key, offset, noise, axis, scale, zero_point, block_scales, block, tensor_scale = extras
        if noise is not None or block_scales is not None:
            self.run(x, out, extras, fresh)
            return out
        key = _on_host(key) if self.stochastic else 0
        given: tuple[int, ...] | None = None
        scale_at = zero_point_at = 0
        if type(scale) is float:
            numbers, given = self.given_numbers(scale, zero_point), ()
            scale_at = numbers.buffer_info()[0]
            zero_point_at = 0 if zero_point is None else scale_at + numbers.itemsize
        elif scale is not None:
            arrays = self.given_scales(extras, self._bits_of)
            given = arrays[0].shape
            scale_at, zero_point_at, *_ = *map(Tensor.data_ptr, arrays), 0
        elif type(tensor_scale) is float:
            numbers = self.given_numbers(tensor_scale, None)
            scale_at = numbers.buffer_info()[0]
        elif tensor_scale is not None:
            arrays = self.given_scales(Extras(scale=tensor_scale), self._bits_of)
            scale_at = arrays[0].data_ptr()
        src, dst = x.data_ptr(), out.data_ptr()
        uniform = self.elementwise or given == ()
        if uniform and x.is_contiguous() and (fresh or out.is_contiguous()):
            count = x.numel()
            self._kernel.contiguous(count, src, dst, key, offset, scale_at, zero_point_at, fresh)
            return out
        walk = _walk(
            self, x.shape, x.stride(), out.stride(), x.dtype, out.dtype, axis, given, block
        )
        if walk:
            walk.run(src, dst, key, offset, scale_at, zero_point_at, fresh)
        return out

    def run(self, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool:
        if 0 in x.shape:
            return True
        operands, _alive = self.operands(x, out, extras, _on_host(extras.key))
        return self._kernel.strided(operands, fresh)

    def compute(
        self,
        how: Arithmetic,
        operands: list[Tensor],
        out: Tensor,
        extras: Extras,
        narrow: Call | None,
    ) -> bool:
        computation = self.computation(how, operands, out, extras, _on_host(extras.key))
        return self._kernel.compute(
            computation, narrow._kernel if isinstance(narrow, CpuCall) else None
        )

    def words_at(self, indices: Tensor, key: int | Tensor) -> Tensor:
        indices = indices.contiguous()
        words = torch.empty_like(indices, dtype=torch.int32)
        native.words_at(
            self.backend, _on_host(key), indices.data_ptr(), indices.numel(), words.data_ptr()
        )
        return words

    def pack_bits(self, codes: Tensor, bits: int, stream: Tensor) -> None:
        native.pack_bits(codes.data_ptr(), codes.itemsize, bits, codes.numel(), stream.data_ptr())

    def pack_blocks(
        self, x: Tensor, length: int, scale_codes: NDArray[np.uint8], parts: tuple[Tensor, ...]
    ) -> bool:
        data, scales, tensor_scale, *_ = *map(Tensor.data_ptr, parts), 0
        return self._kernel.pack_blocks(
            x.numel(), length, x.data_ptr(), scale_codes.ctypes.data, data, scales, tensor_scale
        )

    def unpack_bits(self, stream: Tensor, bits: int, codes: Tensor) -> None:
        native.unpack_bits(stream.data_ptr(), codes.itemsize, bits, codes.numel(), codes.data_ptr())

    def matmul(self, summing: Summing, matrices: Matrices) -> None:
        plan, key = packed(summing, with_tables=True), _on_host(matrices.key)
        # Python sees Ctrl-C only between calls, so each is given a fraction of a second's work.
        batch, rows, length, columns = matrices.sizes
        elements = batch * rows * columns
        if summing.how is None:
            count, least = elements, 16
        else:
            count, least = batch * native.panel_count(rows, columns), 1
        parts = _PRODUCTS_AT_A_TIME * count // max(elements * length, 1)
        step = max(parts // least, 1) * least * torch.get_num_threads()
        for start in range(0, count, step):
            part = (start, min(step, count - start))
            native.matmul(self.backend, plan, matrices.addresses(), matrices.sizes, key, *part)


def has_vdpbf16ps() -> bool:
    return not missing_reason and native.has_vdpbf16ps()


def vdpbf16ps(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The processor's own instruction, on n pairs of bfloat16 each and n float32 sums."""
    given = [(x.dtype, tuple(x.shape), x.is_cpu) for x in (a, b, c)]
    pairs = (torch.bfloat16, (c.numel(), 2), True)
    if given != [pairs, pairs, (torch.float32, (c.numel(),), True)]:
        raise ValueError("vdpbf16ps takes bfloat16 [n, 2] twice and float32 [n], on the CPU")
    if missing_reason:
        raise RuntimeError(f"qfast cannot run vdpbf16ps, because {missing_reason}")
    a, b, sums = (x.clone(memory_format=torch.contiguous_format) for x in (a, b, c))
    native.vdpbf16ps(a.data_ptr(), b.data_ptr(), sums.data_ptr(), len(sums))
    return sums


@lru_cache(maxsize=1024)
def _walk(
    call: CpuCall,
    shape: tuple[int, ...],
    src: tuple[int, ...],
    dst: tuple[int, ...],
    src_dtype: torch.dtype,
    dst_dtype: torch.dtype,
    axis: int,
    given: tuple[int, ...] | None,
    block: int | None,
) -> "native.Walk | None":
    """The call's kernel, ready for tensors with these strides, or None if they are empty."""
    if 0 in shape:
        return None
    strides = (in_bytes(src, src_dtype.itemsize), in_bytes(dst, dst_dtype.itemsize), None)
    return call._kernel.walk(*dims_of(call, shape, strides, axis, given, block, False))
