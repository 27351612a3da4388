"""The matrix cores of AMD's MI100, MI250 and MI300."""

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, FLOAT64
from qfast._plan.summing import Summing
from qref._formats import FlooredCore, PairwiseCore

from ..patterns import bit_length, magnitude, sign
from ..quire import exact_sum, round_extended
from ..rounding import round_patterns
from .terms import (
    ABSENT,
    Terms,
    exponent,
    floored,
    flushed,
    from_count,
    is_below_normal,
    is_zero,
    lowest_exponent,
    multiply,
    power,
    rounded_sum,
    truncated,
    unless_special,
)

_PAST_FLOAT32 = power(FLOAT32.bias + 1)


def add_exactly(terms: Terms, c: Tensor, k: Summing) -> Tensor:
    return round_extended(*exact_sum([c, *multiply(terms.a, terms.b)]), k.sum, None)


def add_pairwise(unit: PairwiseCore, terms: Terms, c: Tensor, k: Summing, is_first: bool) -> Tensor:
    def add(x: Tensor, y: Tensor) -> Tensor:
        return flushed(rounded_sum(x, y, k.sum), unit.output)

    of_a, of_b = unit.elements
    a = terms.a.masked_fill(is_below_normal(terms.a, of_a), 0)
    b = terms.b.masked_fill(is_below_normal(terms.b, of_b), 0)
    if is_first:
        c = c.masked_fill(is_below_normal(c, unit.output), 0)
    products = flushed(round_patterns(multiply(a, b), k.sum, FLOAT64), unit.output)
    return add(c, add(*add(products[0::2], products[1::2])))


def add_floored(unit: FlooredCore, terms: Terms, c: Tensor, k: Summing) -> Tensor:
    of_a, of_b = unit.elements
    products = multiply(terms.a, terms.b)
    exponents = exponent(terms.a, of_a) + exponent(terms.b, of_b)
    exponents.masked_fill_(is_zero(products), ABSENT)

    # In FP8, the even and the odd positions are summed apart.
    parts = (-1, 2 if unit.is_fp8 else 1)
    tops = exponents.unflatten(0, parts).amax(0)
    sums = truncated(products.unflatten(0, parts), tops - unit.fraction_bits).sum(0)
    of_dot, of_c = tops.amax(0), exponent(c, unit.output)
    dot = (sums >> (of_dot - tops).clamp_(max=63)).sum(0)

    top, finer = torch.maximum(of_dot, of_c), unit.dot_bits - unit.fraction_bits
    addend = floored(c, top - unit.fraction_bits)
    if unit.is_fp8:
        addend.masked_fill_(of_c < top - unit.fraction_bits - 1, 0)
    count = (dot << finer >> (top - of_dot).clamp_(max=63)) + (addend << finer)
    place = top - unit.dot_bits
    of_sum = (bit_length(count.abs()) - 1 + place).clamp_(min=lowest_exponent(unit.output))
    dropped = (of_sum - unit.sum_bits - place).clamp_(0, 63)
    total = from_count(count >> dropped << dropped, place)

    sizes = magnitude(products, FLOAT64)
    overflows = (sizes >= _PAST_FLOAT32) & (sizes < FLOAT64.infinity)
    products = torch.where(overflows, sign(products, FLOAT64) | FLOAT64.infinity, products)
    return round_patterns(unless_special(total, torch.cat([c[None], products])), k.sum, FLOAT64)
