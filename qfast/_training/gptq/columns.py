"""Rounds a weight a column at a time, with scales fixed beforehand, and keeps the codes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qfast._backends.call import NO_EXTRAS, Call, Extras
from qfast._backends.prepare import prepare
from qfast._ops.affine import checked_values
from qfast._ops.codes.elements import code_dtype, decode
from qfast._ops.codes.packed import Packed, for_each_element, pack
from qfast._ops.randomness import draw_key
from qfast._plan.plan import Task
from qref._formats import Format, Scaled

from ..casts.cast import Cast, is_stochastic
from ..simulate.packing import as_bits, from_codes, given_for_each
from .matrices import Matrices


class Columns:
    """For an unscaled format, with any given scales. A column has the shape (matrix, 1, row)."""

    def __init__(self, cast: Cast, matrices: Matrices, x: Tensor) -> None:
        self.cast, self.matrices, self.dtype = cast, matrices, x.dtype
        self.precision = torch.promote_types(x.dtype, torch.float32)
        self.weights = matrices.by_columns(x).to(
            self.precision, memory_format=torch.contiguous_format, copy=True
        )
        shape = (matrices.columns, matrices.count, 1, matrices.rows)
        self._codes = x.new_empty(shape, dtype=code_dtype(cast.fmt))
        self._code_columns = self._codes.unbind()
        self._values = x.new_empty(shape[1:])
        self._key = draw_key(cast.generator, None, x.device) if is_stochastic(cast) else 0
        self.has_codes: bool | Tensor = True  # whether each result so far has one
        self._prepare(x)

    def _prepare(self, x: Tensor) -> None:
        cast, given = self.cast, given_for_each(self.cast, x)
        wide = self.precision == torch.float64
        checked = checked_values(cast.fmt, wide, given.get("scale"), given.get("zero_point"), True)
        self._given = [
            None if each is None else self.matrices.by_columns(each.to(x.device).expand(x.shape))
            for each in checked
        ]
        task = Task(checked[0] is not None, checked[1] is not None)
        self._writer = self._writing(cast.fmt, cast.overflow, self.precision, task)
        self._reader = self._reading(cast.fmt, self.precision, task)

    def _writing(self, fmt: Format, overflow: str, source: torch.dtype, task: Task) -> Call:
        options = (fmt, self.cast.rounding, overflow, self.cast.random_bits)
        task = task._replace(writes_codes=self._codes.itemsize)
        return prepare(*options, source, torch.float64, task, self._codes.device)

    def _reading(self, fmt: Format, source: torch.dtype, task: Task) -> Call:
        options = (fmt, "nearest_even", "standard", 32)
        task = task._replace(reads_codes=self._codes.itemsize)
        return prepare(*options, source, self.dtype, task, self._codes.device)

    def blocks(self) -> Iterator[tuple[int, int]]:
        """The start and the end of each run of columns whose scales are fixed together."""
        yield 0, self.matrices.columns

    def fix_scales(self, block: Tensor) -> None:
        """`block` is the next run as it now is, as (matrix, column, row)."""

    def round(self, i: int, x: Tensor) -> Tensor:
        """The value that column `i` gets, in the weight's dtype. The next call overwrites it."""
        scale, zero_point = (None if each is None else each[:, i : i + 1] for each in self._given)
        extras = Extras(scale=scale, zero_point=zero_point)
        return self._through_codes(i, x, extras, extras)

    def _through_codes(self, i: int, x: Tensor, writing: Extras, reading: Extras) -> Tensor:
        codes = self._code_columns[i]
        if self._writer.stochastic:
            writing = writing._replace(key=self._key, offset=i * x.numel())
        self.has_codes = self._writer.run(x, codes, writing, fresh=False) & self.has_codes
        self._reader.run(codes, self._values, reading, fresh=False)
        return self._values

    def packed(self) -> Packed:
        """As a stack, without any given scales."""
        codes = self.matrices.stacked(as_bits(self._codes)[:, :, 0].transpose(0, 1))
        codes = codes.contiguous().view(self._codes.dtype)
        fields = {"axis": -1, "dtype": self.dtype, "source_dtype": self.precision}
        return from_codes(codes, **fields, **self._parts())

    def _parts(self) -> dict[str, Any]:
        return {"format": self.cast.fmt}


