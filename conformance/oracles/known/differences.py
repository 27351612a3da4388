"""Every place where an oracle is known to differ from qref, and why. Any other difference fails.

Each entry picks its cases by their operands and by qref's answer, and names the one value that the
oracle gives in each.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import qref
from qref import Float, Posit, Scaled
from qref._formats import ExactCore, FlooredCore

from ...expected.intervals import Floats
from ...expected.reference import same_bits
from ...expected.results import Comparison
from . import groups, units
from . import values as known
from .values import LOWEST_SCALE, amax, scale_exponent, under_scale

Mask = NDArray[np.bool_]

_E8M0 = qref.get_format("e8m0")
_E4M3 = qref.get_format("e4m3")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class KnownDifference(NamedTuple):
    oracles: tuple[str, ...]
    reason: str
    applies: Callable[[Comparison], bool]
    cases: Callable[[Comparison], Mask]
    value: Callable[[Comparison], Floats]


def _nan(c: Comparison) -> Floats:
    return np.full_like(c.x, np.nan)


def _rounds_to(fmt: qref.Format) -> Callable[[Comparison], bool]:
    return lambda c: c.operation == "quantize" and c.fmt == fmt


def _rounds_unsigned(c: Comparison) -> bool:
    return c.operation == "quantize" and isinstance(c.fmt, Float) and not c.fmt.signed


def _is_negative(c: Comparison) -> Mask:
    """Below the range of an unsigned format, qref gives its least value or NaN."""
    return (c.x < 0) & ((c.expected == c.fmt.min) | np.isnan(c.expected))


def _sum_rounds_up(c: Comparison) -> Mask:
    # v + u is short of 1 by less than a float64 can show.
    u = (np.asarray(c.noise) + (c.rounding != "stochastic") / 2) / 2**c.random_bits
    return np.logical_and(np.abs(c.x) / c.fmt.smallest_subnormal + u == 1, c.expected == 0)


def _divides(c: Comparison) -> Mask:
    return same_bits(c.expected, known.fake_quantized(c, known.code_by_division(c)))


def _fake_quantized(c: Comparison) -> Floats:
    return known.fake_quantized(c, known.code_by_reciprocal(c))


def _has_rule(*rules: str) -> Callable[[Comparison], bool]:
    return lambda c: isinstance(c.fmt, Scaled) and c.fmt.rule in rules


def _under_the_right_scale(c: Comparison) -> Mask:
    return same_bits(c.expected, under_scale(c, scale_exponent(c)))


def _at_the_lowest_scale(c: Comparison) -> Mask:
    return (scale_exponent(c) == LOWEST_SCALE) & _under_the_right_scale(c)


def _log2_rounds_up(c: Comparison) -> Mask:
    return (np.floor(np.log2(amax(c))) == np.frexp(amax(c))[1]) & _under_the_right_scale(c)


def _under_rounded_log2(c: Comparison) -> Floats:
    exponent = np.frexp(amax(c))[1] + 1 - np.frexp(c.fmt.max)[1]
    return under_scale(c, np.clip(exponent, LOWEST_SCALE, -LOWEST_SCALE))


def _just_above_a_boundary(c: Comparison) -> Mask:
    # Near 127, a float32 logarithm cannot show an excess of less than 2^-17.
    excess = 2 * np.frexp(amax(c) / c.fmt.max)[0] - 1
    return (excess > 0) & (excess < 2**-17) & _under_the_right_scale(c)


def _beyond_float32(c: Comparison) -> Mask:
    beyond = np.abs(under_scale(c, scale_exponent(c))) > _FLOAT32_MAX
    return beyond & same_bits(c.expected, np.copysign(_FLOAT32_MAX, c.x))


def _zero_times_infinity(c: Comparison) -> Mask:
    tensor, block = known.nvfp4_scales(c)
    return (c.x == 0) & same_bits(c.expected, c.x) & ~np.isfinite(1 / tensor / block)


def _is_fma(c: Comparison) -> bool:
    return c.operation == "fma" and isinstance(c.fmt, Posit) and c.fmt.es == 2


def _just_above_a_tie(c: Comparison) -> Mask:
    tie = known.truncated_fma(c)
    at, above = qref.quantize(np.array([tie, np.nextafter(tie, 2 * tie)]), c.fmt)
    return (at == known.posit_below(c)) & (above == c.expected)


def _a_quarter_below_an_odd_code(c: Comparison) -> Mask:
    below, odd = known.posit_below(c), qref.encode(c.expected, c.fmt) % 2 == 1
    # Where the bit that decides is the exponent's last, the tie is at twice the lower value.
    point = np.where(c.expected == 4 * below, 3 * below, c.expected - (c.expected - below) / 4)
    return odd & (known.truncated_fma(c) == point)


KNOWN_DIFFERENCES = (
    KnownDifference(
        ("torch",),
        "fake-quantizes with the scale's reciprocal, which differs near a tie",
        lambda c: c.operation == "fake_quantize",
        lambda c: np.isfinite(c.x) & _divides(c),
        _fake_quantized,
    ),
    KnownDifference(
        ("torch",),
        "fake-quantizes through an integer, which has no NaN or infinity",
        lambda c: c.operation == "fake_quantize",
        lambda c: ~np.isfinite(c.x) & _divides(c),
        _fake_quantized,
    ),
    KnownDifference(
        ("gfloat",),
        "takes log2 of amax in float64, which rounds up just below a power of two",
        _has_rule("floor"),
        _log2_rounds_up,
        _under_rounded_log2,
    ),
    KnownDifference(
        ("torchao",),
        "divides blocks at the lowest scale by twice that scale",
        _has_rule("floor", "ceil", "even"),
        _at_the_lowest_scale,
        lambda c: under_scale(c, LOWEST_SCALE + 1) / 2,
    ),
    KnownDifference(
        ("torchao",),
        "turns blocks at the lowest scale into zeros under rceil",
        _has_rule("rceil"),
        _at_the_lowest_scale,
        lambda c: np.copysign(0, c.x),
    ),
    KnownDifference(
        ("torchao",),
        "takes rceil one too low just above a boundary",
        _has_rule("rceil"),
        _just_above_a_boundary,
        lambda c: known.under_rceil(c, scale_exponent(c) - 1),
    ),
    KnownDifference(
        ("torchao",),
        "overflows float32 where the largest finite input rounds up",
        _has_rule("ceil", "even", "rceil"),
        _beyond_float32,
        lambda c: np.copysign(np.inf, c.x),
    ),
    KnownDifference(
        ("torchao",),
        "multiplies zeros by infinity in an NVFP4 tensor that is tiny or all zero",
        _has_rule("two_level_torchao"),
        _zero_times_infinity,
        known.nvfp4_of_nan,
    ),
    *(
        KnownDifference(
            ("compressed_tensors",),
            reason,
            _has_rule("minmax", "symmetric"),
            partial(groups.follows_from, choice),
            groups.under,
        )
        for choice, reason in groups.CHOICES.items()
    ),
    KnownDifference(
        ("gfloat",),
        "adds v and R in float64, which can round up to 1 below the smallest value",
        lambda c: c.rounding in ("stochastic", "stochastic_b"),
        _sum_rounds_up,
        lambda c: np.copysign(c.fmt.smallest_subnormal, c.x),
    ),
    KnownDifference(
        ("gfloat",),
        "has no rule for a negative input to an unsigned format",
        _rounds_unsigned,
        _is_negative,
        known.unlimited_below,
    ),
    KnownDifference(
        ("gfloat",),
        "underflows below the smallest e8m0, which has no zero",
        _rounds_to(_E8M0),
        lambda c: (c.x >= 0) & (c.x < c.fmt.min) & (c.expected == c.fmt.min),
        known.unlimited_below,
    ),
    KnownDifference(
        ("ml_dtypes",),
        "turns NaN into a zero of the other sign in a format that has no code for NaN",
        lambda c: c.operation == "quantize" and not c.fmt.has_nan,
        lambda c: np.isnan(c.x) & np.isnan(c.expected),
        lambda c: -np.copysign(0, c.x),
    ),
    KnownDifference(
        ("ml_dtypes",),
        "gives NaN for a negative input that rounds to an unsigned format's zero",
        _rounds_unsigned,
        lambda c: (c.x < 0) & (-c.x <= c.fmt.smallest_subnormal / 2) & (c.expected == 0),
        _nan,
    ),
    KnownDifference(
        ("ml_dtypes",),
        "gives NaN for zero in e8m0",
        _rounds_to(_E8M0),
        lambda c: (c.x == 0) & (c.expected == c.fmt.min),
        _nan,
    ),
    KnownDifference(
        ("ml_dtypes", "torch"),
        "rounds e8m0 ties up",
        _rounds_to(_E8M0),
        lambda c: np.equal(c.x, 1.5 * c.expected),
        lambda c: known.e8m0_with_ties_up(c.x),
    ),
    KnownDifference(
        ("torch",),
        "rounds up everything between the two smallest e8m0 values",
        _rounds_to(_E8M0),
        lambda c: (c.x > c.fmt.min) & (c.x < 1.5 * c.fmt.min) & (c.expected == c.fmt.min),
        lambda c: known.e8m0_with_ties_up(c.x),
    ),
    KnownDifference(
        ("torch",),
        "drops the sign of a negative input to e8m0",
        _rounds_to(_E8M0),
        _is_negative,
        lambda c: known.e8m0_with_ties_up(-c.x),
    ),
    KnownDifference(
        ("torch",),
        "saturates e4m3fn from release 2.13, where older ones give NaN",
        _rounds_to(_E4M3),
        lambda c: (np.abs(c.x) > 464) & np.isnan(c.expected),  # 464 is the tie above 448
        lambda c: np.copysign(c.fmt.max, c.x),
    ),
    KnownDifference(
        ("softposit",),
        "forgets the bits that fma shifts out, and so sees a tie just above one",
        _is_fma,
        _just_above_a_tie,
        known.posit_below,
    ),
    KnownDifference(
        ("softposit",),
        "ignores the bit after the rounding bit in posit32's fma, and so sees a tie at 3/4",
        lambda c: _is_fma(c) and c.fmt.bits == 32,
        _a_quarter_below_an_odd_code,
        known.posit_below,
    ),
    KnownDifference(
        ("mmasim",),
        "rounds twice on the mi100, just below the ties that end float32's normal range",
        lambda c: isinstance(c.unit, ExactCore),
        units.is_unslipped,
        partial(units.followed, units.rounds_twice),
    ),
    KnownDifference(
        ("mmasim",),
        "drops an infinite or NaN c beside FP8 products of 2^25 or more on the mi300",
        lambda c: isinstance(c.unit, FlooredCore) and c.unit.is_fp8,
        units.is_unslipped,
        partial(units.followed, units.drops_c),
    ),
)


def explain(oracle: str, comparison: Comparison) -> Iterator[tuple[str, Mask]]:
    """The reasons that apply, each with the cases in which the oracle gave the known value."""
    for entry in KNOWN_DIFFERENCES:
        if oracle in entry.oracles and entry.applies(comparison):
            with np.errstate(all="ignore"):  # a value is worked out for the other cases too
                cases, value = entry.cases(comparison), entry.value(comparison)
            yield entry.reason, cases & same_bits(comparison.got, value)
