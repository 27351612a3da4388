"""Functions with irrational results, correctly rounded.

A rational result is rounded as it stands. Any other lies on no rounding boundary, so it is
enclosed ever more tightly until both ends of the enclosure round alike.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Unpack

from .._core.exact import NAN, Exact, finite, infinity, power_of_two
from .._formats import Format, ListedFormat, family_of
from .._rounding.listed import round_listed
from .._rounding.modes import Draw, round_unbounded
from .._rounding.request import Keywords, Request
from .arithmetic import as_operands

# Bounds on a result, from a working precision in bits.
Enclosure = Callable[[int], tuple[Fraction, Fraction]]

# exp(FAR) is above 2^FAR. No format reaches that, and none can tell a distance below 2^-FAR from
# another, even with 32 random bits. Beyond FAR, those powers of two stand in for true results.
_FAR = 1200
_TINY = power_of_two(-_FAR)

_MAX_PRECISION = 1 << 14

# Wrapping needs every integer bit of a result, however large.
_MAX_WRAPPED_EXP = 1 << 16


def sqrt(
    x: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The square root, correctly rounded. sqrt(-0) is -0, and below that it is NaN."""
    return _rounded(Request(fmt, rounding, **options), _sqrt, x)


def exp(
    x: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """e^x, correctly rounded. With `overflow="wrap"`, x may be 65536 at most."""
    request = Request(fmt, rounding, **options)
    return _rounded(request, lambda value: _exp(value, request.overflow == "wrap"), x)


def log(
    x: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The natural logarithm, correctly rounded. log(0) is -infinity, and below that it is NaN."""
    return _rounded(Request(fmt, rounding, **options), _log, x)


def tanh(
    x: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The hyperbolic tangent, correctly rounded. A zero keeps its sign."""
    return _rounded(Request(fmt, rounding, **options), _tanh, x)


def _rounded(request: Request, function: Callable[[Exact], Exact | Enclosure], x: Any) -> Any:
    def element(draw: Draw, number: Exact) -> Exact:
        (operand,) = as_operands([number], request.fmt)
        result = NAN if operand.is_nan else function(operand)
        return result if isinstance(result, Exact) else _close_enough(result, request, draw)

    return request.evaluate(element, [x], request.round_and_store)


def _close_enough(enclosure: Enclosure, request: Request, draw: Draw) -> Exact:
    """A rational that rounds as the enclosed number does. Rounding is monotonic."""
    fmt, precision = family_of(request.fmt), 128

    def rounded(x: Exact) -> Exact:
        if isinstance(fmt, ListedFormat):
            return round_listed(x, fmt, request.rounding, request.overflow, draw)
        # Wrapping is not monotonic, so the ends are compared before any overflow rule.
        return round_unbounded(x, fmt, request.rounding, draw)

    while True:
        low, high = map(finite, enclosure(precision))
        if rounded(low) == rounded(high) and (
            not request.flags
            or request.rounding_flags(low, draw) == request.rounding_flags(high, draw)
        ):
            return low
        if precision >= _MAX_PRECISION + 2 * math.floor(high.magnitude).bit_length():
            raise ValueError(
                f"this result is so near a rounding boundary that {_MAX_PRECISION} bits do not "
                "tell its side"
            )
        precision *= 2


def _sqrt(x: Exact) -> Exact | Enclosure:
    if x.negative and not x.is_zero:
        return NAN
    if x.is_zero or x.is_infinite:
        return x
    # sqrt(n / d) = sqrt(n d) / d
    product, denominator = x.magnitude.numerator * x.magnitude.denominator, x.magnitude.denominator
    if math.isqrt(product) ** 2 == product:
        return finite(Fraction(math.isqrt(product), denominator))

    def enclosure(precision: int) -> tuple[Fraction, Fraction]:
        root, scale = math.isqrt(product << 2 * precision), denominator << precision
        return Fraction(root, scale), Fraction(root + 1, scale)

    return enclosure


def _exp(x: Exact, wraps: bool) -> Exact | Enclosure:
    if x.is_infinite:
        return Exact(False) if x.negative else x
    if x.is_zero:
        return finite(Fraction(1))
    if x.magnitude < _TINY:
        return finite(1 - _TINY if x.negative else 1 + _TINY)
    if x.value < -_FAR:
        return finite(_TINY)
    if x.value > _FAR and not wraps:
        return finite(power_of_two(_FAR))
    if x.value > _MAX_WRAPPED_EXP:
        raise ValueError(f"exp with overflow='wrap' takes arguments up to {_MAX_WRAPPED_EXP}")
    return lambda precision: _enclose("exp", x.value, precision)


def _log(x: Exact) -> Exact | Enclosure:
    if x.is_zero:
        return infinity(True)
    if x.negative:
        return NAN
    if x.is_infinite:
        return x
    if x.magnitude == 1:
        return Exact(False)
    if abs(x.magnitude - 1) < _TINY:
        return Exact(x.magnitude < 1, _TINY)
    return lambda precision: _enclose("log", x.value, precision)


def _tanh(x: Exact) -> Exact | Enclosure:
    if x.is_zero:
        return x
    if x.is_infinite:
        return Exact(x.negative, Fraction(1))
    if x.magnitude > _FAR:
        return Exact(x.negative, 1 - _TINY)
    if x.magnitude < _TINY:
        return Exact(x.negative, _TINY)

    def enclosure(precision: int) -> tuple[Fraction, Fraction]:
        low, high = _enclose("exp", 2 * x.value, precision)
        return (low - 1) / (low + 1), (high - 1) / (high + 1)

    return enclosure


def _enclose(function: str, x: Fraction, precision: int) -> tuple[Fraction, Fraction]:
    """Bounds on an increasing function of mpmath's, with no use of its global precision."""
    from mpmath import libmp  # slow to import, and needed by nothing else

    def bound(direction: str) -> Fraction:
        argument = libmp.from_rational(x.numerator, x.denominator, precision, direction)
        result = getattr(libmp, f"mpf_{function}")(argument, precision, direction)
        return Fraction(*map(int, libmp.to_rational(result)))

    low, high = bound(libmp.round_floor), bound(libmp.round_ceiling)
    # mpmath does not promise its last bits, so the bounds give up sixteen of them.
    slack = power_of_two(16 - precision)
    return low - abs(low) * slack, high + abs(high) * slack
