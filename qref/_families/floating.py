"""Binary floating point."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from .._core.checks import check_bool, check_choice, check_int, quote
from .._core.computed import ComputedFormat, Neighbours, halfway
from .._core.exact import NAN, Exact, dyadic, floor_log2, infinity, power_of_two, whole_steps
from .._core.format import HIGHEST_EXPONENT, LOWEST_EXPONENT

SPECIALS = ("ieee", "fn", "none", "fnuz", "p3109")
FLUSHING = ("flush", "flush_after")

# These keep NaN in the code of -0, when there is a sign bit.
_NAN_FOR_NEGATIVE_ZERO = ("fnuz", "p3109")


@dataclass(frozen=True, init=False)
class Float(ComputedFormat, name="float"):
    """A sign bit, `exp_bits` of exponent (1 to 11) and `man_bits` of stored mantissa (0 to 52).

    ==========  ============  ============  ===  ============
    specials    infinity      NaN           -0   default bias
    ==========  ============  ============  ===  ============
    ``ieee``    top exponent  top exponent  yes  2^(e-1) - 1
    ``fn``      no            top code      yes  2^(e-1) - 1
    ``none``    no            no            yes  2^(e-1) - 1
    ``fnuz``    no            the -0 code   no   2^(e-1)
    ``p3109``   top code      the -0 code   no   2^(e-1)
    ==========  ============  ============  ===  ============

    With `subnormals=False`, zero and the smallest normal are neighbours. With "flush", an exact
    result below the smallest normal is zero in every mode. With "flush_after", that holds for a
    result that is still below it once rounded with no lower limit on the exponent.

    With `zero=False` the lowest exponent is a normal one, so there are no subnormals. With
    `signed=False` there is no -0 code: NaN takes the top code, and a P3109 infinity the one below.
    """

    exp_bits: int
    man_bits: int
    bias: int
    specials: str
    subnormals: bool | str
    signed: bool
    zero: bool

    def __init__(
        self,
        exp_bits: int,
        man_bits: int,
        *,
        bias: int | None = None,
        specials: str = "ieee",
        subnormals: bool | str = True,
        signed: bool = True,
        zero: bool = True,
    ) -> None:
        check_bool("signed", signed)
        check_bool("zero", zero)
        if not (isinstance(subnormals, bool | str) and subnormals in (True, False, *FLUSHING)):
            raise TypeError(
                "subnormals must be True or False, 'flush' or 'flush_after', got "
                f"{quote(subnormals)}"
            )
        if subnormals in FLUSHING and not zero:
            raise ValueError(f"subnormals={subnormals!r} flushes to zero, so it needs zero=True")
        vars(self).update(
            exp_bits=check_int("exp_bits", exp_bits, 1, 11),
            man_bits=check_int("man_bits", man_bits, 0, 52),
            specials=check_choice("specials", specials, SPECIALS),
            subnormals=zero and subnormals,
            signed=signed,
            zero=zero,
        )
        self._check_room()
        vars(self)["bias"] = self._check_bias(self._default_bias if bias is None else bias)

    def _check_room(self) -> None:
        if self.specials == "ieee" and self.man_bits == 0:
            raise ValueError(
                "specials='ieee' has no room for NaN with man_bits=0. "
                "Add a mantissa bit, or choose other specials, such as 'fn'"
            )
        if self._nan_is_sign_bit and not self.zero:
            raise ValueError(
                f"specials={self.specials!r} has no room for NaN with zero=False, "
                "since there is no -0 code to hold it"
            )
        if self._top_code < self._first_positive_code:
            raise ValueError(
                f"specials={self.specials!r} leaves no room for a positive value with "
                f"exp_bits={self.exp_bits}, man_bits={self.man_bits} and "
                f"subnormals={self.subnormals}"
            )

    def _check_bias(self, bias: int) -> int:
        # A top code that is subnormal lies below the first normal binade, as exponent field 0 says.
        least = (self._top_code >> self.man_bits) - HIGHEST_EXPONENT
        most = int(self.zero) - self.man_bits - LOWEST_EXPONENT
        try:
            return check_int("bias", bias, least, most)
        except ValueError as error:
            raise ValueError(f"{error}: the values must stay inside float64") from None

    @property
    def bits(self) -> int:
        return self.signed + self.exp_bits + self.man_bits

    @property
    def eps(self) -> float:
        return float(power_of_two(-self.man_bits))

    @property
    def has_infinity(self) -> bool:
        return self.specials in ("ieee", "p3109")

    @property
    def has_nan(self) -> bool:
        return self.specials != "none"

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.zero and not self._nan_is_sign_bit

    @property
    def smallest_normal(self) -> float:
        # A format of subnormals alone may end just below 2^1024, which no float holds.
        if self._min_exponent > HIGHEST_EXPONENT:
            return float("inf")
        return float(power_of_two(self._min_exponent))

    @property
    def smallest_subnormal(self) -> float:
        return float(self._magnitude(self._first_positive_code))

    @property
    def _default_bias(self) -> int:
        half: int = 2 ** (self.exp_bits - 1)
        return half if self.specials in _NAN_FOR_NEGATIVE_ZERO else half - 1

    @property
    def _nan_is_sign_bit(self) -> bool:
        return self.signed and self.specials in _NAN_FOR_NEGATIVE_ZERO

    @cached_property
    def _min_exponent(self) -> int:
        """The exponent of the smallest normal."""
        return (1 if self.zero else 0) - self.bias

    @property
    def _first_positive_code(self) -> int:
        if not self.zero:
            return 0
        return 1 if self.subnormals is True else 1 << self.man_bits

    @property
    def _top_code(self) -> int:
        if self.specials == "ieee":
            reserved = 1 << self.man_bits
        else:
            reserved = self.has_infinity + (self.has_nan and not self._nan_is_sign_bit)
        return (1 << (self.exp_bits + self.man_bits)) - 1 - reserved

    def _magnitude(self, code: int) -> Fraction:
        exponent, mantissa = divmod(code, 1 << self.man_bits)
        if exponent > 0 or not self.zero:
            significand = (1 << self.man_bits) + mantissa
            return dyadic(significand, exponent - self.bias - self.man_bits)
        if self.subnormals is True:
            return dyadic(mantissa, self._min_exponent - self.man_bits)
        return Fraction(0)

    @cached_property
    def _lowest(self) -> Fraction:
        return -self._highest if self.signed else self._magnitude(0)

    @property
    def _overflow_rules(self) -> tuple[str, ...]:
        return ("standard", "saturate", "saturate_finite", "nan", "ignore")

    @property
    def _follows_p3109(self) -> bool:
        """Its finite unsigned formats are those with "fnuz"."""
        return self.zero and (
            self.specials == "p3109" or (self.specials, self.signed) == ("fnuz", False)
        )

    def _neighbours(self, magnitude: Fraction | float) -> Neighbours:
        if magnitude and (binade := floor_log2(magnitude)) >= self._min_exponent:
            exponent = binade
        elif self.subnormals is True:
            exponent = self._min_exponent
        elif self.subnormals == "flush_after" and magnitude >= self._last_to_flush:
            exponent = self._min_exponent - 1  # the overflow step flushes this lo
        elif self.zero and not self.subnormals:
            return halfway(0, self._min_exponent, 0)
        else:
            return self._only(code=0)
        significand = whole_steps(magnitude, exponent - self.man_bits)
        # A normal significand's leading bit adds the last 1 to the exponent field.
        code = ((exponent + self.bias - 1) << self.man_bits) + significand
        return halfway(significand, exponent - self.man_bits, code)

    def _plainly_holds(self, x: Exact) -> bool:
        """A quick test, which misses zero, subnormals and large integers."""
        n, d = x.magnitude.as_integer_ratio()
        short = 0 < n < 2 << self.man_bits and d.bit_count() == 1
        return short and self._min_exponent <= n.bit_length() - d.bit_length() < self.bias

    @cached_property
    def _last_to_flush(self) -> Fraction:
        """The value below the smallest normal, if the exponent had no lower limit."""
        return power_of_two(self._min_exponent) * (1 - power_of_two(-self.man_bits - 1))

    def _decode(self, code: int) -> Exact:
        sign, code = divmod(code, 1 << (self.exp_bits + self.man_bits))
        if self._nan_is_sign_bit and (sign, code) == (1, 0):
            return NAN
        if code <= self._top_code:
            magnitude = self._magnitude(code)
            return Exact(sign == 1 and (magnitude != 0 or self.has_negative_zero), magnitude)
        return infinity(sign == 1) if code == self._top_code + 1 and self.has_infinity else NAN

    def _encode(self, value: Exact) -> int:
        sign_bit = 1 << (self.exp_bits + self.man_bits)
        if not value.is_nan:
            code = (
                self._top_code + 1 if value.is_infinite else self._neighbours(value.magnitude).code
            )
            return code | sign_bit * value.negative
        if self.specials == "ieee":
            return self._top_code + 1 + (1 << (self.man_bits - 1))
        return sign_bit if self._nan_is_sign_bit else sign_bit - 1

    def __str__(self) -> str:
        arguments = [f"{self.exp_bits},{self.man_bits}"]
        if self.bias != self._default_bias:
            arguments.append(f"bias={self.bias}")
        if self.specials != "ieee":
            arguments.append(f"specials={self.specials}")
        if self.zero and self.subnormals is not True:
            arguments.append(f"subnormals={self.subnormals or 'false'}")
        if not self.signed:
            arguments.append("signed=false")
        if not self.zero:
            arguments.append("zero=false")
        return f"float({','.join(arguments)})"
