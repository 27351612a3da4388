"""Exact sums of float64 patterns, and their rounding. csrc/core/sums.h explains heads and tails."""

import itertools

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64
from qfast._plan.rounding import BySign, Rounding

from .patterns import bit_length, decompose, magnitude, negate_where, negative_mask, shift, sign
from .rounding import draws_up, dropped_bits, increment, round_patterns

DIGITS, _DIGIT, _TAIL_BITS = 68, (1 << 32) - 1, 40


class Quires:
    """One for each element. Digit i counts 2^(32 i - 1074)."""

    def __init__(self, like: Tensor) -> None:
        self._digits = like.new_zeros(DIGITS, len(like))
        # Whether a term has been infinite, of each sign. A NaN counts as both.
        self._above = self._below = torch.zeros_like(like, dtype=torch.bool)

    def add(self, x: Tensor) -> None:
        a = magnitude(x, FLOAT64)
        nan, infinite = a > FLOAT64.infinity, a == FLOAT64.infinity
        self._above = self._above | nan | infinite & (x >= 0)
        self._below = self._below | nan | infinite & (x < 0)
        steps, exponent = decompose(a, FLOAT64)
        place = exponent - FLOAT64.quantum
        three = torch.arange(3, device=x.device)[:, None]
        parts = shift(steps, (place & 31) - 32 * three) & _DIGIT
        self._digits.scatter_add_(0, (place >> 5) + three, negate_where(parts, negative_mask(x)))

    def total(self) -> tuple[Tensor, Tensor]:
        negative = self._carry()
        self._digits = negate_where(self._digits, negative)
        self._carry()
        digits, places = self._digits, 32 * torch.arange(DIGITS, device=negative.device)[:, None]
        length = ((places + bit_length(digits)) * digits.clamp(max=1)).amax(0)
        last = (length - 53).clamp_(min=0)
        head = (last << FLOAT64.man_bits) + shift(digits, places - last).sum(0)
        count = places - last + _TAIL_BITS
        parts = shift(digits, count)
        lost = ((count < 0) & (shift(parts, -count) != digits)).any(0)
        tail = (parts & ((1 << _TAIL_BITS) - 1)).sum(0) | lost

        beyond, infinite = last >= 2 * FLOAT64.bias, self._above | self._below
        head = head.masked_fill_(beyond, FLOAT64.infinity - 1) | sign(negative, FLOAT64)
        head.masked_fill_(self._above, FLOAT64.infinity)
        head.masked_fill_(self._below, FLOAT64.infinity - FLOAT64.sign)
        head.masked_fill_(self._above & self._below, FLOAT64.nan)
        return head, tail.masked_fill_(beyond, 1).masked_fill_(infinite, 0)

    def _carry(self) -> Tensor:
        """Brings each digit into 32 bits. Returns all ones where the sum is negative."""
        rows = self._digits.unbind()
        for row, above in itertools.pairwise(rows):
            above += row >> 32
        negative = negative_mask(rows[-1])
        self._digits &= _DIGIT
        return negative


def exact_sum(terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Its head and its tail."""
    quires = Quires(terms[0])
    for term in terms:
        quires.add(term)
    return quires.total()


def round_extended(
    head: Tensor, tail: Tensor, k: Rounding, draws: Tensor | None, beyond: BySign | None = None
) -> Tensor:
    """A sticky bit is enough unless the format keeps nearly all of the head. `beyond` stands for
    a number that is rounded up to 2^1024."""
    a = magnitude(head, FLOAT64)
    origin = FLOAT64.bias << FLOAT64.man_bits if k.is_posit else 0
    wanted = dropped_bits(a.clamp(k.tiny.least_kept, FLOAT64.infinity) - origin, k, FLOAT64)
    drop = wanted.clamp(max=_TAIL_BITS)
    mask = (1 << drop) - 1
    fraction = (a & mask) << (_TAIL_BITS - drop) | tail >> drop | (tail & mask).clamp_(max=1)
    whole = torch.full_like(drop, _TAIL_BITS)
    if draws is None:
        kept = (a >> drop & 1) << _TAIL_BITS
        up = (
            fraction
            + increment(
                head, kept, whole, (1 << whole) - 1, k._replace(kept=k.kept._replace(parity=0))
            )
        ) >> _TAIL_BITS
    else:
        up = draws_up(fraction, whole, draws, k, FLOAT64).long()
    decided = (wanted < _TAIL_BITS - 4) & (a >= k.tiny.least_kept)
    collapsed = torch.where(decided, (head & ~mask) + (up << drop), head | 1)
    for negative, pattern in enumerate(beyond or ()):
        infinity = FLOAT64.infinity - negative * FLOAT64.sign
        collapsed.masked_fill_(collapsed == infinity, FLOAT64.signed(pattern))
    return round_patterns(torch.where(tail == 0, head, collapsed), k, FLOAT64, draws)
