"""How the products of a matrix multiplication are summed."""

from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Any

from .._core.checks import check_bool, check_choice, check_int, quote
from .._core.format import Format
from .._core.listed import ListedFormat
from .._core.text import get_format
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.table import Table
from .dispatch import Unscaled
from .names import display_name
from .options import (
    ROUNDING_MODES,
    STOCHASTIC_MODES,
    check_overflow,
    check_rounding,
    overflow_rules,
)

# A sum can reach five times the period before it wraps, and must be a float64 then.
_WIDEST_WRAPPING = 50
_LONGEST = 2**62
# Of a listed format that is summed in.
_MOST_BITS, _REACH = 52, 900


def _format(name: str, spec: Any, families: Any, wanted: str) -> Format:
    is_torch_dtype = type(spec).__module__ == "torch"
    fmt = get_format(str(spec).removeprefix("torch.") if is_torch_dtype else spec)
    if not isinstance(fmt, families):
        raise ValueError(f"{name} must be {wanted}, got {display_name(fmt)}")
    return fmt


def _arithmetic_format(name: str, spec: Any) -> Format:
    wanted = "a Float, a Fixed or a Posit, or a Codebook or other ListedFormat"
    fmt = _format(name, spec, Unscaled, wanted)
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


def _length(name: str, value: Any) -> int | None:
    return None if value is None else check_int(name, value, 1, _LONGEST)


def _describe(value: Any) -> str:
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
            chunk=_length("chunk", chunk),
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

    __repr__ = _describe


_FLOAT32 = Float(8, 23)


@dataclass(frozen=True, init=False, repr=False)
class TensorCore:
    """Adds `block` products at a time to a running sum.

    Products are exact, and are not normalized: one's exponent is the sum of its operands'. The
    products and the sum are aligned to the largest exponent, truncated to `fraction_bits`, and
    added exactly. That is rounded to `output` in the mode `rounding`, keeping
    `output_fraction_bits`.

    `inputs` is the operands' format, or a pair. With `promote`, each run of that many products is
    summed from zero, and added to a float32 total with rounding to nearest even.
    """

    inputs: tuple[Float, Float] | None
    block: int
    fraction_bits: int
    output: Float
    rounding: str
    output_fraction_bits: int
    promote: int | None

    def __init__(
        self,
        inputs: Any,
        block: int,
        fraction_bits: int,
        output: Any = "float32",
        rounding: str = "toward_zero",
        *,
        output_fraction_bits: int | None = None,
        promote: int | None = None,
    ) -> None:
        output = _within_float32("output", output)
        kept = output.man_bits if output_fraction_bits is None else output_fraction_bits
        deterministic = [mode for mode in ROUNDING_MODES if mode not in STOCHASTIC_MODES]
        vars(self).update(
            inputs=input_pair(inputs),
            # With these limits, a block's exact sum is a float64.
            block=check_int("block", block, 1, 1024),
            fraction_bits=check_int("fraction_bits", fraction_bits, 1, 40),
            output=output,
            rounding=check_choice("tensor core rounding", check_rounding(rounding), deterministic),
            output_fraction_bits=check_int(
                "output_fraction_bits", kept, min(output.man_bits, 1), output.man_bits
            ),
            promote=_length("promote", promote),
        )

    @property
    def fmt(self) -> Float:
        """The format of `c` and of the result."""
        return _FLOAT32 if self.promote else self.output

    @property
    def _sum_format(self) -> Float:
        return replace(self.output, man_bits=self.output_fraction_bits)

    def _taking(self, inputs: Any) -> "TensorCore":
        return replace(self, inputs=inputs)

    __repr__ = _describe


def _within_float32(name: str, spec: Any) -> Any:
    fmt: Any = _format(f"a tensor core's {name}", spec, Float, "a Float")
    inside = fmt.max <= _FLOAT32.max and fmt.smallest_subnormal >= _FLOAT32.smallest_subnormal
    if not (inside and fmt.man_bits <= 23 and fmt.signed and fmt.zero):
        raise ValueError(f"a tensor core's {name} must be signed, with a zero, and fit in float32")
    return fmt


def input_pair(inputs: Any) -> tuple[Float, Float] | None:
    if inputs is None:
        return None
    specs = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(specs) != 2:
        raise ValueError(f"inputs must be a format or a pair of formats, got {quote(inputs)}")
    return _within_float32("input", specs[0]), _within_float32("input", specs[1])
