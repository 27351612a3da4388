"""The few results that float64 cannot settle, one at a time in Python's own numbers.

None stands for a result that is refused. No float is used, since floats obey flush-to-zero.
"""

import decimal
import math
from fractions import Fraction

from qfast._plan.arithmetic.constants import Arithmetic, Operation
from qfast._plan.dtypes import FLOAT64, Dyadic

# A float is an infinity, a NaN or a zero.
Number = Fraction | float

_TAIL_BITS, _CERTAIN_BITS = 40, 128
_TWO = Fraction(2)

# Its exp and ln are correctly rounded. An operand with more digits is rounded first, and tanh
# loses up to 14, which leaves an error below `_ERROR`.
_DIGITS = decimal.Context(prec=110, rounding=decimal.ROUND_HALF_EVEN, Emin=-9999, Emax=9999)
_ERROR = _TWO**-232


def evaluate(how: Arithmetic, *patterns: int) -> Number | None:
    """An irrational result is right in its first 128 bits, and has more after them."""
    result = _evaluate(how, *map(_number, patterns))
    if isinstance(result, Fraction) and _scale(result) >= how.limit:
        return None
    return result


def extended(how: Arithmetic, x: Number | None, wraps: bool) -> tuple[int, int]:
    """A head and a tail, as csrc/core/sums.h has them."""
    if x is None or x != x:
        return FLOAT64.nan, 0
    if isinstance(x, float):
        return FLOAT64.infinity * (x != 0) - FLOAT64.sign * (math.copysign(1, x) < 0), 0
    size, negative = abs(x) % _TWO**how.period if wraps else abs(x), x < 0
    if size and _scale(size) > FLOAT64.bias:
        return FLOAT64.signed(how.beyond[negative]), 0
    last = max(_scale(size) - FLOAT64.man_bits, FLOAT64.quantum) if size else FLOAT64.quantum
    steps, rest = divmod(size, _TWO ** (last - _TAIL_BITS))
    head = ((last - FLOAT64.quantum) << FLOAT64.man_bits) + (steps >> _TAIL_BITS)
    return head - FLOAT64.sign * negative, steps % (1 << _TAIL_BITS) | (rest != 0)


def distance(x: Number | None, near: int) -> int:
    """x - near, to nearest in float64."""
    x = Fraction(0) if x == 0 else x
    gap = x - Fraction(_number(near)) if isinstance(x, Fraction) else Fraction(0)
    if not gap:
        return 0
    last = _scale(gap) - FLOAT64.man_bits - 2
    steps, rest = divmod(abs(gap), _TWO**last)
    nearest = FLOAT64.nearest(Dyadic(steps | (rest != 0), last))
    return FLOAT64.pattern(nearest) - FLOAT64.sign * (gap < 0)


def _number(pattern: int) -> Number:
    field, steps = divmod(pattern % FLOAT64.sign, 1 << FLOAT64.man_bits)
    size: Number
    if field > 2 * FLOAT64.bias:
        size = math.nan if steps else math.inf
    else:
        steps |= (field > 0) << FLOAT64.man_bits
        size = steps * _TWO ** (max(field, 1) - 1 + FLOAT64.quantum) or 0.0
    return -size if pattern < 0 else size


def _scale(x: Fraction) -> int:
    """floor(log2 |x|)."""
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return guess - (abs(x) < _TWO**guess)


def _evaluate(how: Arithmetic, x: Number, y: Number = 0.0, z: Number = 0.0) -> Number | None:
    if how.operation in (Operation.add, Operation.sub):
        return _sum(how, x, y if how.operation == Operation.add else -y)
    if how.operation == Operation.fma:
        exact = isinstance(x, Fraction) and isinstance(y, Fraction)
        return _sum(how, x * y if exact else _sign(x) * _sign(y), z)
    if isinstance(x, float):  # an enclosure settles all of these but exp(0) and tanh(inf)
        return Fraction(-1 if x < 0 else 1)
    match how.operation:
        case Operation.mul:
            return x * y
        case Operation.div:
            return x / y
        case Operation.sqrt:
            unit = _TWO ** (_scale(x) // 2 - 2 * _CERTAIN_BITS)
            root = math.isqrt(int(x / unit**2)) * unit
            return root if root**2 == x else root + unit / 2
        case Operation.log:
            return _certain(Fraction(_DIGITS.ln(_decimal(x))))
        case Operation.exp:
            return 1 + x + x * x / 2 if _scale(x) < -70 else _certain(_exp(x))
    if _scale(x) < -45:
        return x - x**3 / 3 + 2 * x**5 / 15
    if abs(x) > 46:
        return (1 - _TWO**-200) * (1 if x > 0 else -1)
    return _certain(1 - 2 / (_exp(2 * x) + 1))


def _sign(x: Number) -> float:
    """A float that multiplies a zero, an infinity or a NaN as `x` does."""
    return x if isinstance(x, float) else 1.0 if x > 0 else -1.0


def _sum(how: Arithmetic, x: Number, y: Number) -> Number:
    special = [term for term in (x, y) if isinstance(term, float) and term != 0]
    if special:
        return sum(special)
    if total := Fraction(x) + Fraction(y):
        return total
    negative = [math.copysign(1, _sign(term)) < 0 for term in (x, y)]
    return -0.0 if (any if how.rounds_down else all)(negative) else 0.0


def _decimal(x: Fraction) -> decimal.Decimal:
    return _DIGITS.divide(x.numerator, x.denominator)


def _exp(x: Fraction) -> Fraction:
    """No format can tell e^1200 from a larger number, nor its reciprocal from a smaller one."""
    return Fraction(_DIGITS.exp(_decimal(max(min(x, Fraction(1200)), Fraction(-1200)))))


def _certain(x: Fraction) -> Fraction | None:
    unit = _TWO ** (_scale(x) + 1 - _CERTAIN_BITS)
    return x if x * (1 - _ERROR) // unit == x * (1 + _ERROR) // unit else None
