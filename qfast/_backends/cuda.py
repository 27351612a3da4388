"""The compiled kernels for CUDA. docs/backends.md gives what they assume of torch and of CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .._plan.arithmetic.constants import NO_LIMIT, Arithmetic
from .._plan.summing import Matrices, Summing, packed
from .._plan.tables import Tables
from .._torch import kept_on, may_warm_up_a_graph, raw_stream
from .call import Call, Dense, Extras
from .compiled import CompiledCall
from .loader import cuda_module
from .portable import philox

# A table is kept for this many streams. A pool of streams is finite, but external ones are not.
_MOST_STREAMS = 16


@contextmanager
def current_stream(device: torch.device) -> Iterator[int]:
    """Makes the device current, and gives the handle of its current stream."""
    with torch.cuda.device(device.index):
        yield raw_stream(device)


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def unusable_reason(device: torch.device) -> str | None:
    """Why the kernels cannot run on this GPU, such as an old driver or another architecture."""
    with current_stream(device):
        return cuda_module().unusable_reason() or None


@cache  # for good, since a captured graph may go on reading it
def _copied(tables: Tables, device: torch.device) -> Tensor:
    return kept_on(device, np.frombuffer(tables.arrays, np.int64).copy())


class CudaCall(CompiledCall):
    def load(self) -> None:
        self._kernel = cuda_module().Kernel(self.plan.packed())
        self._tables: dict[int, Tensor] = {}

    def run(self, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool | Tensor:
        if 0 in x.shape:
            return True
        # Each temporary is allocated, used and freed on one stream, whose order keeps it safe.
        with current_stream(self.device) as stream:
            key = extras.key
            operands, _alive = self.operands(x, out, extras, 0 if isinstance(key, Tensor) else key)
            codes = self.plan.input_code_bytes or self.plan.output_code_bytes
            accepted = torch.ones((), dtype=torch.bool, device=self.device) if codes else True
            scratch = (
                self._bytes(self._kernel.scratch_bytes(operands)) if operands.scales[2] else None
            )
            buffers = (key, self._table(stream), scratch, accepted)
            addresses = [b.data_ptr() if isinstance(b, Tensor) else 0 for b in buffers]
            self._kernel.launch(operands, addresses, stream)
        return accepted

    def compute(
        self, how: Arithmetic, operands: list[Tensor], out: Tensor, extras: Extras, _: Call | None
    ) -> bool | Tensor:
        with current_stream(self.device) as stream:
            key, operands = extras.key, [x for x, _ in self.on_device(operands)]
            seed = 0 if isinstance(key, Tensor) else key
            accepted = how.limit == NO_LIMIT or out.new_ones((), dtype=torch.bool)
            buffers = (key, self._table(stream), accepted)
            addresses = [b.data_ptr() if isinstance(b, Tensor) else 0 for b in buffers]
            self._kernel.compute(
                self.computation(how, operands, out, extras, seed), addresses, stream
            )
        return accepted

    def words_at(self, indices: Tensor, key: int | Tensor) -> Tensor:
        return philox.words_at(indices, key)

    def pack_bits(self, codes: Tensor, bits: int, stream: Tensor) -> None:
        with current_stream(self.device) as queue:
            cuda_module().pack_bits(
                codes.data_ptr(), codes.itemsize, bits, codes.numel(), stream.data_ptr(), queue
            )

    def unpack_bits(self, stream: Tensor, bits: int, codes: Tensor) -> None:
        with current_stream(self.device) as queue:
            cuda_module().unpack_bits(
                stream.data_ptr(), codes.itemsize, bits, codes.numel(), codes.data_ptr(), queue
            )

    def matmul(self, summing: Summing, matrices: Matrices) -> None:
        key = matrices.key
        keys = (0, key.data_ptr()) if isinstance(key, Tensor) else (key, 0)
        tables = _copied(summing.tables, self.device).data_ptr() if summing.tables.arrays else 0
        with current_stream(self.device) as stream:
            cuda_module().matmul(
                packed(summing, with_tables=False),
                matrices.addresses(),
                matrices.sizes,
                *keys,
                tables,
                stream,
            )

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.device)

    def _table(self, stream: int) -> Tensor | None:
        """The table in device memory. A graph gets its own, which lives as long as the graph."""
        if not self.plan.tables.arrays:
            return None
        capturing = is_capturing()
        table = None if capturing else self._tables.get(stream)
        if table is None:
            table = self._bytes(self._kernel.table_bytes())
            self._kernel.write_table(table.data_ptr(), stream)
            if not (capturing or may_warm_up_a_graph()):
                if len(self._tables) >= _MOST_STREAMS:
                    self._tables.clear()
                self._tables[stream] = table
        return table
