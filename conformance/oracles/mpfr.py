"""MPFR, through gmpy2: IEEE-like floats and their arithmetic, and rounding to fixed point."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import gmpy2

from qref import Fixed, Float

from ..cases.selection import Selection
from ..cases.suite import Case, Suite
from ..expected.results import Comparison
from .common import compare_operation, compare_rounding

_MODES = {
    "nearest_even": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "toward_positive": gmpy2.RoundUp,
    "toward_negative": gmpy2.RoundDown,
}
_TO_INTEGER = {
    "nearest_even": "rint",
    "nearest_away": "rint_round",
    "toward_zero": "rint_trunc",
    "toward_positive": "rint_ceil",
    "toward_negative": "rint_floor",
}
_OPERATIONS = ("add", "sub", "mul", "div", "fma", "dot", "sqrt", "exp", "log", "tanh")

# Wide enough for any sum of products of float64 values.
_EXACT_BITS = 4400


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    fmt = suite.fmt
    if isinstance(fmt, Fixed):
        for rounding in _TO_INTEGER:
            ask = partial(_round_to_steps, fmt)
            yield from compare_rounding(suite.brief[3], selection, rounding, "ignore", ask)
    elif isinstance(fmt, Float) and _is_ieee_like(fmt):
        for rounding, mode in _MODES.items():
            context = gmpy2.context(
                precision=fmt.man_bits + 1,
                emin=2 - fmt.bias - fmt.man_bits,
                emax=(1 << fmt.exp_bits) - 1 - fmt.bias,
                subnormalize=True,
                round=mode,
            )
            inputs = (
                suite.full[1] if rounding == "nearest_even" or fmt.bits <= 12 else suite.brief[3]
            )
            yield from compare_rounding(
                inputs, selection, rounding, "standard", partial(_round, context)
            )
            for operation in _OPERATIONS:
                apply = partial(_apply, context, operation)
                yield from compare_operation(suite, selection, operation, rounding, apply)


def _is_ieee_like(fmt: Float) -> bool:
    # One exponent bit leaves subnormals alone, and MPFR needs a normal binade.
    return fmt.specials == "ieee" and fmt.signed and fmt.subnormals and fmt.exp_bits > 1


def _round(context: Any, case: Case) -> list[float]:
    return [float(context.plus(gmpy2.mpfr(x, 53))) for x in case.x.tolist()]


def _apply(context: Any, operation: str, *operands: float) -> float:
    numbers = [gmpy2.mpfr(x, 53) for x in operands]
    if operation != "dot":
        return float(getattr(context, operation)(*numbers))
    wide = gmpy2.context(precision=_EXACT_BITS, round=context.round)
    return float(context.plus(wide.fsum(map(wide.mul, numbers[::2], numbers[1::2]))))


def _round_to_steps(fmt: Fixed, case: Case) -> list[float]:
    wide = gmpy2.context(precision=64)
    to_integer, scale = getattr(wide, _TO_INTEGER[case.rounding]), wide.exp2(fmt.frac_bits)
    largest = gmpy2.mpfr(sys.float_info.max, 53)

    def rounded(x: float) -> float:
        value = wide.div(to_integer(wide.mul(x, scale)), scale)
        # A float64 stores 2^1024 as its largest value. Adding +0 drops the sign of a zero.
        return float(max(-largest, min(value, largest)) if math.isfinite(x) else value) + 0.0

    return [rounded(x) for x in case.x.tolist()]
