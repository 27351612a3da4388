"""QPyTorch+'s tables, which hold magnitudes."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from qref._formats import Table

from .._training.casts.cast import Cast

FOR_WEIGHTS = tuple(
    [2.0**exponent for exponent in range(-16, -6)]
    + [
        n / 256
        for n in (3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 24, 28, 32, 36, 48, 64, 96, 128, 256)
    ]
)
FOR_ACTIVATIONS = tuple(
    [2.0**exponent for exponent in range(-12, -4)]
    + [n / 16 for n in (*range(1, 11), 12, 14, 16, 18, 20, 24, 28, 32, 36, 48, 64, 96, 128, 256)]
)


def entries(name: str, values: Tensor | Sequence[float]) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.float32).detach().flatten()
    if not len(tensor):
        raise ValueError(f"{name} is empty")
    return tensor


@lru_cache(maxsize=64)
def nearest(listed: tuple[float, ...]) -> Cast:
    place = {value: index for index, value in reversed(list(enumerate(listed)))}
    values = sorted(place)
    # An input on a threshold goes down, so one that must go up needs the threshold just below it.
    thresholds = [
        (lo + hi) / 2 if place[lo] < place[hi] else math.nextafter((lo + hi) / 2, -math.inf)
        for lo, hi in pairwise(values)
    ]
    return Cast(Table(values, thresholds=thresholds))


def by_hints(table: Tensor, hints: Tensor, a: Tensor) -> Tensor:
    # The last entry whose hint is exceeded wins, but hints need not be sorted. The minimum of each
    # hint and all later ones picks the same entry, and is sorted, as `bucketize` needs.
    bounds = hints.nan_to_num(math.inf, math.inf).flip(0).cummin(0).values.flip(0).to(a.device)
    results = torch.cat([table.new_zeros(1), table]).to(a)
    return torch.where(a.isnan(), a, results[torch.bucketize(a, bounds)])


def by_magnitude(lookup: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Looks up |x| and restores the sign. Zero stays zero."""
    return lookup(x.abs()).mul_(x.sign())
