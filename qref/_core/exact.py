"""Exact numbers: a sign and a rational magnitude, or infinity, or NaN."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from numbers import Rational
from typing import Any, Literal, NamedTuple

# An mpf or a Decimal can hold exponents whose powers would fill the memory.
_MAX_MPF_EXPONENT = 1 << 20
_MAX_DECIMAL_PLACES = 100_000


@lru_cache(maxsize=4096)
def power_of_two(exponent: int) -> Fraction:
    return Fraction(1 << exponent) if exponent >= 0 else Fraction(1, 1 << -exponent)


@lru_cache(maxsize=1 << 14)
def dyadic(count: int, exponent: int) -> Fraction:
    """count 2^exponent."""
    return Fraction(count << exponent) if exponent >= 0 else Fraction(count, 1 << -exponent)


def whole_steps(magnitude: Fraction | float, exponent: int) -> int:
    """floor(magnitude / 2^exponent)."""
    n, d = magnitude.as_integer_ratio()
    return n // (d << exponent) if exponent >= 0 else (n << -exponent) // d


def compare(a: Fraction | float, b: Fraction | float) -> int:
    """The sign of a - b. A Fraction's own operators take several times as long."""
    (n, d), (m, e) = a.as_integer_ratio(), b.as_integer_ratio()
    difference = n * e - m * d
    return (difference > 0) - (difference < 0)


class Exact(NamedTuple):
    """The sign stands apart from the magnitude, so that zero has one."""

    negative: bool
    magnitude: Fraction = Fraction(0)
    kind: Literal["finite", "infinite", "nan"] = "finite"

    @property
    def is_nan(self) -> bool:
        return self.kind == "nan"

    @property
    def is_infinite(self) -> bool:
        return self.kind == "infinite"

    @property
    def is_zero(self) -> bool:
        return self.kind == "finite" and not self.magnitude

    @property
    def value(self) -> Fraction:
        """A finite number, with its sign."""
        return -self.magnitude if self.negative else self.magnitude

    def __neg__(self) -> "Exact":
        return self._replace(negative=not self.negative)

    def __float__(self) -> float:
        if self.kind == "nan":
            return math.nan
        n, d = self.magnitude.as_integer_ratio()
        magnitude = math.inf if self.kind == "infinite" else n / d
        return -magnitude if self.negative else magnitude


NAN = Exact(False, kind="nan")


def infinity(negative: bool) -> Exact:
    return Exact(negative, kind="infinite")


def finite(value: Fraction) -> Exact:
    """A rational as an exact number. Zero is +0."""
    return Exact(True, -value) if value.numerator < 0 else Exact(False, value)


def exact(x: Any) -> Exact:
    """Read an int, a float, a Fraction, an mpf or a NumPy scalar, with no rounding."""
    if type(x) is float and math.isfinite(x):
        n, d = x.as_integer_ratio()
        return Exact(math.copysign(1, x) < 0, dyadic(abs(n), 1 - d.bit_length()))
    if isinstance(x, Rational):
        return finite(Fraction(int(x.numerator), int(x.denominator)))
    if hasattr(x, "_mpf_"):
        return _from_mpf(x)
    if getattr(x, "shape", None) == () and hasattr(x, "item"):
        x = x.item()
    if not hasattr(x, "as_integer_ratio"):
        raise TypeError(f"expected an int, a float, a Fraction or an mpf, got {type(x).__name__}")
    if isinstance(x, Decimal):
        _check_decimal(x)
    if x != x:
        return NAN
    if x in (math.inf, -math.inf):
        return infinity(bool(x < 0))
    return Exact(math.copysign(1, x) < 0, abs(Fraction(*x.as_integer_ratio())))


def _check_decimal(x: Decimal) -> None:
    _, digits, exponent = x.as_tuple()
    if (
        isinstance(exponent, int)
        and any(digits)
        and max(len(digits), abs(exponent)) > _MAX_DECIMAL_PLACES
    ):
        raise ValueError(
            f"a Decimal may have {_MAX_DECIMAL_PLACES:,} digits, and an exponent within "
            f"+-{_MAX_DECIMAL_PLACES:,}"
        )


def _from_mpf(x: Any) -> Exact:
    sign, mantissa, exponent, _ = x._mpf_
    if not mantissa:
        return exact(float(x))
    if abs(exponent) > _MAX_MPF_EXPONENT:
        raise ValueError(f"an mpf's binary exponent must be within +-{_MAX_MPF_EXPONENT}")
    return Exact(bool(sign), int(mantissa) * power_of_two(int(exponent)))


def floor_log2(magnitude: Fraction | float) -> int:
    """The e with 2^e <= magnitude < 2^(e+1)."""
    n, d = magnitude.as_integer_ratio()
    estimate = n.bit_length() - d.bit_length()
    reaches = n >= d << estimate if estimate >= 0 else n << -estimate >= d
    return estimate if reaches else estimate - 1


def product(x: Exact, y: Exact) -> Exact:
    if x.is_nan or y.is_nan:
        return NAN
    negative = x.negative != y.negative
    if x.is_infinite or y.is_infinite:
        return NAN if x.is_zero or y.is_zero else infinity(negative)
    (n, d), (m, e) = x.magnitude.as_integer_ratio(), y.magnitude.as_integer_ratio()
    return Exact(negative, Fraction(n * m, d * e)) if n and m else Exact(negative)


def exact_sum(terms: Sequence[Exact], rounding: str) -> Exact:
    infinite_signs = {term.negative for term in terms if term.is_infinite}
    if any(term.is_nan for term in terms) or len(infinite_signs) == 2:
        return NAN
    if infinite_signs:
        return infinity(infinite_signs.pop())
    total = sum((term.value for term in terms), Fraction(0))
    if total:
        return finite(total)
    # Zeros of one sign keep it. Terms that cancel give +0, or -0 when rounding down.
    signs = {term.negative for term in terms}
    return Exact(rounding == "toward_negative" if len(signs) == 2 else True in signs)


def reciprocal(x: Exact) -> Exact:
    if x.is_nan:
        return NAN
    if x.is_infinite:
        return Exact(x.negative)
    return infinity(x.negative) if x.is_zero else Exact(x.negative, 1 / x.magnitude)


def ceil_log2(magnitude: Fraction) -> int:
    return -floor_log2(1 / magnitude)
