"""The names of the rounding options, and which of them a format takes."""

from .._core.checks import check_choice, check_int
from .._core.format import Format, short_name
from .._families.fixed import Fixed
from .scaled import Scaled

STOCHASTIC_MODES = ("stochastic", "stochastic_b", "stochastic_c")
ROUNDING_MODES = (
    "nearest_even",
    "nearest_away",
    "nearest_up",
    "toward_zero",
    "toward_positive",
    "toward_negative",
    "to_odd",
    *STOCHASTIC_MODES,
)
OVERFLOW_RULES = ("standard", "saturate", "saturate_finite", "nan", "wrap", "ignore")


def check_rounding(rounding: object) -> str:
    """Return the mode's own name, which resolves the alias "nearest"."""
    name = check_choice("rounding mode", rounding, (*ROUNDING_MODES, "nearest"))
    return "nearest_even" if name == "nearest" else name


def overflow_rules(fmt: Format) -> tuple[str, ...]:
    return fmt._overflow_rules


def check_overflow(overflow: object, fmt: Format) -> str:
    rule = check_choice("overflow rule", overflow, OVERFLOW_RULES)
    allowed = overflow_rules(fmt)
    if rule not in allowed:
        raise ValueError(
            f"overflow={rule!r} does not apply to {short_name(fmt)}. "
            f"Choose from: {', '.join(allowed)}"
        )
    return rule


def check_random_bits(random_bits: object) -> int:
    return check_int("random_bits", random_bits, 1, 32)


def check_seed(seed: object, offset: object) -> tuple[int | None, int]:
    """Return the seed, which may be None, and the offset."""
    key = None if seed is None else check_int("seed", seed, 0, 2**64 - 1)
    return key, check_int("offset", offset, 0, 2**63 - 1)


def check_axis(axis: object) -> int:
    """A scaled format checks it against the tensor too. Any other does not use it."""
    return check_int("axis", axis, -(2**31), 2**31 - 1)


def check_scaling(fmt: Format, has_scale: bool, has_zero_point: bool) -> None:
    if has_scale and isinstance(fmt, Scaled):
        raise ValueError("a scaled format chooses its own scales. Give scale= with its element")
    # The sum of two values must be exact in float64.
    if has_zero_point and not (isinstance(fmt, Fixed) and fmt.width <= 52):
        raise ValueError(f"zero_point is for a Fixed of up to 52 bits, not {short_name(fmt)}")


def check_tensor_scale(fmt: Format) -> None:
    """For a call that gives one."""
    if not (isinstance(fmt, Scaled) and fmt._rule._has_tensor_scale):
        advice = "" if isinstance(fmt, Scaled) else ". To scale the whole tensor, give scale="
        raise ValueError(
            f"tensor_scale is for a two-level format, such as 'nvfp4'. {short_name(fmt)} has no "
            f"tensor scale{advice}"
        )


def check_given_block(block: object, fmt: Format, has_scales: bool) -> int:
    """How many elements along the axis share each given scale and zero point."""
    if isinstance(fmt, Scaled):
        raise ValueError("a scaled format has its own blocks. Give block= with its element")
    if not has_scales:
        raise ValueError(
            "block= says how many elements share each given scale, so it needs scale= or "
            "zero_point=. For scales that come from the input, use a Scaled format"
        )
    return check_int("block", block, 1, 2**63 - 1)


def check_unscaled(fmt: Format, function: str) -> Format:
    if isinstance(fmt, Scaled):
        raise ValueError(
            f"{function} takes an unscaled format, not {short_name(fmt)}. "
            "Use its element, or quantize or qfast.pack"
        )
    return fmt
