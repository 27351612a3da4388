"""Runs a scale rule that has a `kernel` method, and gives its scales to any backend."""

import math

import numpy as np
import torch
from torch import Tensor

from qref._formats import Scaled

from .._plan.arithmetic.constants import Arithmetic
from .._plan.dtypes import FLOAT32, FLOAT64, torch_dtype
from .._plan.geometry import grid_shape
from .._plan.scaling import least_scale
from .._plan.summing import Matrices, Summing
from .call import NO_EXTRAS, Call, Dense, Extras
from .ndarrays import to_tensor
from .portable import boxes
from .portable.patterns import load, magnitude
from .portable.scales.scaling import Factors, Scaler
from .portable.scales.search import least_error, squared_errors


class OwnScalesCall(Call):
    """`inner` rounds the elements, and `to_scale` the scales."""

    def __init__(self, inner: Call, to_scale: Call, fmt: Scaled) -> None:
        super().__init__(inner.options, inner.plan, inner.backend, inner.device)
        self._inner, self._to_scale, self._format = inner, to_scale, fmt
        precision = FLOAT64 if inner.plan.input == FLOAT64 else FLOAT32
        self._precision = precision
        self._dtype, self._least = torch_dtype(precision), math.ldexp(*least_scale(fmt, precision))

    def load(self) -> None:
        """The two calls inside have their plans already."""

    def run(self, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool | Tensor:
        if 0 in x.shape:
            return True
        tensor = x.detach() if isinstance(x, Tensor) else to_tensor(np.asarray(x))
        amax, scales = self._choose(tensor, extras.axis)
        if extras.block_scales is not None:
            found = torch.stack([amax, scales.double()]).view(torch.int64)
            extras.block_scales[:-1].copy_(found.flatten())
        given = extras._replace(scale=scales.masked_fill(amax == 0, 0), block_scales=None)
        return self._inner.run(x, out, given, fresh)

    def _choose(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Each block's amax, and its scale. That is NaN unless the block is finite."""
        shape, lengths = x.shape, self._format._block_shape(x.shape, axis)
        amax = x.new_empty(grid_shape(shape, lengths), dtype=torch.float64)
        scales, dims = torch.empty_like(amax, dtype=self._dtype), range(x.ndim)
        order = [2 * d for d in dims] + [2 * d + 1 for d in dims]
        for box in boxes.cut(boxes.whole(shape), lengths, dims[::-1], boxes.chunk_for(x)):
            of_amax, of_scales = (boxes.of_grid(a, box, lengths) for a in (amax, scales))
            blocks = boxes.by_blocks(x, box, lengths).permute(order).reshape(of_amax.numel(), -1)
            largest = blocks.abs().amax(1)
            ordinary = largest.isfinite() & (largest > 0)
            found = self._kernel(torch.where(ordinary[:, None], blocks.double(), 1.0))
            found = torch.where(ordinary, found, 0)
            # A negative or NaN candidate has no scale, and nothing is read back to raise an error.
            usable = largest.isfinite() & (found >= 0)
            candidates = found.masked_fill_(~usable, 0).to(self._dtype)
            if self._format.search is None:
                chosen = self._rounded(candidates)
            else:
                chosen = self._search(blocks, candidates, math.prod(lengths))
            of_amax.copy_(largest.view(of_amax.shape))
            of_scales.copy_(chosen.masked_fill_(~usable, math.nan).view(of_amax.shape))
        return amax, scales

    def _rounded(self, candidates: Tensor) -> Tensor:
        candidates = candidates.clamp(self._least, torch.finfo(self._dtype).max)
        return self._to_scale.round(candidates, self._dtype, NO_EXTRAS)

    def _search(self, blocks: Tensor, candidates: Tensor, size: int) -> Tensor:
        """The trials are the portable backend's, which runs on every device."""
        working, scaler = self.plan.working, Scaler(self.plan, blocks.device)
        x = load(blocks, self.plan.input, working)
        amax = magnitude(x, working).amax(1, keepdim=True)

        def trial(multiplier: float) -> Factors:
            scale = self._rounded(candidates[:, None] * candidates.new_full((), multiplier))
            factor = load(scale, self._precision, working)
            return Factors(scale, factor, factor)

        def error_of(factors: Factors) -> Tensor:
            return squared_errors(scaler, x, amax, factors, size).sum(1, keepdim=True)

        return least_error(map(trial, self._format.search or ()), error_of).scale[:, 0]

    def _kernel(self, blocks: Tensor) -> Tensor:
        found = self._format._rule.kernel(blocks, self._format)
        if isinstance(found, Tensor) and found.shape == blocks.shape[:1]:
            return found.double()
        got = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise ValueError(
            f"the kernel of the rule {self._format.rule!r} must return a tensor with one scale "
            f"for each of {len(blocks)} blocks, got {got}"
        )

    def words_at(self, indices: Tensor, key: int | Tensor) -> Tensor:
        return self._inner.words_at(indices, key)

    def pack_bits(self, codes: Tensor, bits: int, stream: Tensor) -> None:
        self._inner.pack_bits(codes, bits, stream)

    def unpack_bits(self, stream: Tensor, bits: int, codes: Tensor) -> None:
        self._inner.unpack_bits(stream, bits, codes)

    def matmul(self, summing: Summing, matrices: Matrices) -> None:
        self._inner.matmul(summing, matrices)

    def compute(
        self, how: Arithmetic, operands: list[Tensor], out: Tensor, extras: Extras, _: Call | None
    ) -> bool | Tensor:
        raise TypeError("arithmetic takes no scaled format")
