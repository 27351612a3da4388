"""MPFR, through gmpy2: IEEE-like floats and their arithmetic, and rounding to fixed point."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import methodcaller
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
_FLOAT64 = gmpy2.context(precision=53)


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    fmt = suite.fmt
    if isinstance(fmt, Fixed):
        for rounding in _TO_INTEGER:
            ask = partial(_round_to_steps, fmt)
            yield from compare_rounding(suite.brief[3], selection, rounding, "ignore", ask)
    elif isinstance(fmt, Float) and _is_ieee_like(fmt):
        for rounding, mode in _MODES.items():
            inputs = (
                suite.full[1] if rounding == "nearest_even" or fmt.bits <= 12 else suite.brief[3]
            )
            yield from compare_rounding(
                inputs, selection, rounding, "standard", partial(_round, fmt, mode)
            )
            for operation in _OPERATIONS:
                apply = partial(_apply, fmt, mode, operation)
                yield from compare_operation(suite, selection, operation, rounding, apply)


def _is_ieee_like(fmt: Float) -> bool:
    # One exponent bit leaves subnormals alone, and MPFR needs a normal binade.
    return fmt.specials == "ieee" and fmt.signed and bool(fmt.subnormals) and fmt.exp_bits > 1


@cache
def _context(fmt: Float, mode: Any) -> Any:
    """A format that flushes is first rounded with no lower limit on the exponent."""
    gradual = fmt.subnormals is True
    return gmpy2.context(
        precision=fmt.man_bits + 1,
        emin=2 - fmt.bias - fmt.man_bits if gradual else -(1 << 20),
        emax=(1 << fmt.exp_bits) - 1 - fmt.bias,
        subnormalize=gradual,
        round=mode,
    )


def _result(fmt: Float, mode: Any, compute: Callable[[Any], Any]) -> float:
    result = compute(_context(fmt, mode))
    if fmt.subnormals is True:
        return float(result)
    # A truncated result is below the smallest normal exactly when the exact one is.
    tested = compute(_context(fmt, gmpy2.RoundToZero)) if fmt.subnormals == "flush" else result
    flushed = -fmt.smallest_normal < tested < fmt.smallest_normal
    return math.copysign(0, float(result)) if flushed else float(result)


def _round(fmt: Float, mode: Any, case: Case) -> list[float]:
    if fmt.subnormals is True:
        return list(map(float, map(_context(fmt, mode).plus, case.x.tolist())))
    return [_result(fmt, mode, methodcaller("plus", x)) for x in case.x.tolist()]


def _apply(fmt: Float, mode: Any, operation: str, *operands: float) -> float:
    numbers = list(map(_FLOAT64.plus, operands))
    if operation == "dot":
        wide = gmpy2.context(precision=_EXACT_BITS, round=mode)
        operation, numbers = "plus", [wide.fsum(map(wide.mul, numbers[::2], numbers[1::2]))]
    return _result(fmt, mode, lambda context: getattr(context, operation)(*numbers))


def _round_to_steps(fmt: Fixed, case: Case) -> list[float]:
    wide = gmpy2.context(precision=64)
    to_integer, scale = getattr(wide, _TO_INTEGER[case.rounding]), wide.exp2(fmt.frac_bits)
    largest = gmpy2.mpfr(sys.float_info.max, 53)

    def rounded(x: float) -> float:
        value = wide.div(to_integer(wide.mul(x, scale)), scale)
        # A float64 stores 2^1024 as its largest value. Adding +0 drops the sign of a zero.
        return float(max(-largest, min(value, largest)) if math.isfinite(x) else value) + 0.0

    return [rounded(x) for x in case.x.tolist()]
