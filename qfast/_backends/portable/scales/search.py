"""The search for each block's scale: the squared error of a trial, and the best of several."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, FLOAT64
from qref._formats import error_bits

from ..arithmetic import Arithmetic
from ..patterns import compose, decompose, magnitude
from .scaling import Factors, Scaler

_FOUR = (FLOAT64.bias + 2) << FLOAT64.man_bits


def squared_errors(scaler: Scaler, x: Tensor, amax: Tensor, factors: Factors, size: int) -> Tensor:
    """Each element's, as a whole number of its block's units. A whole block has `size` elements."""
    working, k = scaler.plan.working, scaler.plan.trials
    w = Arithmetic(working, FLOAT32 if k.single else working)
    y = scaler.leave(scaler.to_nearest(scaler.enter(x, factors)), factors, k.largest)
    steps, exponent = decompose(magnitude(w.add(x, y ^ -working.sign), working).long(), working)
    # The unit is half of the power of two below amax, and an error counts as 4 of them at most.
    unit = (amax.clamp(min=k.least_normal) >> working.man_bits) - (working.bias + 1)
    relative = compose(steps, exponent - unit, FLOAT64).clamp_(max=_FOUR)
    steps, exponent = decompose(Arithmetic(FLOAT64, FLOAT64).mul(relative, relative), FLOAT64)
    # The pattern of a subnormal is a count of the least step, so this rounds to an integer.
    return compose(steps, exponent + (error_bits(size) + FLOAT64.quantum), FLOAT64)


def least_error(trials: Iterator[Factors], error_of: Callable[[Factors], Tensor]) -> Factors:
    """Each block's best, and its first on a tie. A single trial is not measured."""
    best, least = next(trials), None
    for trial in trials:
        least, error = error_of(best) if least is None else least, error_of(trial)
        better, least = error < least, torch.minimum(error, least)
        pairs = zip(trial, best, strict=True)
        best = Factors._make(
            None if new is None or old is None else new.where(better, old) for new, old in pairs
        )
    return best
