"""One element of a matrix product."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from .._core.exact import Exact, finite, floor_log2, power_of_two, product
from .._formats import STOCHASTIC_MODES, Accumulator, Float, Format, ListedFormat, TensorCore
from .._operations.arithmetic import exact_sum
from .._rounding.element import round_element
from .._rounding.modes import Draw, round_unbounded
from .._rounding.store import STORAGE

Item = TypeVar("Item")
Pairs = Sequence[tuple[Exact, Exact]]

_ZERO = Exact(False)


def accumulate(
    pairs: Pairs, c: Exact | None, how: Accumulator, draw: Callable[[int], Draw]
) -> Exact:
    """`draw(d)` gives the random bits of rounding number d.

    That is 0 for c. For term k it is 3k + 1 for the product, 3k + 2 for its addition, and 3k + 3
    for the addition of a chunk that ends with it. An exact total's is 2.
    """

    def rounded(x: Exact, number: int) -> Exact:
        return _step(x, how.fmt, how.rounding, how.overflow, draw(number))

    def add(x: Exact, y: Exact, number: int) -> Exact:
        return rounded(exact_sum([x, y], how.rounding), number)

    terms = [product(a, b) for a, b in pairs]
    if how.product is not None:
        rule = (how.product, how.rounding, how._product_overflow)
        terms = [_step(term, *rule, draw(3 * k + 1)) for k, term in enumerate(terms)]
    total = _ZERO if c is None and pairs else rounded(c or _ZERO, 0)

    if how.exact:  # a quire has one zero
        return rounded(exact_sum([_ZERO, total, *terms], "nearest_even"), 2)
    if how.chunk is None:
        for k, term in enumerate(terms):
            total = add(total, term, 3 * k + 2)
        return total
    for run in _runs(range(len(terms)), how.chunk):
        partial = _ZERO
        for k in run:
            partial = add(partial, terms[k], 3 * k + 2)
        total = add(total, partial, 3 * run[-1] + 3)
    return total


def _step(x: Exact, fmt: Format, rounding: str, overflow: str, draw: Draw) -> Exact:
    if isinstance(fmt, ListedFormat) and rounding in STOCHASTIC_MODES:
        # Its v is worked out in float64, and so from a float64.
        x = round_unbounded(x, STORAGE["float64"], "to_odd", Draw())
    return round_element(x, fmt, rounding, overflow, draw)


def accumulate_in_blocks(pairs: Pairs, c: Exact | None, core: TensorCore) -> Exact:
    def through_blocks(run: Pairs, start: Exact) -> Exact:
        for block in _runs(run, core.block):
            start = _add_block(block, start, core)
        return start

    total = _ZERO if c is None else _rounded(c, core.fmt, "nearest_even")
    if core.promote is None:
        return through_blocks(pairs, total)
    for run in _runs(pairs, core.promote):
        promoted = exact_sum([total, through_blocks(run, _ZERO)], "nearest_even")
        total = _rounded(promoted, core.fmt, "nearest_even")
    return total


def _add_block(pairs: Pairs, c: Exact, core: TensorCore) -> Exact:
    assert core.inputs
    terms = [c, *(product(a, b) for a, b in pairs)]
    if any(term.kind != "finite" for term in terms):
        return _rounded(exact_sum(terms, "nearest_even"), core._sum_format, core.rounding)
    # Zeros take no part.
    exponents = [] if c.is_zero else [_exponent(c, core.output)]
    exponents += [
        _exponent(a, core.inputs[0]) + _exponent(b, core.inputs[1])
        for a, b in pairs
        if not (a.is_zero or b.is_zero)
    ]
    unit = power_of_two(max(exponents, default=0) - core.fraction_bits)
    total = sum(math.trunc(term.value / unit) for term in terms) * unit
    return _rounded(finite(total), core._sum_format, core.rounding)


def _exponent(x: Exact, fmt: Float) -> int:
    """A subnormal has the format's lowest."""
    return floor_log2(max(x.magnitude, Fraction(fmt.smallest_normal)))


def _rounded(x: Exact, fmt: Format, rounding: str) -> Exact:
    return round_element(x, fmt, rounding, "standard", Draw())


def _runs(items: Sequence[Item], length: int) -> list[Sequence[Item]]:
    return [items[start : start + length] for start in range(0, len(items), length)]
