"""What every matrix unit has, and the steps that the models share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, Protocol

from ..._core.checks import quote
from ..._core.exact import Exact, floor_log2, power_of_two, product, whole_steps
from ..._core.format import Format
from ..._families.floating import Float
from ..accumulators import checked_format
from ..names import display_name
from ..scaled import Scaled

FLOAT32 = Float(8, 23)
ZERO, ONE = Exact(False), Exact(False, Fraction(1))

Input = Float | Scaled


class Term:
    """The two elements of one product, and the scales of their blocks."""

    __slots__ = ("a", "a_scale", "b", "b_scale", "product")

    def __init__(self, a: Exact, b: Exact, a_scale: Exact = ONE, b_scale: Exact = ONE) -> None:
        self.a, self.b, self.a_scale, self.b_scale = a, b, a_scale, b_scale
        self.product = product(a, b)
        if a_scale is not ONE or b_scale is not ONE:
            self.product = product(self.product, product(a_scale, b_scale))


class Rounder(Protocol):
    def __call__(
        self, x: Exact, fmt: Format, rounding: str = "nearest_even", overflow: str = "standard"
    ) -> Exact: ...


class MatrixUnit(ABC):
    """Hardware that adds `block` products at a time to a running sum. `tensor_core` makes one.

    It is frozen, hashable and picklable, and `get_accumulator(str(unit)) == unit`. `inputs` is the
    pair of the operands' formats. With `promote`, each run of that many products is summed from
    zero, and added to a float32 total with rounding to nearest even.
    """

    inputs: tuple[Input, Input] | None
    output: Float
    block: int
    rounding: str
    promote: int | None

    @property
    def fmt(self) -> Float:
        """The format of `c` and of the result."""
        return FLOAT32 if self.promote else self.output

    @property
    def is_block_scaled(self) -> bool:
        """Whether it multiplies the blocks' scales too, and so takes packed operands."""
        return self.inputs is not None and isinstance(self.inputs[0], Scaled)

    @property
    def elements(self) -> tuple[Float, Float]:
        """The formats of the operands' elements."""
        if self.inputs is None:
            raise ValueError("this tensor core has no `inputs`")
        a, b = self.inputs
        return _element(a), _element(b)

    @abstractmethod
    def _taking(self, inputs: Any) -> "MatrixUnit":
        """The same hardware, for other formats."""

    def _start(self, c: Exact) -> Exact:
        """What the first block sees of c."""
        return c

    @abstractmethod
    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        """c plus `block` terms, as a value of `output`."""

    def _check_promote(self) -> None:
        for fmt in self.inputs or ():
            if isinstance(fmt, Scaled) and (self.promote or 0) % scale_block(fmt):
                raise ValueError(
                    f"promote={self.promote} would cut a block of {display_name(fmt)}. "
                    f"Give a multiple of {fmt.block}"
                )


def _element(fmt: Input) -> Any:
    return fmt.element if isinstance(fmt, Scaled) else fmt


def scale_block(fmt: Scaled) -> int:
    """How many elements share a scale."""
    assert isinstance(fmt.block, int)
    return fmt.block


def within_float32(name: str, spec: Any) -> Any:
    fmt: Any = checked_format(f"a tensor core's {name}", spec, Float, "a Float")
    inside = fmt.max <= FLOAT32.max and fmt.smallest_subnormal >= FLOAT32.smallest_subnormal
    if not (inside and fmt.man_bits <= 23 and fmt.signed and fmt.zero):
        raise ValueError(f"a tensor core's {name} must be signed, with a zero, and fit in float32")
    return fmt


def operand_format(fmt: Format) -> Format:
    """A unit sees elements and scales, and not how the scales were chosen. So all the rules and
    searches for one layout are given as one format, such as mxfp4 or nvfp4."""
    if not isinstance(fmt, Scaled) or fmt._rule._has_zero_point:
        return fmt
    rule = {"e8m0": "floor", "e4m3": "two_level"}.get(display_name(fmt.scale))
    if rule is None or not isinstance(fmt.element, Float) or not isinstance(fmt.block, int):
        return fmt
    return Scaled(fmt.element, fmt.block, scale=fmt.scale, rule=rule)


def format_pair(inputs: Any) -> tuple[Any, Any]:
    specs = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(specs) != 2:
        raise ValueError(f"inputs must be a format or a pair of formats, got {quote(inputs)}")
    a, b = (operand_format(checked_format("an input", spec, Format, "a format")) for spec in specs)
    return a, b


def exponent(x: Exact, fmt: Format) -> int:
    """floor(log2 |x|). A subnormal, or a zero, has that of the format's smallest normal."""
    lowest = floor_log2(fmt.smallest_normal)
    return max(floor_log2(x.magnitude), lowest) if x.magnitude else lowest


def truncated_sum(addends: Iterable[Exact], place: int) -> Fraction:
    """Of finite numbers, each cut toward zero to a multiple of 2^place."""
    steps = (whole_steps(x.magnitude, place) * (-1 if x.negative else 1) for x in addends)
    return sum(steps) * power_of_two(place)


def floored(value: Fraction, place: int) -> Fraction:
    """To a multiple of 2^place, toward minus infinity."""
    return math.floor(value / power_of_two(place)) * power_of_two(place)


def is_below_normal(x: Exact, fmt: Format) -> bool:
    return x.kind == "finite" and x.magnitude < fmt.smallest_normal


def all_finite(numbers: Sequence[Exact]) -> bool:
    return all(x.kind == "finite" for x in numbers)
