"""NVIDIA's tensor cores, which align their terms to the largest exponent and truncate them."""

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT64
from qfast._plan.summing import Summing
from qref._formats import Format, GroupedCore, InterleavedCore, Scaled, TensorCore

from ..rounding import round_patterns
from .terms import (
    ABSENT,
    Terms,
    exponent,
    from_count,
    is_zero,
    multiply,
    rounded_sum,
    truncated,
    unless_special,
)

_FP4_PRODUCT_PLACE = -2  # every e2m1 value is a multiple of 1/2


def add_aligned(unit: TensorCore, terms: Terms, c: Tensor, k: Summing) -> Tensor:
    of_a, of_b = unit.elements
    products = multiply(terms.a, terms.b)
    exponents = exponent(terms.a, of_a) + exponent(terms.b, of_b)
    if terms.scales is not None:
        products = multiply(products, multiply(*terms.scales))
        exponents += _scale_exponents(unit.inputs, terms.scales)
    return _aligned_sum(unit, products, exponents.masked_fill_(is_zero(products), ABSENT), c, k)


def add_interleaved(unit: InterleavedCore, terms: Terms, c: Tensor, k: Summing) -> Tensor:
    core, total = unit.core, torch.zeros_like(c)
    a, b = (x.unflatten(0, (-1, 2, 2)) for x in (terms.a, terms.b))
    for half in range(2):
        total = add_aligned(core, Terms(*(x[:, half].flatten(0, 1) for x in (a, b))), total, k)
    return rounded_sum(total, c, k.product)


def add_grouped(unit: GroupedCore, terms: Terms, c: Tensor, k: Summing) -> Tensor:
    assert terms.scales is not None
    products = multiply(terms.a, terms.b).unflatten(0, (-1, unit.group)).transpose(0, 1)
    scales = (terms.scales[0][:: unit.group], terms.scales[1][:: unit.group])
    sums = from_count(truncated(products, _FP4_PRODUCT_PLACE).sum(0), _FP4_PRODUCT_PLACE)
    scale = multiply(*scales)
    # Products that cancel still take part.
    absent = is_zero(products).all(0) | is_zero(scale)
    exponents = _scale_exponents(unit.inputs, scales).masked_fill_(absent, ABSENT)
    return _aligned_sum(unit, multiply(unless_special(sums, products), scale), exponents, c, k)


def _scale_exponents(inputs: tuple[Format, Format] | None, scales: tuple[Tensor, Tensor]) -> Tensor:
    assert inputs is not None
    a, b = inputs
    assert isinstance(a, Scaled)
    assert isinstance(b, Scaled)
    return exponent(scales[0], a.scale) + exponent(scales[1], b.scale)


def _aligned_sum(
    unit: TensorCore | GroupedCore, addends: Tensor, exponents: Tensor, c: Tensor, k: Summing
) -> Tensor:
    of_c = exponent(c, unit.output).masked_fill_(is_zero(c), ABSENT)
    top = torch.maximum(exponents.amax(0), of_c)
    if unit.min_exponent is not None:
        top.clamp_(min=unit.min_exponent)
    addends, place = torch.cat([c[None], addends]), top - unit.fraction_bits
    total = unless_special(from_count(truncated(addends, place).sum(0), place), addends)
    total = round_patterns(total, k.sum, FLOAT64)
    return total.masked_fill_(is_zero(total), 0)
