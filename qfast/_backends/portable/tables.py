"""Rounding to a table."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64, DType
from qfast._plan.rounding import Rounding
from qfast._plan.tables import Tables
from qfast._torch import kept_on

from .arithmetic import Arithmetic, sub
from .patterns import decompose, look_up, magnitude, negative_mask
from .rounding import draws_up, round_patterns

_ONE, _HALF = FLOAT64.bias << FLOAT64.man_bits, (FLOAT64.bias - 1) << FLOAT64.man_bits


class Arrays(NamedTuple):
    """Those of a `Search`, on a device."""

    mirrored: bool
    thresholds: Tensor
    results: Tensor
    exact: Tensor


@lru_cache(maxsize=64)
def arrays_on(device: torch.device, tables: Tables) -> list[Arrays | None]:
    return [
        search and Arrays(search.mirrored, *(kept_on(device, array) for array in search[2:]))
        for search in tables.searches
    ]


def round_by_either(
    x: Tensor,
    table: Arrays | None,
    k: Rounding,
    working: DType,
    draws: Tensor | None = None,
    distance: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """In the table if there is one, and otherwise by dropping bits. Where `x` only stands for a
    longer number, `distance` gives that number less a value of the table."""
    if table is None:
        return round_patterns(x, k, working, draws)
    keys = x ^ magnitude(negative_mask(x), working)
    index = torch.searchsorted(table.thresholds, keys.contiguous())
    if draws is not None:
        other = (index + (negative_mask(x) | 1)).clamp_(min=0) if table.mirrored else index + 1
        near, far = look_up(table.exact, index), look_up(table.exact, other)
        line = (x, near, far)
        if distance is not None:
            line = (distance(near), torch.zeros_like(near), sub(far, near, FLOAT64))
        index = torch.where(_draws_next(*line, k, draws), other, index)
    results = look_up(table.results, index)
    return results.masked_fill_(magnitude(x, working) > working.infinity, working.nan)


def _draws_next(x: Tensor, lo: Tensor, hi: Tensor, k: Rounding, draws: Tensor) -> Tensor:
    """v is (x - lo) / (hi - lo) in float64."""
    float64 = Arithmetic(FLOAT64, FLOAT64)
    # Halving is exact for neighbours so far apart that their distance would overflow.
    factor = torch.where(sub(hi, lo, FLOAT64) < FLOAT64.infinity, _ONE, _HALF)
    x, below, above = (float64.mul(value, factor) for value in (x, lo, hi))
    v = float64.div(sub(x, below, FLOAT64), sub(above, below, FLOAT64))
    steps, exponent = decompose(v.clamp_(0, _ONE), FLOAT64)
    return draws_up(steps, -exponent, draws, k, FLOAT64) & (lo != hi)
