"""The compiled kernels for the CPU."""

import torch
from torch import Tensor

from .._plan.summing import Matrices, Summing, packed
from .call import Dense, Extras
from .compiled import CompiledCall
from .loader import native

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
        simple = self.elementwise and extras.noise is None
        if simple and x.is_contiguous() and (fresh or out.is_contiguous()):
            key, offset = _on_host(extras.key), extras.offset
            self._kernel.contiguous(x.data_ptr(), out.data_ptr(), x.numel(), key, offset, fresh)
        else:
            self.run(x, out, extras, fresh)
        return out

    def run(self, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool:
        if 0 in x.shape:
            return True
        operands, _alive = self.operands(x, out, extras, _on_host(extras.key))
        return self._kernel.strided(operands, fresh)

    def words_at(self, indices: Tensor, key: int | Tensor) -> Tensor:
        indices = indices.contiguous()
        words = torch.empty_like(indices, dtype=torch.int32)
        native.words_at(
            self.backend, _on_host(key), indices.data_ptr(), indices.numel(), words.data_ptr()
        )
        return words

    def pack_bits(self, codes: Tensor, bits: int, stream: Tensor) -> None:
        native.pack_bits(codes.data_ptr(), codes.itemsize, bits, codes.numel(), stream.data_ptr())

    def unpack_bits(self, stream: Tensor, bits: int, codes: Tensor) -> None:
        native.unpack_bits(stream.data_ptr(), codes.itemsize, bits, codes.numel(), codes.data_ptr())

    def matmul(self, summing: Summing, matrices: Matrices) -> None:
        plan, key = packed(summing, with_tables=True), _on_host(matrices.key)
        # Python sees Ctrl-C only between calls, so each is given a fraction of a second's work.
        count, length = matrices.totals.numel(), matrices.sizes[2]
        step = max(_PRODUCTS_AT_A_TIME // max(length, 1) // 16, 1) * 16 * torch.get_num_threads()
        for start in range(0, count, step):
            part = (start, min(step, count - start))
            native.matmul(self.backend, plan, matrices.addresses(), matrices.sizes, key, *part)
