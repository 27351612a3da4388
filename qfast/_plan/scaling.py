"""The constants of a `Scaling`, which csrc/core/constants.h describes in the same order."""

from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from qref._formats import RULES, Float, Format, ListedFormat, Posit, Scaled
from qref._formats import Rule as DefinedRule

from .dtypes import FLOAT32, FLOAT64, DType, Dyadic
from .extent import extent_of
from .rounding import Options

Rule = IntEnum("Rule", "none given power_of_two absmax minmax two_level two_level_torchao", start=0)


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
    element_min: int = 0
    code_parity: int = 0


class Trials(NamedTuple):
    """Of a search. The multipliers' patterns follow the plan, each in a word of 64 bits."""

    length: int = 0
    single: bool = False
    largest: int = 0
    least_normal: int = 0


_KERNELS = {
    **dict.fromkeys(("floor", "ceil", "even", "rceil"), Rule.power_of_two),
    **dict.fromkeys(("absmax", "symmetric"), Rule.absmax),
    **dict.fromkeys(("two_level", "two_level_headroom"), Rule.two_level),
    **{rule.name: rule for rule in (Rule.minmax, Rule.two_level_torchao)},
}


def rules_with_kernels() -> list[str]:
    """The built-in ones, and each `ScaleRule` that has a `kernel` method."""
    return [
        name
        for name, rule in RULES.items()
        if name in _KERNELS
        or not (type(rule).kernel is DefinedRule.kernel or rule._is_exact or rule._has_tensor_scale)
    ]


def kernel_rule(fmt: Scaled) -> Rule:
    """It is `given` for a rule whose own `kernel` method finds the scales."""
    if fmt.rule not in rules_with_kernels():
        raise ValueError(
            f"qfast has no kernel for the rule {fmt.rule!r}. qref.quantize can run it. For qfast, "
            f"{type(fmt._rule).__name__} must be a ScaleRule with a `kernel` method"
        )
    return _KERNELS.get(fmt.rule, Rule.given)


def exponent_range(scale: Format) -> tuple[int, int]:
    """Of a power-of-two scale. It and its reciprocal are both normal float64s."""
    extent, widest = extent_of(scale), FLOAT64.bias - 1
    lowest, highest = extent.smallest, extent.limits[0].scale
    if isinstance(scale, ListedFormat):
        positive = (Dyadic.of(value) for value in scale.values() if value > 0)
        powers = [m.scale for m in positive if m.steps.bit_count() == 1] or [0]
        lowest, highest = powers[0], powers[-1]
    return max(lowest, -widest), min(highest, widest)


def least_scale(fmt: Scaled, precision: DType) -> Dyadic:
    """Under a rule whose scaling rounds. It is not zero in that precision."""
    scale, normal = fmt.scale, fmt.rule == "two_level_torchao"
    if isinstance(scale, ListedFormat):
        wanted = min(scale.smallest_normal, scale.max) if normal else scale.smallest_subnormal
        allowed = (Dyadic.of(value) for value in scale.values() if value >= wanted)
        return next(m for m in allowed if m.scale >= precision.quantum)
    extent = extent_of(scale)
    least = (
        extent.quantum + scale.man_bits if normal and isinstance(scale, Float) else extent.smallest
    )
    return Dyadic(1, max(least, precision.quantum))


def scaling_for(
    options: Options, given: bool, working: DType, precision: DType, writes_codes: bool
) -> Scaling:
    fmt = options.fmt
    if not isinstance(fmt, Scaled):
        rule = Rule.given if given else Rule.none
        return Scaling(rule, precision != working, False, working.infinity)

    def pattern(magnitude: Dyadic) -> int:
        return working.pattern(precision.nearest(magnitude))

    rule, element = kernel_rule(fmt), fmt.element
    exact = rule == Rule.power_of_two
    element_max, element_min = extent_of(element).limits
    usual = _dyadic(fmt._rule._usual_scale(fmt.scale))
    span = element._highest - element._lowest
    divisor = {"symmetric": _dyadic(span / 2), "minmax": _dyadic(span)}.get(fmt.rule, element_max)
    lowest, highest = exponent_range(fmt.scale)
    # An element that would notice a quotient overflowing or underflowing, or that must have a code.
    # Where the rule's scales are given, a block of zeros is divided by zero.
    guarded = (
        isinstance(element, Posit)
        or rule in (Rule.two_level_torchao, Rule.given)
        or writes_codes
        or (isinstance(element, ListedFormat) and (exact or element.infinity_gives_nan))
        or (exact and options.rounding in ("toward_positive", "toward_negative", "to_odd"))
    )
    return Scaling(
        rule,
        precision != working,
        guarded,
        working.pattern(precision.max),
        pattern(divisor),
        pattern(Dyadic(element_max.steps * usual.steps, element_max.exponent + usual.exponent)),
        pattern(least_scale(fmt, precision)),
        _carry(fmt, working),
        element_max.scale,
        lowest + working.bias,
        highest + working.bias,
        working.signed(pattern(element_min) | working.sign * (element._lowest < 0)),
        (fmt.scale.bias + working.bias) % 2 if isinstance(fmt.scale, Float) else 0,
    )


def trials_for(fmt: Format, source: DType, working: DType) -> tuple[Trials, tuple[int, ...]]:
    """With the pattern of each multiplier."""
    if not isinstance(fmt, Scaled) or fmt.search is None:
        return Trials(), ()
    precision = FLOAT64 if source == FLOAT64 else FLOAT32
    settle = _to_half_steps if fmt._rule._is_exact else precision.nearest
    patterns = tuple(working.pattern(settle(Dyadic.of(m))) for m in fmt.search)
    ends = (working.pattern(end) for end in (precision.max, Dyadic(1, 1 - precision.bias)))
    return Trials(len(patterns), precision != working, *ends), patterns


def _to_half_steps(m: Dyadic) -> Dyadic:
    """The nearest power of two. A multiplier halfway between two stays, since each scale decides
    which way it goes."""
    halfway = 3 << (m.steps.bit_length() - 2)
    return m if m.steps == halfway else Dyadic(1, m.scale + (m.steps > halfway))


def _dyadic(x: Fraction) -> Dyadic:
    return Dyadic(x.numerator, 1 - x.denominator.bit_length())


def _carry(fmt: Scaled, working: DType) -> int:
    """What takes amax into the next binade exactly when the rule chooses the next exponent."""
    mantissa = (1 << working.man_bits) - 1
    if fmt.rule == "rceil":
        return mantissa & ~working.pattern(extent_of(fmt.element).limits[0])
    if fmt.rule == "even" and isinstance(fmt.element, Float):
        return 1 << working.man_bits >> (fmt.element.man_bits + 1)
    return mantissa if fmt.rule == "ceil" else 0
