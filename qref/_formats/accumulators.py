"""How the products of a matrix multiplication are summed."""

from dataclasses import dataclass, fields
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Any

from .._core.checks import check_bool, check_int
from .._core.format import Format
from .._core.listed import ListedFormat
from .._core.text import get_format
from .._families.fixed import Fixed
from .._families.table import Table
from .dispatch import Unscaled
from .names import display_name, format_text
from .options import (
    check_overflow,
    check_rounding,
    overflow_rules,
)

# A sum can reach five times the period before it wraps, and must be a float64 then.
_WIDEST_WRAPPING = 50
_LONGEST = 2**62
# Of a listed format that is summed in.
_MOST_BITS, _REACH = 52, 900


def checked_format(name: str, spec: Any, families: Any, wanted: str) -> Format:
    is_torch_dtype = type(spec).__module__ == "torch"
    fmt = get_format(str(spec).removeprefix("torch.") if is_torch_dtype else spec)
    if not isinstance(fmt, families):
        raise ValueError(f"{name} must be {wanted}, got {display_name(fmt)}")
    return fmt


def _arithmetic_format(name: str, spec: Any) -> Format:
    wanted = "a Float, a Fixed or a Posit, or a Codebook or other ListedFormat"
    fmt = checked_format(name, spec, Unscaled, wanted)
    if isinstance(fmt, Table):
        raise ValueError(f"{name} must be {wanted}. For a table, write Codebook(table.values())")
    if isinstance(fmt, ListedFormat) and (fault := unsummable(fmt)):
        raise ValueError(f"{name} cannot be {display_name(fmt)}, because {fault}")
    return fmt


@lru_cache(maxsize=64)
def unsummable(fmt: ListedFormat) -> str | None:
    """A sum is held as a float64 whose last bit says that more follow. That rounds as the exact sum
    does if no value or boundary needs that bit."""
    listing = fmt._listing
    for value in listing.points:
        if value and not 2.0**-_REACH <= abs(value) <= 2.0**_REACH:
            return f"{value!r} is outside 2^+-{_REACH}"
        if _significant_bits(value) > _MOST_BITS:
            return f"{value!r} has over {_MOST_BITS} significant bits. Round its values to float32"
    for interval, (lo, hi) in enumerate(pairwise(listing.points)):
        own = (fmt._threshold(interval), listing.boundary(interval))
        given = next((each for each in own if each is not None), None)
        boundary = (Fraction(lo) + Fraction(hi)) / 2 if given is None else given
        if _significant_bits(boundary) > _MOST_BITS:
            return (
                f"the boundary between {lo!r} and {hi!r} has over {_MOST_BITS} significant bits. "
                "Give it thresholds that float32 holds"
            )
    return None


def _significant_bits(number: float | Fraction) -> int:
    numerator = abs(number.as_integer_ratio()[0])
    return numerator.bit_length() - (numerator & -numerator).bit_length() + 1


def checked_length(name: str, value: Any) -> int | None:
    return None if value is None else check_int(name, value, 1, _LONGEST)


def call_repr(value: Any) -> str:
    def plain(x: Any) -> Any:
        return (
            tuple(map(plain, x))
            if isinstance(x, tuple)
            else display_name(x)
            if isinstance(x, Format)
            else x
        )

    parts = (f"{field.name}={plain(getattr(value, field.name))!r}" for field in fields(value))
    return f"{type(value).__name__}({', '.join(parts)})"


def call_text(value: Any) -> str:
    """Text with no spaces that `get_accumulator` reads back. Options at rest are left out."""

    def text(x: Any) -> str:
        if isinstance(x, tuple):
            return f"({','.join(map(text, x))})"
        return format_text(x) if isinstance(x, Format) else str(x).lower()

    given = {field.name: getattr(value, field.name) for field in fields(value)}
    parts = [
        text(x) if name == "fmt" else f"{name}={text(x)}"
        for name, x in given.items()
        if name == "inputs" or not (x is None or x is False or x == "standard")
    ]
    return f"{type(value).__name__.lower()}({','.join(parts)})"


@dataclass(frozen=True, init=False, repr=False)
class Accumulator:
    """Adds products in index order, and rounds each sum once to `fmt`.

    Products are exact, or rounded to `product` in the same mode. With `chunk`, each run of that
    many is summed from zero, and then the runs' sums are. With `exact`, only the total is rounded.
    """

    fmt: Format
    rounding: str
    overflow: str
    product: Format | None
    chunk: int | None
    exact: bool

    def __init__(
        self,
        fmt: Any,
        rounding: str = "nearest_even",
        *,
        overflow: str = "standard",
        product: Any = None,
        chunk: int | None = None,
        exact: bool = False,
    ) -> None:
        fmt = _arithmetic_format("an accumulator's format", fmt)
        check_bool("exact", exact)
        vars(self).update(
            fmt=fmt,
            rounding=check_rounding(rounding),
            overflow=check_overflow(overflow, fmt),
            product=None if product is None else _arithmetic_format("product", product),
            chunk=checked_length("chunk", chunk),
            exact=exact,
        )
        if exact and chunk is not None:
            raise ValueError("exact=True rounds once, so it takes no chunk")
        if overflow == "wrap" and (exact or fmt.bits > _WIDEST_WRAPPING):
            raise ValueError(
                f"an accumulator that wraps has {_WIDEST_WRAPPING} bits at most, and is not exact"
            )
        if overflow == "ignore" and isinstance(fmt, Fixed):
            raise ValueError("a Fixed accumulator cannot ignore overflow. Make it wider")

    @property
    def _product_overflow(self) -> str:
        """The accumulator's rule, where it is one that limits a product."""
        limits = self.overflow not in ("wrap", "ignore")
        applies = self.product is not None and self.overflow in overflow_rules(self.product)
        return self.overflow if limits and applies else "standard"

    __str__ = call_text
    __repr__ = call_repr
