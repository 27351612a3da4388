"""Any finite set of values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from numbers import Real
from typing import Any, ClassVar

from .._core.checks import quote
from .._core.listed import MAX_BITS, ListedFormat

MAX_VALUES = 1 << MAX_BITS


def numbers_of(family: str, name: str, numbers: Any, finite: bool = True) -> list[float]:
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    if not isinstance(numbers, Iterable) or isinstance(numbers, str | bytes):
        raise TypeError(f"a {family}'s {name} must be a sequence of numbers, got {quote(numbers)}")
    floats = []
    for number in islice(numbers, MAX_VALUES + 1):
        if not isinstance(number, Real) or isinstance(number, bool):
            raise TypeError(f"a {family}'s {name} must be real numbers, got {quote(number)}")
        try:
            usable = math.isfinite(number) or not finite
        except OverflowError:
            usable = False
        if not usable:
            kind = "finite float64s" if finite else "float64s"
            raise ValueError(f"a {family}'s {name} must be {kind}, got {quote(number)}")
        floats.append(float(number))
    if len(floats) > MAX_VALUES:
        raise ValueError(f"a {family} holds at most {MAX_VALUES} {name}")
    return floats


def check_thresholds(family: str, ordered: Sequence[float], thresholds: Sequence[float]) -> None:
    if len(thresholds) != len(ordered) - 1:
        raise ValueError(
            f"a {family} of {len(ordered)} distinct values needs {len(ordered) - 1} "
            f"thresholds, got {len(thresholds)}"
        )
    for threshold, (lo, hi) in zip(thresholds, pairwise(ordered), strict=True):
        if not lo <= threshold < hi:
            raise ValueError(
                f"a {family}'s thresholds must ascend between its values, but {threshold!r} is "
                f"not from {lo!r} up to {hi!r}"
            )


def text_of(family: str, values: Sequence[float], thresholds: Sequence[float] | None) -> str:
    """It is kept, since a large table is hashed and printed on every call that uses it."""
    suffix = "" if thresholds is None else f",thresholds=[{','.join(map(repr, thresholds))}]"
    return f"{family}([{','.join(map(repr, values))}]{suffix})"


@dataclass(frozen=True, init=False, repr=False)
class Table(ListedFormat, name="table"):
    """Up to 65,536 values, given in any order. A value's code is its index in ascending order.

    `thresholds`, one between each two neighbours in ascending order, take the place of the
    midpoints in the three nearest modes. An input on a threshold goes down.
    """

    _values: tuple[float, ...]
    thresholds: tuple[float, ...] | None
    _text: ClassVar[str]  # of each instance, but derived, and so not a field

    _draws_upward = True

    def __init__(
        self, values: Iterable[float], *, thresholds: Iterable[float] | None = None
    ) -> None:
        # There is one zero.
        ordered = tuple(sorted({value or 0.0 for value in numbers_of("table", "values", values)}))
        if not ordered:
            raise ValueError("a table needs at least one value")
        bounds = None
        if thresholds is not None:
            bounds = tuple(t or 0.0 for t in numbers_of("table", "thresholds", thresholds))
            check_thresholds("table", ordered, bounds)
        text = text_of("table", ordered, bounds)
        vars(self).update(_values=ordered, thresholds=bounds, _text=text)

    @property
    def bits(self) -> int:
        return max((len(self._values) - 1).bit_length(), 1)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest magnitude that is not zero, or 0 if there is none."""
        return min((abs(value) for value in self._values if value), default=0.0)

    def value(self, code: int) -> float | None:
        return self._values[code] if code < len(self._values) else None

    def _threshold(self, interval: int) -> float | None:
        return None if self.thresholds is None else self.thresholds[interval]

    def __setstate__(self, state: dict[str, Any]) -> None:
        Table.__init__(self, state["_values"], thresholds=state["thresholds"])

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return "T" + self._text[1:]
