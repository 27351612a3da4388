"""Any finite set of values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import islice, pairwise
from numbers import Real
from typing import Any, ClassVar

from .._core.checks import quote
from .._core.format import Format

MAX_VALUES = 1 << 16


def _is_finite(number: Real) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:
        return False


def _finite_floats(name: str, numbers: Any) -> list[float]:
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    if not isinstance(numbers, Iterable) or isinstance(numbers, str | bytes):
        raise TypeError(f"a table's {name} must be a sequence of numbers, got {quote(numbers)}")
    floats = []
    for number in islice(numbers, MAX_VALUES + 1):
        if not isinstance(number, Real) or isinstance(number, bool):
            raise TypeError(f"a table's {name} must be real numbers, got {quote(number)}")
        if not _is_finite(number):
            raise ValueError(f"a table's {name} must be finite float64s, got {quote(number)}")
        floats.append(float(number) or 0.0)  # there is one zero
    if len(floats) > MAX_VALUES:
        raise ValueError(f"a table holds at most {MAX_VALUES} {name}")
    return floats


def _listed(numbers: tuple[float, ...]) -> str:
    return f"[{','.join(map(repr, numbers))}]"


@dataclass(frozen=True, init=False, repr=False)
class Table(Format):
    """Up to 65,536 values, given in any order. A value's code is its index in ascending order.

    `thresholds`, one between each two neighbours in ascending order, take the place of the
    midpoints in the three nearest modes. An input on a threshold goes down.
    """

    _values: tuple[float, ...]
    thresholds: tuple[float, ...] | None
    _text: ClassVar[str]  # of each instance, but derived, and so not a field

    def __init__(
        self, values: Iterable[float], *, thresholds: Iterable[float] | None = None
    ) -> None:
        ordered = tuple(sorted(set(_finite_floats("values", values))))
        if not ordered:
            raise ValueError("a table needs at least one value")
        bounds = None if thresholds is None else tuple(_finite_floats("thresholds", thresholds))
        if bounds is not None:
            if len(bounds) != len(ordered) - 1:
                raise ValueError(
                    f"a table of {len(ordered)} distinct values needs {len(ordered) - 1} "
                    f"thresholds, got {len(bounds)}"
                )
            for bound, (lo, hi) in zip(bounds, pairwise(ordered), strict=True):
                if not lo <= bound < hi:
                    raise ValueError(
                        f"a table's thresholds must ascend between its values, but {bound!r} is "
                        f"not from {lo!r} up to {hi!r}"
                    )
        # A large table is hashed and printed on every call that uses it, so its text is kept.
        suffix = "" if bounds is None else f",thresholds={_listed(bounds)}"
        text = f"table({_listed(ordered)}{suffix})"
        vars(self).update(_values=ordered, thresholds=bounds, _text=text)

    @property
    def bits(self) -> int:
        return max(self._top_code.bit_length(), 1)

    @property
    def eps(self) -> float:
        """The step above 1, or the nearest step to there. One value alone has none, so 0."""
        steps = list(pairwise(self._values))
        lo, hi = next((step for step in steps if step[1] > 1), steps[-1] if steps else (0.0, 0.0))
        return hi - lo

    @property
    def smallest_normal(self) -> float:
        """The smallest magnitude that is not zero, or 0 if there is none."""
        return min((abs(value) for value in self._values if value), default=0.0)

    def values(self) -> list[float]:
        return list(self._values)

    @property
    def _top_code(self) -> int:
        return len(self._values) - 1

    def _magnitude(self, code: int) -> Fraction:
        """A table has no sign bit, so this keeps its sign."""
        return Fraction(self._values[code])

    @cached_property
    def _lowest(self) -> Fraction:
        return self._magnitude(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Table.__init__(self, state["_values"], thresholds=state["thresholds"])

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return "T" + self._text[1:]
