"""The base of the families that are defined by the value of each code."""

import math
import re
from abc import abstractmethod
from bisect import bisect_right
from dataclasses import MISSING, dataclass, fields
from fractions import Fraction
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, ClassVar, Self

from .checks import check_int, quote
from .exact import Exact, exact
from .format import Format, short_name
from .text import get_format

MAX_BITS = 16

Number = int | float | Fraction


@dataclass(frozen=True)
class ListedFormat(Format):
    """A family of formats of up to 16 bits. Everything else follows from `bits` and `value`.

    A subclass is a frozen dataclass with a name, as in `class Takum(ListedFormat, name="takum")`.
    Its fields are the parameters, and its text is the name and those, as in "takum(8)".
    """

    # False if, as in a posit, only zero rounds to zero.
    underflows_to_zero: ClassVar[bool] = True
    # True if, as in a posit, an infinite input that has no code gives NaN, and does not saturate.
    infinity_gives_nan: ClassVar[bool] = False

    # Whether a stochastic draw chooses the higher value, and not the larger magnitude.
    _draws_upward: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls._family = None  # with its parent's name, its text would parse as the parent
        for field in vars(cls).get("__annotations__", {}):
            if hasattr(ListedFormat, field) and field not in vars(cls):
                raise TypeError(
                    f"every format has its own {field!r}, so give {cls.__name__}'s parameter "
                    "another name"
                )
        super().__init_subclass__(name)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # Otherwise formats with different parameters would be equal, and share a kernel.
        if "__dataclass_fields__" not in vars(cls):
            raise TypeError(f"{cls.__name__} needs the decorator @dataclass(frozen=True)")
        compares = vars(cls)["__dataclass_params__"].eq or "__eq__" in vars(cls)
        if not compares or not all(field.compare and field.init for field in fields(cls)):
            raise TypeError(f"{cls.__name__} must take and compare each of its fields")
        if not cls.__module__.startswith("qref") and cls.__eq__ is not _has_the_same_text:
            # Python takes 0.0 for -0.0 and 2 for 2.0, but `value` may not.
            cls.__eq__ = _has_the_same_text  # type: ignore[method-assign,assignment]
        return object.__new__(cls)

    @abstractmethod
    def value(self, code: int) -> Number | None:
        """What a code from 0 to 2^bits - 1 means: a float64's value, which may be -0.0, infinite
        or NaN. None marks a code that is not in use."""

    def boundary(self, below: int, above: int) -> Number | None:
        """Where rounding to nearest has its tie, between the values of two neighbouring codes.

        None, the default, is halfway.
        """
        return None

    def beyond(self, code: int) -> Number | None:
        """The finite value that an infinity's code takes the place of, as 2^16 is for float16.

        None, the default, is one more step past the last finite value.
        """
        return None

    @property
    def eps(self) -> float:
        """The step above 1, or the nearest step to there. One value alone has none, so 0."""
        values = self._listing.values
        above = min(max(bisect_right(values, 1), 1), len(values) - 1)
        return values[above] - values[max(above - 1, 0)]

    @property
    def has_infinity(self) -> bool:
        return any(self._listing.infinite)

    @property
    def has_nan(self) -> bool:
        return self._listing.code_of(math.nan) is not None

    @property
    def has_negative_zero(self) -> bool:
        return self._listing.has(-0.0)

    @property
    def smallest_normal(self) -> float:
        return self.smallest_subnormal

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value. With none, the smallest magnitude."""
        values = self._listing.values
        if values[-1] > 0:
            return values[bisect_right(values, 0)]
        return next((-value for value in reversed(values) if value), 0.0)

    def values(self) -> list[float]:
        return list(self._listing.values)

    @cached_property
    def _listing(self) -> "Listing":
        return _listing_of(self)

    @cached_property
    def _highest(self) -> Fraction:
        return Fraction(self._listing.values[-1])

    @cached_property
    def _lowest(self) -> Fraction:
        return Fraction(self._listing.values[0])

    @property
    def _overflow_rules(self) -> tuple[str, ...]:
        infinities = sum(self._listing.infinite)
        return ("standard", "saturate", "saturate_finite", "nan")[: 2 + infinities]

    def _threshold(self, interval: int) -> float | None:
        """Takes the place of an interval's boundary, with no tie: an input on it goes down."""
        return None

    def _decode(self, code: int) -> Exact | None:
        value = self._listing.by_code[code]
        return None if value is None else exact(value)

    def _encode(self, value: Exact) -> int:
        code = self._listing.code_of(float(value))
        assert code is not None
        return code

    def __str__(self) -> str:
        arguments = []
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is MISSING and field.default_factory is MISSING and not field.kw_only:
                arguments.append(_text(field.name, value))
            elif value is not None or field.default is not None:
                arguments.append(f"{field.name}={_text(field.name, value)}")
        return f"{self._family}({','.join(arguments)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self).__module__.startswith("qref._"):  # a private file may move
            return get_format, (str(self),)
        return super().__reduce_ex__(protocol)


