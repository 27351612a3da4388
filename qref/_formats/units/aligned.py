"""The tensor cores of NVIDIA's GPUs, after the measurements of Khattak and Mikaitis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from ..._core.checks import check_choice, check_int
from ..._core.exact import Exact, exact_sum, finite
from ..._families.floating import Float
from ..accumulators import call_repr, call_text, checked_length
from ..names import display_name
from ..options import ROUNDING_MODES, STOCHASTIC_MODES, check_rounding
from ..scaled import Scaled
from .base import (
    ZERO,
    Input,
    MatrixUnit,
    Rounder,
    Term,
    all_finite,
    exponent,
    format_pair,
    truncated_sum,
    within_float32,
)
from .presets import FP8, Preset, add_preset


@dataclass(frozen=True, init=False, repr=False)
class TensorCore(MatrixUnit):
    """Adds `block` products at a time to a running sum.

    Products are exact, and are not normalized: one's exponent is the sum of its operands'. The
    products and the sum are aligned to the largest exponent, or to `min_exponent` if that is
    larger, truncated to `fraction_bits`, and added exactly. That is rounded to `output` in the mode
    `rounding`, keeping `output_fraction_bits`. A result past the range is infinite in every mode,
    and a zero is +0.

    `inputs` is the operands' format, or a pair. If they are MX formats, the exponents of both
    scales are added to each product's. With `promote`, each run of that many products is summed
    from zero, and added to a float32 total with rounding to nearest even.
    """

    inputs: tuple[Input, Input] | None
    block: int
    fraction_bits: int
    output: Float
    rounding: str
    output_fraction_bits: int
    promote: int | None
    min_exponent: int | None = None  # a pickle from version 0.1.0 has none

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
        min_exponent: int | None = None,
    ) -> None:
        output = within_float32("output", output)
        kept = output.man_bits if output_fraction_bits is None else output_fraction_bits
        deterministic = [mode for mode in ROUNDING_MODES if mode not in STOCHASTIC_MODES]
        if min_exponent is not None:
            min_exponent = check_int("min_exponent", min_exponent, -300, 127)
        # With the limits on these two, a block's exact sum is a float64.
        block = check_int("block", block, 1, 1024)
        fraction_bits = check_int("fraction_bits", fraction_bits, 1, 40)
        vars(self).update(
            inputs=None if inputs is None else _checked_inputs(inputs, block),
            block=block,
            fraction_bits=fraction_bits,
            output=output,
            rounding=check_choice("tensor core rounding", check_rounding(rounding), deterministic),
            output_fraction_bits=check_int(
                "output_fraction_bits", kept, min(output.man_bits, 1), output.man_bits
            ),
            promote=checked_length("promote", promote),
            min_exponent=min_exponent,
        )
        self._check_promote()

    @property
    def _sum_format(self) -> Float:
        return replace(self.output, man_bits=self.output_fraction_bits)

    def _taking(self, inputs: Any) -> "TensorCore":
        return replace(self, inputs=inputs)

    def _add_block(self, terms: Sequence[Term], c: Exact, rounded: Rounder) -> Exact:
        addends = [c, *(term.product for term in terms)]
        if not all_finite(addends):
            return rounded(exact_sum(addends, "nearest_even"), self._sum_format)
        # Zeros take no part.
        exponents = [self._exponent(term) for term in terms if not term.product.is_zero]
        exponents += [] if c.is_zero else [exponent(c, self.output)]
        exponents += [] if self.min_exponent is None else [self.min_exponent]
        place = max(exponents, default=0) - self.fraction_bits
        total = truncated_sum(addends, place)
        return rounded_sum(total, self._sum_format, self.rounding, rounded)

    def _exponent(self, term: Term) -> int:
        assert self.inputs
        a, b = self.inputs
        scales = 0
        if isinstance(a, Scaled) and isinstance(b, Scaled):
            scales = exponent(term.a_scale, a.scale) + exponent(term.b_scale, b.scale)
        return exponent(term.a, a) + exponent(term.b, b) + scales

    __str__ = call_text

    def __repr__(self) -> str:
        return call_repr(self).replace(", min_exponent=None", "")


def rounded_sum(total: Fraction, fmt: Float, rounding: str, rounded: Rounder) -> Exact:
    """Rounded as if the range had no end, and only then checked for overflow."""
    result = rounded(rounded(finite(total), fmt, rounding, "ignore"), fmt)
    return ZERO if result.is_zero else result


def _checked_inputs(inputs: Any, block: int) -> tuple[Input, Input]:
    a, b = pair = format_pair(inputs)
    if isinstance(a, Scaled) != isinstance(b, Scaled):
        raise ValueError(
            "a tensor core's inputs are both scaled or both not, "
            f"got {display_name(a)} and {display_name(b)}"
        )
    for fmt in pair:
        within_float32("input", fmt.element if isinstance(fmt, Scaled) else fmt)
        if isinstance(fmt, Scaled) and not (
            display_name(fmt.scale) == "e8m0"
            and not fmt._rule._has_zero_point
            and isinstance(fmt.block, int)
            and fmt.block % block == 0
        ):
            raise ValueError(
                f"a TensorCore's scaled input needs an e8m0 scale for each multiple of {block} "
                f"elements, got {display_name(fmt)}"
            )
    return pair


def _lowest_exponent(fmt: Input) -> int:
    return exponent(ZERO, fmt) + (exponent(ZERO, fmt.scale) if isinstance(fmt, Scaled) else 0)


def _add_cores(
    gpus: tuple[str, ...],
    floors: dict[str, int],
    formats: tuple[str, ...],
    block: int,
    fraction_bits: int,
    outputs: tuple[str, ...] = ("float32",),
) -> None:
    def make(pair: tuple[Input, Input], output: str, promote: int | None) -> TensorCore:
        floor = floors.get(output)
        if floor is not None and floor <= sum(map(_lowest_exponent, pair)):
            floor = None  # no product is below it
        half = output == "float16"
        return TensorCore(
            pair,
            block,
            fraction_bits,
            output,
            "nearest_even" if half else "toward_zero",
            output_fraction_bits=None if half else min(fraction_bits, 23),
            promote=promote,
            min_exponent=floor,
        )

    add_preset(gpus, Preset(formats, make, outputs))


_BOTH = ("float32", "float16")
_AMPERE_FLOORS = {"float32": -132, "float16": -20}
_HOPPER_FLOORS = {"float32": -133, "float16": -21}
_AMPERE = ("a100", "a2", "ada", "l40s")
_HOPPER = ("h100", "h200", "b200")
_MX = ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4")

_add_cores(("v100",), {"float16": -19}, ("float16",), 4, 23, _BOTH)
_add_cores(_AMPERE, _AMPERE_FLOORS, ("float16",), 8, 24, _BOTH)
_add_cores(_AMPERE, _AMPERE_FLOORS, ("bfloat16",), 8, 24)
_add_cores(_AMPERE, _AMPERE_FLOORS, ("tf32",), 4, 24)
_add_cores(("ada", "l40s"), _AMPERE_FLOORS, FP8, 16, 13, _BOTH)
_add_cores(_HOPPER, _HOPPER_FLOORS, ("float16",), 16, 25, _BOTH)
_add_cores(_HOPPER, _HOPPER_FLOORS, ("bfloat16",), 16, 25)
_add_cores(_HOPPER, _HOPPER_FLOORS, ("tf32",), 8, 25)
_add_cores(("h100", "h200"), _HOPPER_FLOORS, FP8, 32, 13, _BOTH)
_add_cores(("b200",), _HOPPER_FLOORS, (*FP8, "e2m3", "e3m2", "e2m1"), 32, 25, _BOTH)
_add_cores(("b200",), _HOPPER_FLOORS, _MX, 32, 25)
