"""A matrix product, in the order of csrc/core/summation.h, for a run of its elements at a time."""

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64
from qfast._plan.rounding import Rounding
from qfast._plan.summing import Matrices, Summing
from qref._formats import ROUNDING_MODES, STOCHASTIC_MODES, ExactCore, TensorCore

from . import philox
from .arithmetic import Arithmetic, add, long_product
from .boxes import chunk_for
from .patterns import compose, magnitude, normalized, sign
from .quire import DIGITS, Quires, exact_sum, round_extended
from .tables import Arrays, arrays_on, round_by_either
from .units import add_block
from .units.terms import Terms

_MAN_BITS = FLOAT64.man_bits
_FLOAT64 = Arithmetic(FLOAT64, FLOAT64)


def sum_all(k: Summing, matrices: Matrices) -> None:
    totals = matrices.totals.view(-1)
    # Quires, and the terms of a block, are that many times the size of their elements.
    in_quires = k.precise or k.exact or isinstance(k.how, ExactCore)
    step = max(chunk_for(totals) // (DIGITS if in_quires else _block(k)), 1)
    for first in range(0, len(totals), step):
        part = totals[first : first + step]
        part.copy_(_Elements(k, matrices, first, len(part)).sum(part))


def _block(k: Summing) -> int:
    """How many products are added at a time."""
    return 1 if k.how is None else k.how.block


class _Elements:
    def __init__(self, k: Summing, matrices: Matrices, first: int, count: int) -> None:
        self.k, self.matrices, self.first, self.count = k, matrices, first, count
        self.table, self.product_table = arrays_on(matrices.a.device, k.tables)
        _, rows, self.length, self.columns = matrices.sizes
        elements = torch.arange(first, first + count, device=matrices.a.device)
        lines = elements // self.columns
        of_a, of_b = matrices.which.view(-1, 2)[lines // rows].unbind(1)
        self.row, self.of_b, self.column = of_a * rows + lines % rows, of_b, elements % self.columns
        self.in_a, self.in_b = self._starts(self.length)

    def _starts(self, length: int) -> tuple[Tensor, Tensor]:
        """Of each element's row and column, in arrays of this length along the sum."""
        return self.row * length, self.of_b * (length * self.columns) + self.column

    def sum(self, total: Tensor) -> Tensor:
        k = self.k
        if k.exact:
            quires = Quires(total)
            quires.add(total)
            for index in range(self.length):
                for part in self._product(index):
                    quires.add(part)
            head, tail = quires.total()
            rounded = _round_extended(head, tail, self.table, k.sum, self._draws(k.sum, 2))
            return self._mended(rounded, head, head)
        for begin in range(0, self.length, k.run or max(self.length, 1)):
            end = min(begin + k.run, self.length) if k.run else self.length
            partial = torch.zeros_like(total) if k.run else total
            for index in range(begin, end, _block(k)):
                if k.how is not None:
                    partial = add_block(k, self._terms(index, end), partial, index == begin)
                else:
                    partial = self._add(partial, self._product(index), k.sum, 3 * index + 2)
            total = self._add(total, [partial], k.total, 3 * end) if k.run else partial
        return total

    def _operands(self, index: int | Tensor) -> tuple[Tensor, Tensor]:
        return self.matrices.a[self.in_a + index], self.matrices.b[self.in_b + index * self.columns]

    def _draws(self, rounding: Rounding, number: int) -> Tensor | None:
        if ROUNDING_MODES[rounding.mode] not in STOCHASTIC_MODES:
            return None
        first = number * self.matrices.totals.numel() + self.first
        return philox.words_from(first, self.count, self.matrices.key, self.in_a.device)

    def _product(self, index: int) -> list[Tensor]:
        """Its parts, the largest first."""
        x, y = self._operands(index)
        parts = [_FLOAT64.mul(x, y)]
        if self.k.wide:
            (m, e), (n, f) = (normalized(magnitude(z, FLOAT64), FLOAT64) for z in (x, y))
            finite, signs = magnitude(parts[0], FLOAT64) < FLOAT64.infinity, sign(x ^ y, FLOAT64)
            high, low = long_product(m, n)
            high, low = compose(high, e + f + 53, FLOAT64), compose(low, e + f, FLOAT64)
            parts = [torch.where(finite, high | signs, parts[0]), low * finite | signs]
        if not self.k.rounds_products:
            return parts
        draws = self._draws(self.k.product, 3 * index + 1)
        if not self.k.wide:
            return [round_by_either(parts[0], self.product_table, self.k.product, FLOAT64, draws)]
        head, tail = exact_sum(parts)
        return [
            _round_extended(
                head | sign(parts[0], FLOAT64), tail, self.product_table, self.k.product, draws
            )
        ]

    def _add(self, total: Tensor, parts: list[Tensor], rounding: Rounding, number: int) -> Tensor:
        return self._mended(self._add_in_float64(total, parts, rounding, number), total, parts[0])

    def _mended(self, result: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The rounded sum of x and y, where that has passed float64's own range."""
        if not self.k.leaves_float64:
            return result
        size, of_x, of_y = (magnitude(z, FLOAT64) for z in (result, x, y))
        passed = (size >= FLOAT64.infinity) & (torch.maximum(of_x, of_y) < FLOAT64.infinity)
        negative = torch.where(of_x < of_y, y, x) < 0
        above, below = map(FLOAT64.signed, self.k.overflowed)
        return result.masked_fill(passed, above).masked_fill_(passed & negative, below)

    def _add_in_float64(
        self, total: Tensor, parts: list[Tensor], rounding: Rounding, number: int
    ) -> Tensor:
        # The sign of a sum that is zero.
        down = ROUNDING_MODES[rounding.mode] == "toward_negative"
        zero = sign(total | parts[0] if down else total & parts[0], FLOAT64)
        draws = self._draws(rounding, number)
        if not self.k.precise:
            head = add(total, parts[0], FLOAT64, to_odd=True)
            return round_by_either(
                torch.where(head == 0, zero, head), self.table, rounding, FLOAT64, draws
            )
        head, tail = exact_sum([total, *(self._unwound(parts) if self.k.period else parts)])
        return _round_extended(
            torch.where(head == 0, zero, head), tail, self.table, rounding, draws
        )

    def _unwound(self, parts: list[Tensor]) -> list[Tensor]:
        """Terms of a few periods that wrap as these do, and give any sum the same sign."""
        period, size = self.k.period, magnitude(parts[0], FLOAT64)
        far = (size >= period + (2 << _MAN_BITS)) & (size < FLOAT64.infinity)
        terms = [(sign(parts[0], FLOAT64) | (period + (1 << _MAN_BITS))) * far]
        for part in parts:
            steps, exponent = normalized(magnitude(part, FLOAT64), FLOAT64)
            below = ((period >> _MAN_BITS) - FLOAT64.bias - exponent).clamp_(0, 62)
            rest = compose(steps & ((1 << below) - 1), exponent, FLOAT64) | sign(part, FLOAT64)
            terms.append(torch.where(far, rest, part))
        return terms

    def _terms(self, begin: int, end: int) -> Terms:
        """The block that starts at `begin`, with zeros from `end` on."""
        stop = begin + _block(self.k)
        if isinstance(self.k.how, TensorCore):  # zeros take no part, and its block can be long
            stop = min(stop, end)
        wanted = torch.arange(begin, stop, device=self.in_a.device)[:, None]
        index = wanted.clamp(max=end - 1)
        a, b = self._operands(index)
        if stop > end:
            a, b = (x.masked_fill_(wanted >= end, 0) for x in (a, b))
        a_scales, b_scales = self.matrices.a_scales, self.matrices.b_scales
        if a_scales is None or b_scales is None:
            return Terms(a, b)
        shared = self.k.unit.scale_block
        (in_a, in_b), index = self._starts(-(-self.length // shared)), index // shared
        return Terms(a, b, (a_scales[in_a + index], b_scales[in_b + index * self.columns]))


def _round_extended(
    head: Tensor, tail: Tensor, table: Arrays | None, k: Rounding, draws: Tensor | None
) -> Tensor:
    if table is None:
        return round_extended(head, tail, k, draws)
    # No value or boundary of a table that is summed in has float64's last bit set.
    return round_by_either(head | (tail != 0), table, k, FLOAT64, draws)