def _has_the_same_text(fmt: ListedFormat, other: object) -> bool:
    return type(fmt) is type(other) and str(fmt) == str(other)


def _text(name: str, value: object) -> str:
    """Graphs and stored files hold a format as text, so that must parse to the same parameters."""
    if type(value) in (bool, int, float):
        return repr(value).lower()
    if isinstance(value, Format):
        return str(value)
    if isinstance(value, tuple):
        return f"[{','.join([_text(name, each) for each in value])}]"
    if isinstance(value, str) and re.fullmatch("(?!(true|false|inf|nan)$)[a-z_][a-z0-9_]*", value):
        return value
    raise TypeError(
        f"the parameter {name} is {quote(value)}, which format text cannot hold. Use a bool, an "
        "int, a float, a word in lower case, a format, or a tuple of those"
    )


class Listing:
    """A listed format's codes, checked and put in the order of their values.

    `points` are the distinct values in ascending order, with one zero. An infinity is among them as
    its value from `beyond`. Interval i lies between points i and i + 1.
    """

    def __init__(self, fmt: ListedFormat) -> None:
        self._format, name = fmt, short_name(fmt)
        bits = check_int(f"the bits of {name}, a listed format,", fmt.bits, 1, MAX_BITS)
        self.by_code = tuple(self._checked("value", code) for code in range(1 << bits))
        self._boundaries: dict[int, float | None] = {}
        self._codes: dict[str, int] = {}
        for code, value in enumerate(self.by_code):
            if value is not None:
                self._codes.setdefault(value.hex(), code)
        finite = {v or 0.0 for v in self.by_code if v is not None and math.isfinite(v)}
        if not finite:
            raise ValueError(f"{name} has no finite value")
        self.values = tuple(sorted(finite))
        self.infinite = self.has(-math.inf), self.has(math.inf)
        low, high = ([self._beyond(sign)] if self.has(sign * math.inf) else [] for sign in (-1, 1))
        self.points = (*low, *self.values, *high)
        self.draws_upward = fmt._draws_upward or 0 not in finite

    def has(self, value: float) -> bool:
        return value.hex() in self._codes

    def code_of(self, value: float) -> int | None:
        """The lowest, if there are several. Either zero serves for the one that is missing."""
        return self._codes.get((value if value or self.has(value) else -value).hex())

    def ends(self, interval: int) -> tuple[float, float]:
        """The results on either side. Infinities are themselves, and a zero has a sign."""
        lo, hi = self.points[interval : interval + 2]
        if self.infinite[0] and interval == 0:
            lo = -math.inf
        if self.infinite[1] and interval == len(self.points) - 2:
            hi = math.inf
        return lo, hi or -0.0

    def codes(self, interval: int) -> tuple[int, int]:
        below, above = map(self.code_of, self.ends(interval))
        assert below is not None
        assert above is not None
        return below, above

    def boundary(self, interval: int) -> float | None:
        """The family's own, if it has one."""
        if interval not in self._boundaries:
            self._boundaries[interval] = self._boundary(interval)
        return self._boundaries[interval]

    def _boundary(self, interval: int) -> float | None:
        if type(self._format).boundary is ListedFormat.boundary:
            return None
        codes, (lo, hi) = self.codes(interval), self.points[interval : interval + 2]
        boundary = self._checked("boundary", *codes)
        if boundary is not None and not lo < boundary < hi:
            raise ValueError(
                f"{self._call('boundary', *codes)} is {boundary!r}, which is not between {lo!r} "
                f"and {hi!r}"
            )
        return boundary

    def _beyond(self, sign: int) -> float:
        code = self._codes[(sign * math.inf).hex()]
        last, *before = (sign * value for value in self.values[::-sign][:2])
        beyond = self._checked("beyond", code)
        if beyond is None:
            beyond = sign * (max(last, 0) + (last - before[0] if before else abs(last) or 1.0))
        if not max(last, 0) < sign * beyond < math.inf:
            raise ValueError(
                f"{short_name(self._format)} needs a finite float64 past {sign * last!r} for its "
                f"infinity to take the place of, and has {beyond!r}"
            )
        return beyond

    def _checked(self, method: str, *codes: int) -> float | None:
        number = getattr(self._format, method)(*codes)
        if number is None or type(number) is float:
            return number
        if not isinstance(number, Real):
            raise TypeError(f"{self._call(method, *codes)} is {quote(number)}, not a number")
        try:
            if float(number) == number or number != number:
                return float(number)
        except OverflowError:
            pass
        raise ValueError(f"{self._call(method, *codes)} is {quote(number)}, which is not a float64")

    def _call(self, method: str, *codes: int) -> str:
        return f"{short_name(self._format)}.{method}({', '.join(map(str, codes))})"


# Equal formats share one, since 65,536 codes take a noticeable time.
_listing_of = lru_cache(maxsize=64)(Listing)
