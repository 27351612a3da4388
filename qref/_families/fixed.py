"""Two's complement fixed point."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cached_property

from .._core.checks import check_bool, check_int
from .._core.computed import ComputedFormat, Neighbours, halfway
from .._core.exact import Exact, dyadic, finite, power_of_two, whole_steps
from .._core.format import HIGHEST_EXPONENT, LOWEST_EXPONENT


@dataclass(frozen=True)
class Fixed(ComputedFormat, name="fixed"):
    """An integer of `width` bits (1 to 53, the sign included) times 2^-frac_bits.

    `frac_bits` may be zero, negative or more than the width. `symmetric` drops the lowest value.
    There is no -0, infinity or NaN.
    """

    width: int
    frac_bits: int = 0
    _: KW_ONLY
    signed: bool = True
    symmetric: bool = False

    def __post_init__(self) -> None:
        check_bool("signed", self.signed)
        check_bool("symmetric", self.symmetric)
        if self.symmetric and not self.signed:
            raise ValueError("symmetric=True needs signed=True")
        width = check_int("width", self.width, 1, 53)
        least, most = width - 1 - HIGHEST_EXPONENT, -LOWEST_EXPONENT
        try:
            frac_bits = check_int("frac_bits", self.frac_bits, least, most)
        except ValueError as error:
            raise ValueError(f"{error}: the values must stay inside float64") from None
        vars(self).update(width=width, frac_bits=frac_bits)

    @property
    def bits(self) -> int:
        return self.width

    @property
    def eps(self) -> float:
        return float(self._step)

    @cached_property
    def _step(self) -> Fraction:
        return power_of_two(-self.frac_bits)

    @property
    def _top_code(self) -> int:
        return (1 << (self.width - self.signed)) - 1

    def _magnitude(self, code: int) -> Fraction:
        return dyadic(code, -self.frac_bits)

    def _codes(self) -> Iterable[int]:
        return range(self._top_code + 1 + self.signed)

    @cached_property
    def _lowest(self) -> Fraction:
        if not self.signed:
            return Fraction(0)
        return -self._highest if self.symmetric else -self._highest - self._step

    @property
    def _overflow_rules(self) -> tuple[str, ...]:
        wrap = () if self.symmetric else ("wrap",)
        return ("standard", "saturate", "saturate_finite", "nan", *wrap, "ignore")

    def _neighbours(self, magnitude: Fraction | float) -> Neighbours:
        code = whole_steps(magnitude, -self.frac_bits)
        return halfway(code, -self.frac_bits, code)

    def _decode(self, code: int) -> Exact | None:
        value = self._magnitude(code if code <= self._top_code else code - (1 << self.width))
        return finite(value) if value >= self._lowest else None

    def _encode(self, value: Exact) -> int:
        return self._twos_complement(value)

    def __str__(self) -> str:
        flags = ",symmetric=true" if self.symmetric else "" if self.signed else ",signed=false"
        return f"fixed({self.width},{self.frac_bits}{flags})"
