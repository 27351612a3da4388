"""One element of a matrix unit's product."""

from collections.abc import Sequence

from .._core.exact import Exact, exact_sum, product
from .._formats import Format, MatrixUnit
from .._formats.units.base import FLOAT32, ONE, ZERO, Term
from .._rounding.element import round_element
from .._rounding.modes import Draw


def sum_on_unit(
    terms: Sequence[Term],
    c: Exact | None,
    unit: MatrixUnit,
    tensor_scales: tuple[Exact, Exact] = (ONE, ONE),
) -> Exact:
    """The unit knows nothing of tensor scales. Unless their float32 product is 1, it sums from
    zero, that is multiplied by the product, and c is added, all in float32."""
    alpha = _rounded(product(*(_rounded(t, FLOAT32) for t in tensor_scales)), FLOAT32)
    if alpha == ONE:
        return _sum(terms, ZERO if c is None else _rounded(c, unit.fmt), unit)
    scaled = _rounded(product(alpha, _sum(terms, ZERO, unit)), FLOAT32)
    return scaled if c is None else _add(scaled, _rounded(c, FLOAT32))


def _sum(terms: Sequence[Term], total: Exact, unit: MatrixUnit) -> Exact:
    if unit.promote is None:
        return _through_blocks(terms, total, unit)
    for start in range(0, len(terms), unit.promote):
        total = _add(total, _through_blocks(terms[start : start + unit.promote], ZERO, unit))
    return total


def _through_blocks(terms: Sequence[Term], c: Exact, unit: MatrixUnit) -> Exact:
    """A short last block is filled with products of +0."""
    total, block = unit._start(c) if terms else c, unit.block
    padded = [*terms, *[Term(ZERO, ZERO)] * (-len(terms) % block)]
    for start in range(0, len(padded), block):
        total = unit._add_block(padded[start : start + block], total, _rounded)
    return total


def _add(x: Exact, y: Exact) -> Exact:
    return _rounded(exact_sum([x, y], "nearest_even"), FLOAT32)


def _rounded(
    x: Exact, fmt: Format, rounding: str = "nearest_even", overflow: str = "standard"
) -> Exact:
    return round_element(x, fmt, rounding, overflow, Draw())
