"""Running totals for one tensor of one layer. Their size does not grow with the run.

They are added up on the tensor's device, and read back only by `TensorStatistics.settle`.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64
from qref._formats import Scaled

from ..casts.cast import Cast
from ..casts.clipping import clipped
from ..simulate.operands.layout import Dims, arrange

# Bin i of a histogram counts magnitudes from 2^(i + LOWEST_EXPONENT) up to twice that.
LOWEST_EXPONENT = FLOAT64.quantum
_BINS = FLOAT64.bias - LOWEST_EXPONENT + 1


class Totals(NamedTuple):
    """Figures that are still on the device, grouped by how those of two calls are combined."""

    counts: Tensor  # are added
    maxima: Tensor
    norms: Tensor  # are added in squares

    def plus(self, other: "Totals") -> "Totals":
        return Totals(
            self.counts + other.counts,
            torch.maximum(self.maxima, other.maxima),
            torch.hypot(self.norms, other.norms),
        )


Unread = dict[torch.device, Totals]


def _add(unread: Unread, counts: Tensor, maxima: list[Tensor], magnitudes: list[Tensor]) -> None:
    """Adds one call's counts and maxima to its device's totals, and the norms of `magnitudes`."""
    wide = torch.float32 if counts.is_mps else torch.float64
    norms = [_norm(each, wide) for each in magnitudes]
    totals = Totals(counts, torch.stack(maxima).to(wide), torch.stack(norms))
    before = unread.get(counts.device)
    unread[counts.device] = totals if before is None else before.plus(totals)


def _norm(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    """The Euclidean norm, with no square overflowing or vanishing."""
    largest = magnitudes.max()
    ratios = magnitudes / largest.where(largest > 0, 1)
    return largest.to(dtype) * ratios.square().sum().sqrt()


def _magnitudes(x: Tensor, wanted: Tensor) -> Tensor:
    """|x| where `wanted`, and zero elsewhere. Indexing with the mask would wait for the device."""
    return x.abs().to(torch.promote_types(x.dtype, torch.float32)).where(wanted, 0)


@dataclass
class Effect:
    """The error that one cast makes on a tensor, over all calls."""

    cast: Cast
    in_use: bool
    underflowed: int = 0
    saturated: int = 0
    error_norm: float = 0.0
    largest_error: float = 0.0
    # Over only the calls that this cast was tried on. A simulation may start or end meanwhile.
    count: int = 0
    norm: float = 0.0
    unread: Unread = field(default_factory=dict)

    def add(self, x: Tensor, dims: Dims | None, seed: int) -> None:
        x, cast = arrange(self.cast, x, dims)[:2]
        # A seed of its own, so that no generator moves.
        draws = {"generator": None, "seed": seed}
        wide = torch.promote_types(x.dtype, torch.float32)
        y, finite = cast(x, dtype=wide, **draws), x.isfinite()
        lost = y == 0
        # Posits and some modes round a tiny value away from zero, which is underflow too.
        if not isinstance(cast.fmt, Scaled) and cast.scale is None:
            lost |= x.abs() < cast.fmt.smallest_subnormal / 2
        counts = [(lost & (x != 0)).sum(), (clipped(cast, x, **draws) & finite).sum()]
        error = _magnitudes(y - x, finite & y.isfinite())
        self.count += x.numel()
        _add(self.unread, torch.stack(counts), [error.max()], [error, _magnitudes(x, finite)])

    def settle(self) -> None:
        while self.unread:
            (underflowed, saturated), (largest,), (error, norm) = _read(self.unread)
            self.underflowed += underflowed
            self.saturated += saturated
            self.largest_error = max(self.largest_error, largest)
            self.error_norm = math.hypot(self.error_norm, error)
            self.norm = math.hypot(self.norm, norm)


def _read(unread: Unread) -> list[list]:  # type: ignore[type-arg]
    """Removes one device's totals, and returns them as lists."""
    device = next(iter(unread))
    values = [part.tolist() for part in unread[device]]
    del unread[device]
    return values


@dataclass
class TensorStatistics:
    """The range of one tensor over all calls, and the effect of each cast on it."""

    effects: list[Effect] = field(default_factory=list)
    calls: int = 0
    count: int = 0
    zeros: int = 0
    not_finite: int = 0
    smallest: float = math.inf  # magnitudes, of what is finite and not zero
    largest: float = 0.0
    norm: float = 0.0
    histogram: Tensor = field(
        default_factory=lambda: torch.zeros(_BINS, dtype=torch.int64, device="cpu")
    )
    unread: Unread = field(default_factory=dict)

    def add(
        self, x: Tensor, dims: Dims | None, in_use: Cast | None, candidates: list[Cast]
    ) -> None:
        self.effects = self.effects or [Effect(cast, False) for cast in candidates]
        # Compared by repr, which omits a scale's values: a Quantizer's may change on each step.
        same = [e for e in self.effects if e.in_use and repr(e.cast) == repr(in_use)]
        if in_use is not None and same:
            same[0].cast = in_use
        elif in_use is not None:
            same = [Effect(in_use, True)]
            self.effects.insert(0, same[0])
        self.calls += 1
        self.count += x.numel()
        if not x.numel():
            return
        finite = x.isfinite()
        magnitudes = _magnitudes(x, finite)
        counted = magnitudes != 0
        bins = (magnitudes.frexp().exponent - (1 + LOWEST_EXPONENT)).flatten()
        # `bincount` would wait for the device, to learn its result's size.
        histogram = x.new_zeros(_BINS, dtype=torch.int64)
        histogram = histogram.index_add(0, bins, counted.flatten().long())
        counts = torch.cat([torch.stack([(x == 0).sum(), (~finite).sum()]), histogram])
        maxima = [magnitudes.max(), -magnitudes.where(counted, math.inf).min()]
        _add(self.unread, counts, maxima, [magnitudes])
        for effect in same + [effect for effect in self.effects if not effect.in_use]:
            effect.add(x, dims, seed=self.calls)

    def settle(self) -> None:
        """Reads the totals back, and brings the fields up to date."""
        while self.unread:
            (zeros, not_finite, *bins), (largest, negated_least), (norm,) = _read(self.unread)
            self.zeros += zeros
            self.not_finite += not_finite
            self.histogram = self.histogram + torch.tensor(bins, device="cpu")
            self.largest = max(self.largest, largest)
            self.smallest = min(self.smallest, -negated_least)
            self.norm = math.hypot(self.norm, norm)
        for effect in self.effects:
            effect.settle()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "unread" not in state:  # from version 0.1.0
            self.unread = {}
            for effect in self.effects:
                effect.unread, effect.count, effect.norm = {}, self.count, self.norm
