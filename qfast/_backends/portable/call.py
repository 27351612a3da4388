"""Takes a tensor through the steps of a plan, a box at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from qfast._plan.arithmetic.constants import Arithmetic
from qfast._plan.dtypes import DType, signed_dtype
from qfast._plan.geometry import grid_shape, row_major_strides
from qfast._plan.scaling import Rule
from qfast._plan.summing import Matrices, Summing
from qfast._plan.tables import REFUSED

from ..call import Call, Dense, Extras, kept_arrays
from ..ndarrays import to_array, to_tensor
from . import boxes, philox
from .arithmetic import add
from .boxes import Box, chunk_for
from .codes import decode, encode, regroup, unsigned
from .operations.rounded import rounded
from .patterns import load, magnitude, patterns_of, store
from .rounding import round_patterns
from .scales.scaling import Factors, Scaler
from .scales.search import least_error, squared_errors
from .summation import sum_all
from .tables import arrays_on, round_by_either


class PortableCall(Call):
    def load(self) -> None:
        self.table = arrays_on(self.device, self.plan.tables)[0]

    def run(self, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool | Tensor:
        if 0 in x.shape:
            return True
        if isinstance(x, Tensor) and isinstance(out, Tensor):
            if not (x.is_meta or (x.untyped_storage().size() and out.untyped_storage().size())):
                raise ValueError("a tensor has elements but no memory: its storage was freed")
            with torch.inference_mode():  # each operation then costs less to dispatch
                return _Job(self, x.detach(), out.detach(), extras).run()
        noise = None if extras.noise is None else to_tensor(np.asarray(extras.noise))
        source, result = to_tensor(np.asarray(x)), to_tensor(np.asarray(out))
        accepted = self.run(source, result, extras._replace(noise=noise), fresh)
        out[...] = to_array(result)  # type: ignore[assignment]
        return accepted

    def words_at(self, indices: Tensor, key: Tensor | int) -> Tensor:
        return philox.words_at(indices, key)

    def pack_bits(self, codes: Tensor, bits: int, stream: Tensor) -> None:
        regroup(codes.view(-1), bits, stream, 8, chunk_for(stream))

    def unpack_bits(self, stream: Tensor, bits: int, codes: Tensor) -> None:
        regroup(stream, 8, codes.view(-1), bits, chunk_for(stream))

    def matmul(self, summing: Summing, matrices: Matrices) -> None:
        with torch.inference_mode():
            sum_all(summing, matrices)

    def compute(
        self, how: Arithmetic, operands: list[Tensor], out: Tensor, extras: Extras, _: Call | None
    ) -> bool | Tensor:
        if not all(x.is_meta or x.untyped_storage().size() for x in operands):
            raise ValueError("a tensor has elements but no memory: its storage was freed")
        with torch.inference_mode():
            return _Job(self, out, out, extras).compute(how, self.on_device(operands))


class _Job:
    def __init__(self, call: PortableCall, x: Tensor, out: Tensor, extras: Extras) -> None:
        self.plan, self.table, self.extras = call.plan, call.table, extras
        self.working, self.stochastic = call.plan.working, call.stochastic
        self.x, self.out = x, out.view(signed_dtype(out.itemsize))
        self.order = sorted(range(x.ndim), key=out.stride)
        self.accepted: bool | Tensor = True
        to_bits = partial(patterns_of, working=self.working)
        self.given = call.given_scales(extras, to_bits)
        given_shape = self.given[0].shape if self.given else None
        self.lengths = call.lengths(x.shape, extras.axis, given_shape, extras.block)
        self.grid = grid_shape(x.shape, self.lengths)
        self.tensor_scale = call.given_scales(Extras(scale=extras.tensor_scale), to_bits)

    def run(self) -> bool | Tensor:
        rule, everything = self.plan.scaling.rule, boxes.whole(self.x.shape)
        if rule == Rule.none:
            for box in self._parts(everything):
                self._write(box, self._round(self._read(box), box))
            return self.accepted

        scaler = Scaler(self.plan, self.x.device)
        if self.tensor_scale:
            scaler.set_tensor_scale(*self.tensor_scale)
        elif rule in (Rule.two_level, Rule.two_level_torchao) and not self.given:
            scaler.find_tensor_scale(self._tensor_amax())
        for panel in boxes.cut(everything, self.lengths, self.order, chunk_for(self.x)):
            if self.given:
                scale, *zero_point = (self._of_grid(array, panel) for array in self.given)
                factors = Factors(scale, scale, scale, *zero_point)
            else:
                factors = self._choose(scaler, panel)
            for box in self._parts(panel):
                self._round_scaled(box, scaler, factors)
        if self.extras.block_scales is not None and scaler.tensor_scale is not None:
            kept_arrays(self.extras.block_scales, self.grid).tensor_scale.copy_(scaler.tensor_scale)
        return self.accepted

    def compute(self, how: Arithmetic, operands: list[tuple[Tensor, DType]]) -> bool:
        shape, accepted = self.out.shape, True
        for box in self._parts(boxes.whole(shape)):
            values = [load(x.expand(shape)[box], dtype, self.working) for x, dtype in operands]
            draws = self._draws(box).flatten() if self.stochastic else None
            flat = [x.flatten() for x in values]
            results, all_given = rounded(how, flat, self.table, self.plan.rounding, draws)
            self._write(box, results.view(values[0].shape))
            accepted &= all_given
        return accepted

    def _parts(self, box: Box) -> Iterator[Box]:
        """Just the box, unless it is one large block."""
        if math.prod(boxes.extents(box)) <= chunk_for(self.x):
            return iter([box])
        return boxes.cut(box, [1] * len(box), self.order, chunk_for(self.x))

    def _of_grid(self, array: Tensor, box: Box) -> Tensor:
        return boxes.of_grid(array.view(self.grid), box, self.lengths)

    def _view(self, x: Tensor, box: Box) -> Tensor:
        scaled = self.plan.scaling.rule != Rule.none
        return boxes.by_blocks(x, box, self.lengths) if scaled else x[box]

    def _tensor_amax(self) -> Tensor:
        parts = self._parts(boxes.whole(self.x.shape))
        values = (load(self.x[box], self.plan.input, self.working) for box in parts)
        magnitudes = (magnitude(x, self.working) for x in values)
        finite = (a.masked_fill_(a >= self.working.infinity, 0).amax() for a in magnitudes)
        return reduce(torch.maximum, finite)

    def _choose(self, scaler: Scaler, panel: Box) -> Factors:
        inside, working = tuple(range(1, 2 * len(panel), 2)), self.working

        def largest(of: Callable[[Tensor], Tensor]) -> Tensor:
            parts = (of(self._read(box)).amax(inside, keepdim=True) for box in self._parts(panel))
            return reduce(torch.maximum, parts)

        def error_of(trial: Factors) -> Tensor:
            parts, size = map(self._read, self._parts(panel)), math.prod(self.lengths)
            errors = (squared_errors(scaler, x, amax, trial, size) for x in parts)
            return reduce(torch.add, (each.sum(inside, keepdim=True) for each in errors))

        if self.plan.scaling.rule == Rule.minmax:
            # As integers, the patterns that have the other sign are negative.
            below = largest(lambda x: x ^ -working.sign).clamp_(min=0)
            above = largest(lambda x: x).clamp_(min=0)
            amax, ends = torch.maximum(below, above), (below, above)
        else:
            amax, ends = largest(lambda x: magnitude(x, working)), None
        trials = (scaler.choose(amax, ends, m) for m in self.plan.multipliers or (None,))
        factors = least_error(trials, error_of)
        if self.extras.block_scales is not None:
            kept = kept_arrays(self.extras.block_scales, self.grid)
            self._of_grid(kept.amax, panel).copy_(amax)
            self._of_grid(kept.scales, panel).copy_(factors.scale)
            if factors.zero_point is not None:
                self._of_grid(kept.zero_points, panel).copy_(factors.zero_point)
        return factors

    def _round_scaled(self, box: Box, scaler: Scaler, factors: Factors) -> None:
        plan, q = self.plan, self._read(box)
        # Codes that are being read need no dividing, and those being written no multiplying.
        divides, multiplies = not plan.input_code_bytes, not plan.output_code_bytes
        q = self._round(scaler.enter(q, factors) if divides else q, box)
        if divides and self.given and factors.zero_point is not None:
            q = round_patterns(add(q, factors.zero_point, self.working), plan.shifted, self.working)
        self._write(box, scaler.leave(q, factors, plan.scaling.largest) if multiplies else q)

    def _round(self, x: Tensor, box: Box) -> Tensor:
        draws = self._draws(box).view(x.shape) if self.stochastic else None
        return round_by_either(x, self.table, self.plan.rounding, self.working, draws)

    def _draws(self, box: Box) -> Tensor:
        """Each element's R."""
        key, offset, noise = self.extras[:3]
        bits, device = self.plan.random_bits, self.x.device
        if isinstance(noise, Tensor):
            signed = noise.dtype.is_signed
            return (noise[box].long() if signed else unsigned(noise[box])) & ((1 << bits) - 1)
        sizes, strides = boxes.extents(box), row_major_strides(self.x.shape)
        first = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
        span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + 1
        if span == math.prod(sizes):
            return philox.words_from(first + offset, span, key, device).view(sizes) >> (32 - bits)
        indices = torch.full((), first, device=device) + offset
        for size, stride in zip(sizes, strides, strict=True):
            indices = indices[..., None] + torch.arange(size, device=device) * stride
        return philox.words_at(indices, key) >> (32 - bits)

    def _read(self, box: Box) -> Tensor:
        x = self._view(self.x, box)
        if not self.plan.input_code_bytes:
            return load(x, self.plan.input, self.working)
        exact = self.table and self.table.exact
        return self._noting_refusals(decode(unsigned(x), self.plan.coding, exact))

    def _write(self, box: Box, y: Tensor) -> None:
        plan = self.plan
        if plan.stores:
            y = round_patterns(y, plan.storing, self.working)
        if plan.output_code_bytes:
            y = self._noting_refusals(encode(y, plan.coding)).clamp_(min=0)
        else:
            y = store(y, self.working, plan.output)
        self._view(self.out, box).copy_(y)

    def _noting_refusals(self, words: Tensor) -> Tensor:
        self.accepted = (words != REFUSED).all() & self.accepted
        return words
