"""The constants of an `Arithmetic`, which csrc/core/constants.h describes in the same order."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from qref._formats import FORGETTERS, Fixed, Float, ListedFormat, Posit

from ..dtypes import FLOAT32, FLOAT64, Dyadic
from ..extent import extent_of
from ..rounding import BySign, Options, rounding_for
from .limits import check_format, needed_bits

NO_LIMIT = 1 << 20

# In bits of a fixed-point number's steps. An enclosure is narrower than a step up to the first. A
# wrapped result comes from its first 128 bits, of which 40 must lie below the step.
_FAR, _MOST_WRAPPED = 40, 88


class Operation(IntEnum):
    add = 0
    sub = 1
    mul = 2
    div = 3
    fma = 4
    sqrt = 5
    exp = 6
    log = 7
    tanh = 8

    @property
    def arity(self) -> int:
        return 3 if self == Operation.fma else 2 if self < Operation.fma else 1


class Arithmetic(NamedTuple):
    operation: Operation
    odd_float32_serves: bool
    odd_float64_serves: bool
    infinity_is_nan: bool
    rounds_down: bool
    far: int
    limit: int
    period: int
    beyond: BySign


@lru_cache(maxsize=1024)
def arithmetic_for(operation: Operation, options: Options) -> Arithmetic:
    fmt, rounding, overflow, _ = options
    check_format(fmt)
    needed, quantum = needed_bits(options), extent_of(fmt).quantum
    far, limit, period = FLOAT64.infinity, NO_LIMIT, 0
    if overflow in ("wrap", "ignore"):
        limit = FLOAT64.bias + 1
        far = FLOAT64.pattern(FLOAT64.max)
    if overflow in ("wrap", "ignore") and isinstance(fmt, Fixed):
        far, period = FLOAT64.pattern(Dyadic(1, quantum + _FAR)), quantum + fmt.width
        limit = min(limit, quantum + (_MOST_WRAPPED if overflow == "wrap" else 53))
    return Arithmetic(
        operation,
        needed is not None and needed <= FLOAT32.man_bits + 1,
        needed is not None and needed <= FLOAT64.man_bits + 1,
        isinstance(fmt, Posit) or (isinstance(fmt, ListedFormat) and fmt.infinity_gives_nan),
        rounding == "toward_negative",
        far,
        limit,
        period,
        BySign(_beyond(options, False), _beyond(options, True) | FLOAT64.sign),
    )


def _beyond(options: Options, negative: bool) -> int:
    """A magnitude that rounds as 2^1024 and more do. The largest float64 will, unless the format
    is so wide that this can round to one of its values."""
    fmt, rounding, overflow, _ = options
    largest = FLOAT64.pattern(FLOAT64.max)
    if not isinstance(fmt, Float | Fixed) or (negative and not fmt.signed):
        return largest
    if rounding in ("toward_zero", "toward_positive" if negative else "toward_negative"):
        return largest
    if overflow not in ("standard", "nan"):
        return largest
    # Whether to_odd overflows depends on the format, which its rounding's constants know.
    if rounding == "to_odd" and rounding_for(options, FLOAT64, FLOAT64).escape[negative] < 0:
        return largest
    return FLOAT64.infinity


FORGETTERS.extend([arithmetic_for.cache_clear, check_format.cache_clear])
