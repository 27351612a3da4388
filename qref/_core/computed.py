"""The base of the families that may be too wide to list: their neighbours are worked out."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from .exact import Exact, compare
from .format import MAX_LISTED_BITS, Format


class Neighbours(NamedTuple):
    """lo <= magnitude < hi, or lo == hi where the format leaves no choice.

    The first three count units of 2^exponent, since integers are much quicker than fractions.
    """

    lo: int
    hi: int
    boundary: int  # where rounding to nearest changes from lo to hi
    exponent: int
    code: int  # the code of lo, which says whether it is even or odd


def halfway(steps: int, exponent: int, code: int) -> Neighbours:
    """lo is so many steps of 2^exponent, and hi is one more."""
    return Neighbours(2 * steps, 2 * steps + 2, 2 * steps + 1, exponent - 1, code)


@dataclass(frozen=True)
class ComputedFormat(Format):
    """It numbers its magnitudes upward from code 0. Every limit follows from that numbering."""

    @abstractmethod
    def _magnitude(self, code: int) -> Fraction:
        """The value of a code that has no sign."""

    @property
    @abstractmethod
    def _top_code(self) -> int:
        """The code of the largest finite value."""

    @abstractmethod
    def _neighbours(self, magnitude: Fraction | float) -> Neighbours:
        """A Float or a Fixed goes on past its largest value here, as if its range had no end."""

    @abstractmethod
    def _decode(self, code: int) -> Exact | None:
        """The value of any `bits` bits, or None if they are not a code."""

    @abstractmethod
    def _encode(self, value: Exact) -> int:
        """The code of a value that has one."""

    def _spans(self, x: Exact) -> bool:
        """Whether a finite number, which is not zero, is within the range."""
        if x.negative:
            lowest = self._ends[1]
            return lowest.negative and compare(x.magnitude, lowest.magnitude) <= 0
        return compare(self._lowest, x.magnitude) <= 0 <= compare(self._highest, x.magnitude)

    def _only(self, code: int) -> Neighbours:
        count, unit = self._magnitude(code).as_integer_ratio()
        return Neighbours(count, count, count, 1 - unit.bit_length(), code)

    def _twos_complement(self, value: Exact) -> int:
        code = self._neighbours(value.magnitude).code
        return -code % (1 << self.bits) if value.negative else code

    @property
    def smallest_normal(self) -> float:
        return float(self._magnitude(1))

    def values(self) -> list[float]:
        if self.bits > MAX_LISTED_BITS:
            raise ValueError(
                f"{self} has {self.bits} bits, and values() lists formats of up to "
                f"{MAX_LISTED_BITS}. Decode the codes that you need with qref.decode"
            )
        magnitudes = {float(self._magnitude(code)) for code in self._codes()}
        candidates = magnitudes | {-magnitude for magnitude in magnitudes if magnitude}
        low, high = self.min, self.max
        return sorted(value for value in candidates if low <= value <= high)

    def _codes(self) -> Iterable[int]:
        """The codes of every magnitude that occurs, with either sign."""
        return range(self._top_code + 1)

    @cached_property
    def _highest(self) -> Fraction:
        return self._magnitude(self._top_code)

    @cached_property
    def _lowest(self) -> Fraction:
        return -self._highest