class ScaledColumns(Columns):
    """`pack` finds each block's scale, and the steps around an element are the rule's own."""

    def _prepare(self, x: Tensor) -> None:
        fmt = self.cast.fmt
        assert isinstance(fmt, Scaled)
        self._format = replace(fmt, block="axis") if fmt.block == "channel" else fmt
        # Scaling by a power of two is exact, even where float32 cannot hold the scale.
        self._steps = torch.float64 if fmt._rule._is_exact and _is_far(fmt) else self.precision
        self._largest = torch.finfo(self._steps).max
        self._writer = self._writing(fmt.element, "saturate", self._steps, Task())
        self._reader = self._reading(
            fmt.element, self._steps, Task(True, fmt._rule._has_zero_point)
        )
        self._found: list[Packed] = []
        self._tensor_scale = None
        if fmt._rule._has_tensor_scale:
            stack = self.matrices.stacked(self.weights)
            given = self.cast.tensor_scale
            self._tensor_scale = pack(stack, self._format, tensor_scale=given).tensor_scale

    def blocks(self) -> Iterator[tuple[int, int]]:
        line = self.matrices.line
        length = self._format._block_shape(self.matrices.shape, -1)[-1]
        for first in range(0, self.matrices.columns, line):
            for start in range(0, line, length):
                yield first + start, first + min(start + length, line)

    def fix_scales(self, block: Tensor) -> None:
        fmt, t = self._format, self._tensor_scale
        # torchao's rule gives a tensor of zeros the tensor scale 0, which cannot be given back.
        given = t if t is not None and bool(t > 0) else None
        found = pack(block.mT.contiguous(), fmt, tensor_scale=given)
        self._found.append(found)
        lengths, shape = fmt._block_shape(found.shape, -1), (*found.shape[:2], 1)

        def for_each_row(grid: Tensor) -> Tensor:
            return for_each_element(grid, lengths, shape).reshape(self._values.shape).contiguous()

        assert found.scales is not None
        after = self._before = for_each_row(decode(found.scales, fmt.scale, self._steps))
        if t is not None:
            scale, after = after, (t * after).clamp(max=self._largest)
            is_torchao = fmt.rule == "two_level_torchao"
            self._before = (1 / t) / scale if is_torchao else (1 / after).clamp(max=self._largest)
        if found.zero_blocks is not None:
            after = after.masked_fill(for_each_row(found.zero_blocks), 0)
        self._zero_point = None
        if found.zero_points is not None:
            self._zero_point = for_each_row(decode(found.zero_points, fmt.element, self._steps))
        self._after = Extras(scale=after, zero_point=self._zero_point)

    def round(self, i: int, x: Tensor) -> Tensor:
        quotient = x / self._before if self._tensor_scale is None else x * self._before
        if self._zero_point is not None:
            quotient += self._zero_point
        # A scale of 0 leaves a quotient that is not finite, and a value of 0 whatever its code is.
        return self._through_codes(i, quotient.nan_to_num_(), NO_EXTRAS, self._after)

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"format": self._format, "tensor_scale": self._tensor_scale}
        for name in ("scales", "zero_points", "zero_blocks"):
            grids = [getattr(found, name) for found in self._found]
            if grids[0] is not None:
                grid = torch.cat([as_bits(each) for each in grids], -1)
                grid = grid.unflatten(-1, (self.matrices.taps, -1)).transpose(1, 2)
                parts[name] = grid.contiguous().view(grids[0].dtype)
        return parts


def _is_far(fmt: Scaled) -> bool:
    """Whether float32 may fail to hold a power-of-two scale, or an element's range."""
    ends = (fmt.element.smallest_subnormal, fmt.element.max)
    lowest, highest = fmt._scale_exponents
    return lowest < -127 or highest > 127 or not all(2.0**-100 < end < 2.0**100 for end in ends)


def columns_for(cast: Cast, matrices: Matrices, x: Tensor) -> Columns:
    return (ScaledColumns if isinstance(cast.fmt, Scaled) else Columns)(cast, matrices, x)
