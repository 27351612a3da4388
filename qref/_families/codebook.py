"""Any values, each with the code that the user gives it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from .._core.listed import ListedFormat
from .table import check_thresholds, numbers_of, text_of


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Codebook(ListedFormat, name="codebook"):
    """2 to 65,536 codes. `values[i]` is the value of code i: finite, -0.0, infinite or NaN.

    It rounds as a `Table` of its finite values does, but even and odd speak of these codes, and a
    zero keeps its sign if there is a -0. `thresholds` are in ascending order, one between each two
    neighbouring values. They may include those where the infinities start.
    """

    _by_code: tuple[float, ...]
    thresholds: tuple[float, ...] | None
    _text: ClassVar[str]  # of each instance, but derived, and so not a field

    _draws_upward = True

    def __init__(
        self, values: Iterable[float], *, thresholds: Iterable[float] | None = None
    ) -> None:
        if isinstance(values, set | frozenset | dict):
            raise TypeError(
                f"a codebook's values are a list in the order of their codes, not a "
                f"{type(values).__name__}"
            )
        by_code = tuple(numbers_of("codebook", "values", values, finite=False))
        if len(by_code) < 2:
            raise ValueError(f"a codebook needs at least 2 values, got {len(by_code)}")
        finite = sorted({value for value in by_code if math.isfinite(value)})
        if not finite:
            raise ValueError("a codebook needs a finite value")
        bounds = None
        if thresholds is not None:
            bounds = tuple(t or 0.0 for t in numbers_of("codebook", "thresholds", thresholds))
            every = sorted({value for value in by_code if value == value})
            if len(every) > len(finite) and len(bounds) not in (len(finite) - 1, len(every) - 1):
                raise ValueError(
                    f"this codebook needs {len(every) - 1} thresholds, or {len(finite) - 1} for "
                    f"its finite values alone, got {len(bounds)}"
                )
            check_thresholds("codebook", every if len(bounds) >= len(finite) else finite, bounds)
        text = text_of("codebook", by_code, bounds)
        vars(self).update(_by_code=by_code, thresholds=bounds, _text=text)
        if math.inf in by_code or -math.inf in by_code:
            self.values()  # listing them checks that the infinities have room

    @property
    def bits(self) -> int:
        return (len(self._by_code) - 1).bit_length()

    def value(self, code: int) -> float | None:
        return self._by_code[code] if code < len(self._by_code) else None

    def _threshold(self, interval: int) -> float | None:
        given, listing = self.thresholds or (), self._listing
        if len(given) < len(listing.values):  # they leave out the infinities
            interval -= listing.infinite[0]
        return given[interval] if 0 <= interval < len(given) else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        Codebook.__init__(self, state["_by_code"], thresholds=state["thresholds"])

    def __eq__(self, other: object) -> bool:
        """By text, in which NaN equals NaN and -0 differs from 0."""
        return isinstance(other, Codebook) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return "C" + self._text[1:]
