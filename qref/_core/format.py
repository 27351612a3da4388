"""What every format tells about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

# Every value of every format is a float64: below 2^1024, and a multiple of 2^-1074.
HIGHEST_EXPONENT = 1023
LOWEST_EXPONENT = -1074

MAX_LISTED_BITS = 20


@lru_cache(maxsize=4096)
def power_of_two(exponent: int) -> Fraction:
    return Fraction(1 << exponent) if exponent >= 0 else Fraction(1, 1 << -exponent)


@dataclass(frozen=True)
class Format(ABC):
    """A number format: frozen, hashable and picklable. `get_format(str(f)) == f`.

    A family numbers its magnitudes upward from code 0. Every limit follows from that numbering.
    """

    @property
    @abstractmethod
    def bits(self) -> int:
        """The width of a code."""

    @property
    @abstractmethod
    def eps(self) -> float:
        """The step above 1, or what it would be if 1 were a normal value."""

    @property
    def has_infinity(self) -> bool:
        """Whether infinity has a code."""
        return False

    @property
    def has_nan(self) -> bool:
        """Whether NaN has a code. NaN passes through `quantize` either way."""
        return False

    @property
    def has_negative_zero(self) -> bool:
        """Whether -0 has a code."""
        return False

    @property
    def max(self) -> float:
        """The largest finite value."""
        return float(self._highest)

    @property
    def min(self) -> float:
        """The lowest finite value."""
        return float(self._lowest)

    @property
    def smallest_normal(self) -> float:
        """The smallest positive normal value: a Fixed's step, or a Posit's minpos."""
        return float(self._magnitude(1))

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value. Without subnormals it is `smallest_normal`."""
        return self.smallest_normal

    @property
    def tiny(self) -> float:
        """The same as `smallest_normal`."""
        return self.smallest_normal

    def values(self) -> list[float]:
        """Every finite value in ascending order, zero once. For formats of up to 20 bits."""
        if self.bits > MAX_LISTED_BITS:
            raise ValueError(
                f"{self} has {self.bits} bits, and values() lists formats of up to "
                f"{MAX_LISTED_BITS}. Decode the codes that you need with qref.decode"
            )
        magnitudes = {float(self._magnitude(code)) for code in self._codes()}
        candidates = magnitudes | {-magnitude for magnitude in magnitudes if magnitude}
        low, high = self.min, self.max
        return sorted(value for value in candidates if low <= value <= high)

    @abstractmethod
    def _magnitude(self, code: int) -> Fraction:
        """The value of a code that has no sign."""

    @property
    @abstractmethod
    def _top_code(self) -> int:
        """The code of the largest finite value."""

    def _codes(self) -> Iterable[int]:
        """The codes of every magnitude that occurs, with either sign."""
        return range(self._top_code + 1)

    @cached_property
    def _highest(self) -> Fraction:
        return self._magnitude(self._top_code)

    @cached_property
    def _lowest(self) -> Fraction:
        return -self._highest

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the parameters, and none of the cached limits.
        return {field.name: getattr(self, field.name) for field in fields(self)}
