"""Posits, after the 2022 Posit Standard, with any `es`."""

from dataclasses import dataclass
from fractions import Fraction

from .._core.checks import check_int
from .._core.computed import ComputedFormat, Neighbours
from .._core.exact import NAN, Exact, dyadic, finite, floor_log2, whole_steps


def posit_magnitude(code: int, width: int, es: int) -> Fraction:
    """The value of a posit whose sign bit is clear."""
    return dyadic(*_steps(code, width, es)) if code else Fraction(0)


def _steps(code: int, width: int, es: int) -> tuple[int, int]:
    """A positive posit's significand as an integer, and the exponent of its last bit."""
    # The regime is a run of equal bits, ended by the opposite bit or by the end of the code.
    ones = code >> (width - 2)
    after_run = (code ^ ((1 << (width - 1)) - 1) if ones else code).bit_length()
    run, left = width - 1 - after_run, max(after_run - 1, 0)
    regime = run - 1 if ones else -run
    # Exponent bits that fall off the end are zero.
    rest, fraction_bits = code % (1 << left) << max(es - left, 0), max(left - es, 0)
    exponent, fraction = divmod(rest, 1 << fraction_bits)
    return (1 << fraction_bits) + fraction, (regime << es) + exponent - fraction_bits


@dataclass(frozen=True)
class Posit(ComputedFormat, name="posit"):
    """A posit of `width` bits (2 to 32) with up to `es` exponent bits (0 to 4).

    There is one zero and no infinity. NaR is shown as NaN.
    """

    width: int
    es: int = 2

    def __post_init__(self) -> None:
        vars(self).update(
            width=check_int("width", self.width, 2, 32), es=check_int("es", self.es, 0, 4)
        )

    @property
    def bits(self) -> int:
        return self.width

    @property
    def eps(self) -> float:
        # Two bits hold nothing above 1, so take the step that one more bit would give.
        width = max(self.width, 3)
        one = 1 << (width - 2)
        return float(posit_magnitude(one + 1, width, self.es) - 1)

    @property
    def has_nan(self) -> bool:
        return True

    @property
    def _top_code(self) -> int:
        return (1 << (self.width - 1)) - 1

    def _magnitude(self, code: int) -> Fraction:
        return posit_magnitude(code, self.width, self.es)

    def _neighbours(self, magnitude: Fraction | float) -> Neighbours:
        if not magnitude:
            return self._only(code=0)
        # maxpos is 2^reach, and minpos is 2^-reach.
        scale, reach = floor_log2(magnitude), (self.width - 2) << self.es
        if scale < -reach:
            return self._only(code=1)
        if scale >= reach:
            return self._only(self._top_code)
        # Write the magnitude with more than enough fraction bits, and keep the bits that fit.
        regime, exponent = divmod(scale, 1 << self.es)
        regime_bits = "1" * (regime + 1) + "0" if regime >= 0 else "0" * -regime + "1"
        fraction = whole_steps(magnitude, scale - self.width) - (1 << self.width)
        longer = (int(regime_bits, 2) << self.es | exponent) << self.width | fraction
        code = longer >> (len(regime_bits) + self.es + 1)
        # The boundary is the posit, one bit wider, that lies between the two.
        points = [_steps(2 * code + i, self.width + 1, self.es) for i in range(3)]
        unit = points[0][1] - self.width  # below the last bit of each
        lo, boundary, hi = [steps << (last - unit) for steps, last in points]
        return Neighbours(lo, hi, boundary, unit, code)

    def _decode(self, code: int) -> Exact:
        if code <= self._top_code:
            return finite(self._magnitude(code))
        if code == self._top_code + 1:
            return NAN
        return finite(-self._magnitude((1 << self.width) - code))  # two's complement

    def _encode(self, value: Exact) -> int:
        return self._top_code + 1 if value.is_nan else self._twos_complement(value)

    def __str__(self) -> str:
        return f"posit({self.width},{self.es})"
