"""Running totals for one tensor of one layer. Their size does not grow with the run."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qref._formats import Scaled

from .._cast import Cast
from .._clipping import clipped
from .._dtypes import FLOAT64
from .._simulate.operands import Dims, arrange

# Bin i of a histogram counts magnitudes from 2^(i + LOWEST_EXPONENT) up to twice that.
LOWEST_EXPONENT = FLOAT64.quantum
_BINS = FLOAT64.bias - LOWEST_EXPONENT + 1


def _norm(x: Tensor) -> float:
    """The Euclidean norm, with no square overflowing or vanishing."""
    largest = float(x.abs().max()) if x.numel() else 0.0
    return largest and largest * float((x / largest).square().sum().sqrt())


@dataclass
class Effect:
    """What one cast does."""

    cast: Cast
    in_use: bool
    underflowed: int = 0
    saturated: int = 0
    error_norm: float = 0.0
    largest_error: float = 0.0

    def add(self, x: Tensor, dims: Dims | None, seed: int) -> None:
        x, cast = arrange(self.cast, x, dims)[:2]
        # A seed of its own, so that no generator moves.
        draws = {"generator": None, "seed": seed}
        wide = torch.promote_types(x.dtype, torch.float32)
        y, finite = cast(x, dtype=wide, **draws), x.isfinite()
        self.saturated += int((clipped(cast, x, **draws) & finite).sum())
        lost = y == 0
        if not isinstance(cast.fmt, Scaled) and cast.scale is None:  # some formats lift them
            lost |= x.abs() < cast.fmt.smallest_subnormal / 2
        self.underflowed += int((lost & (x != 0)).sum())
        error = (y - x)[finite & y.isfinite()]
        self.error_norm = math.hypot(self.error_norm, _norm(error))
        self.largest_error = max(self.largest_error, float(error.abs().max()) if len(error) else 0)


@dataclass
class Tally:
    effects: list[Effect]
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

    def add(self, x: Tensor, dims: Dims | None) -> None:
        self.calls += 1
        self.count += x.numel()
        self.zeros += int((x == 0).sum())
        self.not_finite += int((~x.isfinite()).sum())
        magnitudes = (
            x[x.isfinite() & (x != 0)].abs().to(torch.promote_types(x.dtype, torch.float32))
        )
        if len(magnitudes):
            self.smallest = min(self.smallest, float(magnitudes.min()))
            self.largest = max(self.largest, float(magnitudes.max()))
            self.norm = math.hypot(self.norm, _norm(magnitudes))
            bins = magnitudes.frexp().exponent - (1 + LOWEST_EXPONENT)
            self.histogram = self.histogram + bins.bincount(minlength=_BINS).cpu()
        for effect in self.effects:
            effect.add(x, dims, seed=self.calls)
