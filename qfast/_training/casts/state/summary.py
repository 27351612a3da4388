"""What calibration keeps of an operand's values. Its size does not grow with the batches."""

import math
from collections.abc import Callable
from fractions import Fraction

import torch
from torch import Tensor

# A value is counted at the nearest float32 that has 10 mantissa bits, which is exact for float16
# and bfloat16. The other bits of that float32 number its bin.
_DROPPED = 13
_BINS = 1 << (32 - _DROPPED)
_LARGEST = math.ldexp(2 - 2**-10, 127)
_CHUNK = 1 << 22  # elements at a time, which bounds the temporary tensors

_OCTAVES, _COARSE, _FINE = 16, 8, 16  # of the search for the least error


def finite_amax(x: Tensor) -> Tensor:
    """The greatest finite magnitude, found without waiting for a device."""
    if x.is_cpu:
        low, high = x.aminmax()
        if math.isfinite(amax := torch.maximum(-low, high)):
            return amax.abs()
    return x.abs().nan_to_num_(0, 0).amax()


class Summary:
    """Of the finite values alone."""

    def __init__(self, has_histogram: bool) -> None:
        self.has_histogram = has_histogram
        self.count, self.total, self.amax = 0, 0.0, 0.0  # `total` is the sum of the magnitudes
        # Only the bins that are not empty.
        self._bins = self._counts = torch.zeros(0, dtype=torch.int64, device="cpu")

    def add(self, x: Tensor) -> None:
        for part in x.flatten().split(_CHUNK):
            finite = part.isfinite()
            part = part if finite.all() else part[finite]
            if not len(part):
                continue
            self.count += len(part)
            self.total += float(part.abs().sum(dtype=None if x.is_mps else torch.float64))
            self.amax = max(self.amax, float(finite_amax(part)))
            if self.has_histogram:
                bits = part.float().clamp(-_LARGEST, _LARGEST).view(torch.int32)
                bins = ((bits + (1 << _DROPPED - 1)) >> _DROPPED) & (_BINS - 1)
                self._include(*bins.unique(return_counts=True) if len(bins) < 4096 else _used(bins))

    def merge(self, other: "Summary") -> None:
        self.count, self.total = self.count + other.count, self.total + other.total
        self.amax = max(self.amax, other.amax)
        self._include(other._bins, other._counts)

    def _include(self, bins: Tensor, counts: Tensor) -> None:
        self._bins, places = torch.cat([self._bins, bins.cpu()]).unique(return_inverse=True)
        both = torch.cat([self._counts, counts.cpu()])
        self._counts = torch.zeros_like(self._bins).index_add_(0, places, both)

    def _values(self) -> Tensor:
        return (self._bins.int() << _DROPPED).view(torch.float32).double()

    def percentile(self, percent: float) -> float:
        """The least magnitude, other than zero, that this share of the values do not exceed."""
        rank = math.ceil(Fraction(str(percent)) * self.count / 100)
        magnitudes, order = self._values().abs().sort()
        reached = magnitudes[(self._counts[order].cumsum(0) >= rank) & (magnitudes > 0)]
        is_last = not len(reached) or reached[0] == reached[-1]
        return self.amax if is_last else float(reached[0])

    def least_error(self, rounded: Callable[[Tensor, float], Tensor]) -> float:
        """The limit, up to the amax, for which `rounded(values, limit)` is nearest the values."""
        values = self._values()

        def error(limit: float) -> float:
            squares = (rounded(values, limit) - values).square()
            return float((squares * self._counts).sum().nan_to_num(math.inf))

        best = min((self.amax / 2 ** (k / _COARSE) for k in range(_OCTAVES * _COARSE)), key=error)
        near = (best / 2 ** (k / _COARSE / _FINE) for k in range(-_FINE, _FINE))
        return min((limit for limit in near if limit <= self.amax), key=error)


def _used(bins: Tensor) -> tuple[Tensor, Tensor]:
    """`unique` with counts, but it does not sort."""
    counts = bins.bincount()
    used = counts.nonzero().flatten()
    return used, counts[used]
