"""A matrix product, in the order of csrc/core/summation.h, for a run of its elements at a time."""

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64
from qfast._plan.rounding import Rounding
from qfast._plan.summing import Matrices, Summing
from qref._formats import ROUNDING_MODES, STOCHASTIC_MODES

from . import philox
from .arithmetic import Arithmetic, add, long_product
from .boxes import chunk_for
from .patterns import compose, magnitude, negate_where, negative_mask, normalized, shift, sign
from .quire import DIGITS, Quires, round_extended
from .rounding import round_patterns
from .tables import Arrays, arrays_on, round_by_either

_MAN_BITS = FLOAT64.man_bits
_FLOAT64 = Arithmetic(FLOAT64, FLOAT64)


def sum_all(k: Summing, matrices: Matrices) -> None:
    totals = matrices.totals.view(-1)
    # Quires, and the terms of a block, are that many times the size of their elements.
    step = max(chunk_for(totals) // (DIGITS if k.precise or k.exact else k.unit.block or 1), 1)
    for first in range(0, len(totals), step):
        part = totals[first : first + step]
        part.copy_(_Elements(k, matrices, first, len(part)).sum(part))


class _Elements:
    def __init__(self, k: Summing, matrices: Matrices, first: int, count: int) -> None:
        self.k, self.matrices, self.first, self.count = k, matrices, first, count
        self.table, self.product_table = arrays_on(matrices.a.device, k.tables)
        _, rows, self.length, self.columns = matrices.sizes
        elements = torch.arange(first, first + count, device=matrices.a.device)
        lines = elements // self.columns
        of_a, of_b = matrices.which.view(-1, 2)[lines // rows].unbind(1)
        self.in_a = (of_a * rows + lines % rows) * self.length
        self.in_b = of_b * (self.length * self.columns) + elements % self.columns

    def sum(self, total: Tensor) -> Tensor:
        k = self.k
        if k.exact:
            quires = Quires(total)
            quires.add(total)
            for index in range(self.length):
                for part in self._product(index):
                    quires.add(part)
            return _round_extended(*quires.total(), self.table, k.sum, self._draws(k.sum, 2))
        for begin in range(0, self.length, k.run or max(self.length, 1)):
            end = min(begin + k.run, self.length) if k.run else self.length
            partial = torch.zeros_like(total) if k.run else total
            for index in range(begin, end, k.unit.block or 1):
                if k.unit.block:
                    partial = self._add_block(partial, index, min(index + k.unit.block, end))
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
        head, tail = _exact_sum(parts)
        return [
            _round_extended(
                head | sign(parts[0], FLOAT64), tail, self.product_table, self.k.product, draws
            )
        ]

    def _add(self, total: Tensor, parts: list[Tensor], rounding: Rounding, number: int) -> Tensor:
        # The sign of a sum that is zero.
        down = ROUNDING_MODES[rounding.mode] == "toward_negative"
        zero = sign(total | parts[0] if down else total & parts[0], FLOAT64)
        draws = self._draws(rounding, number)
        if not self.k.precise:
            head = add(total, parts[0], FLOAT64, to_odd=True)
            return round_by_either(
                torch.where(head == 0, zero, head), self.table, rounding, FLOAT64, draws
            )
        head, tail = _exact_sum([total, *(self._unwound(parts) if self.k.period else parts)])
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

    def _add_block(self, partial: Tensor, begin: int, end: int) -> Tensor:
        x, y = self._operands(torch.arange(begin, end, device=partial.device)[:, None])
        terms = torch.cat([partial[None], _FLOAT64.mul(x, y)])
        of_a, of_b, of_sum = (
            (magnitude(z, FLOAT64).clamp_(min=lowest) >> _MAN_BITS).masked_fill_(z << 1 == 0, 0)
            for z, lowest in zip((x, y, partial), self.k.unit.lowest, strict=True)
        )
        top = torch.maximum((of_a + of_b).amax(0), of_sum + FLOAT64.bias)
        unit = top - (2 * FLOAT64.bias + self.k.unit.fraction_bits)
        sizes = magnitude(terms, FLOAT64)
        steps, exponent = normalized(sizes, FLOAT64)
        aligned = negate_where(shift(steps, exponent - unit), negative_mask(terms))
        count = aligned.masked_fill_(sizes >= FLOAT64.infinity, 0).sum(0)
        total = compose(count.abs(), unit, FLOAT64) | sign(count, FLOAT64)

        nan, infinite = (sizes > FLOAT64.infinity).any(0), sizes == FLOAT64.infinity
        above, below = (infinite & (terms >= 0)).any(0), (infinite & (terms < 0)).any(0)
        total.masked_fill_(above, FLOAT64.infinity).masked_fill_(
            below, FLOAT64.infinity - FLOAT64.sign
        )
        return round_patterns(
            total.masked_fill_(nan | above & below, FLOAT64.nan), self.k.sum, FLOAT64
        )


def _round_extended(
    head: Tensor, tail: Tensor, table: Arrays | None, k: Rounding, draws: Tensor | None
) -> Tensor:
    if table is None:
        return round_extended(head, tail, k, draws)
    # No value or boundary of a table that is summed in has float64's last bit set.
    return round_by_either(head | (tail != 0), table, k, FLOAT64, draws)


def _exact_sum(terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    quires = Quires(terms[0])
    for term in terms:
        quires.add(term)
    return quires.total()
