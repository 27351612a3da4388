"""Every place where an oracle is known to differ from qref, and why. Any other difference fails.

Each entry says which cases it covers and, where that is simple, what the oracle gives there.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import qref
from qref import Float, Posit, Scaled

from ..expected.intervals import Floats
from ..expected.results import Comparison

Mask = NDArray[np.bool_]

_E8M0 = qref.get_format("e8m0")
_E4M3 = qref.get_format("e4m3")


class KnownDifference(NamedTuple):
    oracles: tuple[str, ...]
    reason: str
    applies: Callable[[Comparison], bool]
    cases: Callable[[Comparison], Mask]


def _rounds_to(fmt: qref.Format) -> Callable[[Comparison], bool]:
    return lambda c: c.operation == "quantize" and c.fmt == fmt


def _rounds_unsigned(c: Comparison) -> bool:
    return c.operation == "quantize" and isinstance(c.fmt, Float) and not c.fmt.signed


def _tie_goes_up(c: Comparison) -> Mask:
    # The value above the largest is NaN.
    above = np.where(2 * c.expected > c.fmt.max, np.isnan(c.got), c.got == 2 * c.expected)
    return np.logical_and(c.x == 1.5 * c.expected, above)


def _sum_rounds_up(c: Comparison) -> Mask:
    # v + u is short of 1 by less than a float64 can show.
    smallest = c.fmt.smallest_subnormal
    u = (np.asarray(c.noise) + (c.rounding != "stochastic") / 2) / 2**c.random_bits
    near = np.abs(c.x) / smallest + u == 1
    return np.logical_and(near, (c.expected == 0) & (np.abs(c.got) == smallest))


def _one_code_apart(c: Comparison) -> Mask:
    ours, theirs = (qref.encode(side, c.fmt).astype(np.int64) for side in (c.expected, c.got))
    return np.equal(np.abs(ours - theirs), 1)


def _has_rule(*rules: str) -> Callable[[Comparison], bool]:
    return lambda c: isinstance(c.fmt, Scaled) and c.fmt.rule in rules


def _scales_exactly(c: Comparison) -> bool:
    return isinstance(c.fmt, Scaled) and c.fmt._rule._is_exact


def _amax(c: Comparison) -> Floats:
    return c.operands[1]


def _reciprocal_rounds_otherwise(c: Comparison) -> Mask:
    x, scale = (operand.astype(np.float32) for operand in c.operands)
    one_step = np.abs(np.abs(c.got - c.expected) / scale - 1) < 0.01
    return (np.rint(x * (1 / scale)) != np.rint(x / scale)) & one_step


def _tensor_scale_has_no_reciprocal(c: Comparison) -> bool:
    tensor_scale = np.float32(_amax(c).max() / 2688)
    return _has_rule("two_level_torchao")(c) and bool(
        np.isinf(1 / tensor_scale / np.float32(2**-6))
    )


KNOWN_DIFFERENCES = (
    KnownDifference(
        ("torch",),
        "fake-quantizes with the scale's reciprocal, which differs near a tie",
        lambda c: c.operation == "fake_quantize",
        _reciprocal_rounds_otherwise,
    ),
    KnownDifference(
        ("torch",),
        "fake-quantizes through an integer, which has no NaN or infinity",
        lambda c: c.operation == "fake_quantize",
        lambda c: ~np.isfinite(c.x),
    ),
    KnownDifference(
        ("gfloat",),
        "takes log2 of amax in float64, which rounds up just below a power of two",
        _has_rule("floor"),
        lambda c: np.floor(np.log2(_amax(c))) == np.frexp(_amax(c))[1],
    ),
    KnownDifference(
        ("torchao",),
        "divides blocks at the lowest scale by twice that scale",
        _scales_exactly,
        lambda c: _amax(c) < np.ldexp(1.0, np.frexp(c.fmt.max)[1] - 127),
    ),
    KnownDifference(
        ("torchao",),
        "takes rceil one too low just above a boundary",
        _has_rule("rceil"),
        lambda c: np.abs(np.frexp(_amax(c) / c.fmt.max)[0] - (0.5 + 2**-19)) < 2**-19,
    ),
    KnownDifference(
        ("torchao",),
        "overflows float32 where the largest finite input rounds up",
        _scales_exactly,
        lambda c: np.isinf(c.got) & (np.abs(c.expected) == np.finfo(np.float32).max),
    ),
    KnownDifference(
        ("torchao",),
        "multiplies zeros by infinity in an NVFP4 tensor that is tiny or all zero",
        _tensor_scale_has_no_reciprocal,
        lambda c: (c.x == 0) & (c.expected == 0),
    ),
    KnownDifference(
        ("gfloat",),
        "adds v and R in float64, which can round up to 1 below the smallest value",
        lambda c: c.rounding in ("stochastic", "stochastic_b"),
        _sum_rounds_up,
    ),
    KnownDifference(
        ("gfloat",),
        "has no rule for a negative input to an unsigned format",
        _rounds_unsigned,
        lambda c: (c.x < 0) & (c.got <= 0),
    ),
    KnownDifference(
        ("gfloat",),
        "underflows below the smallest e8m0, which has no zero",
        _rounds_to(_E8M0),
        lambda c: (np.abs(c.x) < c.fmt.min) & (c.got < c.fmt.min),
    ),
    KnownDifference(
        ("ml_dtypes",),
        "turns NaN into a zero in a format that has no code for NaN",
        lambda c: c.operation == "quantize" and not c.fmt.has_nan,
        lambda c: np.isnan(c.x) & (c.got == 0),
    ),
    KnownDifference(
        ("ml_dtypes",),
        "gives NaN for a negative input that rounds to an unsigned format's zero",
        _rounds_unsigned,
        lambda c: (c.x < 0) & (c.expected == 0) & np.isnan(c.got),
    ),
    KnownDifference(
        ("ml_dtypes",),
        "gives NaN for zero in e8m0",
        _rounds_to(_E8M0),
        lambda c: (c.x == 0) & np.isnan(c.got),
    ),
    KnownDifference(("ml_dtypes", "torch"), "rounds e8m0 ties up", _rounds_to(_E8M0), _tie_goes_up),
    KnownDifference(
        ("ml_dtypes", "torch"),
        "rounds up everything between the two smallest e8m0 values",
        _rounds_to(_E8M0),
        lambda c: (c.x > c.fmt.min) & (c.expected == c.fmt.min) & (c.got == 2 * c.fmt.min),
    ),
    KnownDifference(
        ("torch",),
        "drops the sign of a negative input to e8m0",
        _rounds_to(_E8M0),
        lambda c: (c.x < 0) & (c.got > 0),
    ),
    KnownDifference(
        ("torch",),
        "saturates e4m3fn from release 2.13, where older ones give NaN",
        _rounds_to(_E4M3),
        lambda c: np.isnan(c.expected) & (c.got == np.sign(c.x) * c.fmt.max),
    ),
    KnownDifference(
        ("softposit",),
        "sometimes misrounds fma in posits of 17 bits or more",
        lambda c: c.operation == "fma" and isinstance(c.fmt, Posit) and c.fmt.width >= 17,
        _one_code_apart,
    ),
)


def explain(oracle: str, comparison: Comparison) -> Iterator[tuple[str, Mask]]:
    """The reasons that apply, each with the cases that it covers."""
    for known in KNOWN_DIFFERENCES:
        if oracle in known.oracles and known.applies(comparison):
            yield known.reason, known.cases(comparison)
