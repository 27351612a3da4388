"""softposit: posit(8,0), posit(16,1), and every width with es = 2."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import softposit

from qref import Format, Posit

from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .common import compare_codes, compare_operation, compare_rounding


class _Size(NamedTuple):
    posit: Callable[..., Any]
    quire: Callable[[], Any]
    padding: int  # posit_2 keeps its bits at the top of 32


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "sqrt": lambda a: a.sqrt(),
    "fma": lambda a, b, c: c.fma(a, b),
}


def _size(fmt: Format) -> _Size | None:
    if not isinstance(fmt, Posit):
        return None
    if (fmt.width, fmt.es) in ((8, 0), (16, 1), (32, 2)):
        return _Size(
            getattr(softposit, f"posit{fmt.width}"), getattr(softposit, f"quire{fmt.width}"), 0
        )
    if fmt.es != 2:
        return None
    posit, quire = partial(softposit.posit_2, x=fmt.width), partial(softposit.quire_2, fmt.width)
    return _Size(posit, quire, 32 - fmt.width)


def _value(posit: Any) -> float:
    # softposit shows NaR as infinity.
    value = float(posit)
    return value if math.isfinite(value) else math.nan


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    size = _size(suite.fmt)
    if size is None:
        return
    posit, quire, padding = size

    def dot(*operands: float) -> float:
        total = quire()
        for a, b in zip(operands[::2], operands[1::2], strict=True):
            total.qma(posit(a), posit(b))
        return _value(total.toPosit())

    def apply(operation: str, *operands: float) -> float:
        return _value(_OPERATIONS[operation](*map(posit, operands)))

    yield from compare_rounding(
        suite.full[1],
        selection,
        "nearest_even",
        "standard",
        lambda case: [_value(posit(x)) for x in case.x.tolist()],
    )
    yield from compare_codes(
        suite,
        selection,
        lambda codes: [_value(posit(bits=code)) for code in codes.tolist()],
        lambda values: [posit(x).v.v >> padding for x in values.tolist()],
    )
    for operation in _OPERATIONS:
        yield from compare_operation(
            suite, selection, operation, "nearest_even", partial(apply, operation)
        )
    yield from compare_operation(suite, selection, "dot", "nearest_even", dot)
