"""One element of an accumulator's product."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .._core.exact import Exact, exact_sum, product
from .._formats import STOCHASTIC_MODES, Accumulator, Format, ListedFormat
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


def _runs(items: Sequence[Item], length: int) -> list[Sequence[Item]]:
    return [items[start : start + length] for start in range(0, len(items), length)]
