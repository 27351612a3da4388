"""The steps that the units share.

Every number is a float64 pattern, which holds any product of two operands and two scales exactly.
A count is a signed number of steps of 2^place.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64, Dyadic
from qfast._plan.rounding import Rounding
from qref._formats import Format

from ..arithmetic import Arithmetic, add
from ..patterns import compose, decompose, magnitude, negate_where, negative_mask, shift, sign
from ..rounding import round_patterns

# The exponent of a term that takes no part. It is below that of any product.
ABSENT = -2000

multiply = Arithmetic(FLOAT64, FLOAT64).mul


class Terms(NamedTuple):
    """A row for each product of a block, and a column for each element of the result."""

    a: Tensor
    b: Tensor
    scales: tuple[Tensor, Tensor] | None = None  # of the blocks that a and b are in


def power(exponent: int) -> int:
    return FLOAT64.pattern(Dyadic(1, exponent))


def lowest_exponent(fmt: Format) -> int:
    return math.frexp(fmt.smallest_normal)[1] - 1


def exponent(x: Tensor, fmt: Format) -> Tensor:
    """A subnormal, or a zero, has that of the format's smallest normal."""
    field = magnitude(x, FLOAT64) >> FLOAT64.man_bits
    return field.sub_(FLOAT64.bias).clamp_(min=lowest_exponent(fmt))


def is_zero(x: Tensor) -> Tensor:
    return x << 1 == 0


def is_below_normal(x: Tensor, fmt: Format) -> Tensor:
    return magnitude(x, FLOAT64) < power(lowest_exponent(fmt))


def flushed(x: Tensor, fmt: Format) -> Tensor:
    """A subnormal becomes a zero of its sign."""
    return torch.where(is_below_normal(x, fmt), sign(x, FLOAT64), x)


def truncated(x: Tensor, place: Tensor | int) -> Tensor:
    """Its count, rounded toward zero. That of infinity or NaN means nothing."""
    steps, last = decompose(magnitude(x, FLOAT64), FLOAT64)
    return negate_where(shift(steps, last - place), negative_mask(x))


def floored(x: Tensor, place: Tensor) -> Tensor:
    """Its count, rounded down. `place` is above the last bit of a float64."""
    steps, last = decompose(magnitude(x, FLOAT64), FLOAT64)
    return negate_where(steps, negative_mask(x)) >> (place - last).clamp_(0, 63)


def from_count(count: Tensor, place: Tensor | int) -> Tensor:
    """Exact for a count of up to 53 bits. Zero gives +0."""
    # What a term that is not finite left in the count must not reach the bits that compose needs.
    steps = count.abs() & ((1 << 60) - 1)
    return compose(steps, place, FLOAT64) | sign(count, FLOAT64)


def unless_special(total: Tensor, terms: Tensor) -> Tensor:
    """`total`, or the IEEE sum of a column of `terms` that is not all finite."""
    sizes = magnitude(terms, FLOAT64)
    nan, infinite = (sizes > FLOAT64.infinity).any(0), sizes == FLOAT64.infinity
    above, below = (infinite & (terms >= 0)).any(0), (infinite & (terms < 0)).any(0)
    total = total.masked_fill(above, FLOAT64.infinity)
    total.masked_fill_(below, FLOAT64.infinity - FLOAT64.sign)
    return total.masked_fill_(nan | above & below, FLOAT64.nan)


def rounded_sum(x: Tensor, y: Tensor, rounding: Rounding) -> Tensor:
    """An IEEE addition. Rounding to odd first leaves the second rounding as if it were alone."""
    return round_patterns(add(x, y, FLOAT64, to_odd=True), rounding, FLOAT64)
