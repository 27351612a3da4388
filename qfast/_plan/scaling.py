"""The constants of a `Scaling`, which csrc/core/constants.h describes in the same order."""

from enum import IntEnum
from typing import NamedTuple

from qref._formats import POWER_OF_TWO_RULES, Float, Format, Posit, Scaled, Table

from .dtypes import FLOAT64, DType, Dyadic
from .extent import extent_of
from .rounding import Options

Rule = IntEnum("Rule", "none given power_of_two absmax two_level two_level_torchao", start=0)


class Scaling(NamedTuple):
    rule: Rule
    single: bool
    guarded: bool
    largest: int
    element_max: int = 0
    reach: int = 0
    least: int = 0
    carry: int = 0
    emax: int = 0
    lowest_field: int = 0
    highest_field: int = 0


def exponent_range(scale: Format) -> tuple[int, int]:
    """Of a power-of-two scale. It and its reciprocal are both normal float64s."""
    extent, widest = extent_of(scale), FLOAT64.bias - 1
    return max(extent.smallest, -widest), min(extent.limits[0].scale, widest)


def scaling_for(
    options: Options, given: bool, working: DType, precision: DType, writes_codes: bool
) -> Scaling:
    fmt = options.fmt
    if not isinstance(fmt, Scaled):
        rule = Rule.given if given else Rule.none
        return Scaling(rule, precision != working, False, working.infinity)

    def pattern(magnitude: Dyadic) -> int:
        return working.pattern(precision.nearest(magnitude))

    exact = fmt.rule in POWER_OF_TWO_RULES
    element_max, scale = extent_of(fmt.element).limits[0], extent_of(fmt.scale)
    scale_max = scale.limits[0]
    least = scale.smallest
    if fmt.rule == "two_level_torchao" and isinstance(fmt.scale, Float):
        least = scale.quantum + fmt.scale.man_bits
    lowest, highest = exponent_range(fmt.scale)
    # An element that would notice a quotient overflowing or underflowing, or that must have a code.
    guarded = (
        isinstance(fmt.element, Posit)
        or fmt.rule == "two_level_torchao"
        or writes_codes
        or (exact and isinstance(fmt.element, Table))
        or (exact and options.rounding in ("toward_positive", "toward_negative", "to_odd"))
    )
    return Scaling(
        Rule.power_of_two if exact else Rule[fmt.rule],
        precision != working,
        guarded,
        working.pattern(precision.max),
        pattern(element_max),
        pattern(
            Dyadic(element_max.steps * scale_max.steps, element_max.exponent + scale_max.exponent)
        ),
        pattern(Dyadic(1, max(least, precision.quantum))),
        _carry(fmt, working),
        element_max.scale,
        lowest + working.bias,
        highest + working.bias,
    )


def _carry(fmt: Scaled, working: DType) -> int:
    """What takes amax into the next binade exactly when the rule chooses the next exponent."""
    mantissa = (1 << working.man_bits) - 1
    if fmt.rule == "rceil":
        return mantissa & ~working.pattern(extent_of(fmt.element).limits[0])
    if fmt.rule == "even" and isinstance(fmt.element, Float):
        return 1 << working.man_bits >> (fmt.element.man_bits + 1)
    return mantissa if fmt.rule == "ceil" else 0
