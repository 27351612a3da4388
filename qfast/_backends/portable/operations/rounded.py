"""Rounds both ends of each result's enclosure, and settles exactly those that then differ."""

import torch
from torch import Tensor

from qfast._plan.arithmetic.constants import Arithmetic
from qfast._plan.dtypes import FLOAT64
from qfast._plan.rounding import Rounding

from ..patterns import magnitude
from ..quire import round_extended
from ..tables import Arrays, round_by_either
from . import exact
from .enclosures import enclose

_MOST_PLACES = 1024  # between the ends of an enclosure that cancellation has not widened


def rounded(
    how: Arithmetic, operands: list[Tensor], table: Arrays | None, k: Rounding, draws: Tensor | None
) -> tuple[Tensor, bool]:
    """Takes and gives flat float64 patterns. Also tells whether no result was refused."""
    if how.infinity_is_nan:
        operands = [x | (magnitude(x, FLOAT64) == FLOAT64.infinity) for x in operands]
    lo, hi, unknown = enclose(how, *operands)
    if not how.odd_float64_serves:
        finite = magnitude(hi, FLOAT64) < FLOAT64.infinity
        # Wrapping is monotonic only within a period, so ends that are a step apart prove nothing.
        loose = (hi - lo >= _MOST_PLACES) & (how.far < FLOAT64.infinity)
        unknown = unknown | finite & (loose | (magnitude(hi, FLOAT64) >= how.far))
        lo, hi = lo - (lo & 1) * finite, hi + (hi & 1) * finite
    results = round_by_either(lo, table, k, FLOAT64, draws)
    if hi is not lo:
        unknown = unknown | (results != round_by_either(hi, table, k, FLOAT64, draws))
    if results.is_meta or not unknown.any():
        return results, True

    rows = torch.stack(operands, 1)[unknown].tolist()
    values = [exact.evaluate(how, *row) for row in rows]
    head, tail = lo.new_tensor([exact.extended(how, x, k.wraps) for x in values]).unbind(1)
    draws = None if draws is None else draws[unknown]
    if table is None:
        results[unknown] = round_extended(head, tail, k, draws, how.beyond)
    else:

        def distance(near: Tensor) -> Tensor:
            return near.new_tensor(list(map(exact.distance, values, near.tolist())))

        results[unknown] = round_by_either(head | (tail != 0), table, k, FLOAT64, draws, distance)
    return results, all(x is not None for x in values)
