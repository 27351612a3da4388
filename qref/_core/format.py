"""What every format tells about itself, and the register of families."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar

from .exact import Exact, finite
from .redefinition import claim, forget

# Every value of every format is a float64: below 2^1024, and a multiple of 2^-1074.
HIGHEST_EXPONENT = 1023
LOWEST_EXPONENT = -1074

MAX_LISTED_BITS = 20

# By the name that starts their text. A class adds itself, as in `class Posit(..., name="posit")`.
FAMILIES: "dict[str, type[Format]]" = {}


@dataclass(frozen=True)
class Format(ABC):
    """A number format: frozen, hashable and picklable. `get_format(str(f)) == f`.

    To define a new family, subclass `ListedFormat`.
    """

    _family: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls._family = claim("family", name, cls, FAMILIES)
            again, FAMILIES[cls._family] = cls._family in FAMILIES, cls
            if again:
                forget()

    @property
    def _is_outdated(self) -> bool:
        """Whether its family has been defined again, so that its text means another format."""
        return FAMILIES.get(self._family or "", Format) not in type(self).__mro__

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
        raise unknown_family(self)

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
        raise unknown_family(self)

    @property
    def _highest(self) -> Fraction:
        raise unknown_family(self)

    @property
    def _lowest(self) -> Fraction:
        raise unknown_family(self)

    @cached_property
    def _ends(self) -> tuple[Exact, Exact]:
        """The highest value and the lowest, so that a sign bit chooses the nearer."""
        return finite(self._highest), finite(self._lowest)

    @property
    def _overflow_rules(self) -> tuple[str, ...]:
        return ("standard", "saturate")

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the parameters, and none of the cached limits.
        return {field.name: getattr(self, field.name) for field in fields(self)}


def unknown_family(fmt: Format) -> TypeError:
    name = type(fmt).__name__
    return TypeError(
        f"{name} is not a family that qref can round to. Define it as "
        f"`class {name}(qref.ListedFormat, name=...)`, or give its values to a Codebook"
    )


def short_name(fmt: Format) -> str:
    """For messages, since a table's text can be very long."""
    text = str(fmt)
    return text if len(text) <= 120 else f"{text[:60]}...{text[-50:]}"
