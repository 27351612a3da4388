"""Bounds on each result once it is rounded to odd in float64, from integer operations alone."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from qfast._plan.arithmetic.constants import Arithmetic, Operation
from qfast._plan.dtypes import FLOAT64

from .. import arithmetic as ieee
from ..patterns import compose, decompose, magnitude, negate_where, normalized, shift, sign

_INFINITY, _NAN, _LEAST_NORMAL = FLOAT64.infinity, FLOAT64.nan, 1 << FLOAT64.man_bits
_FLOAT64 = ieee.Arithmetic(FLOAT64, FLOAT64)
_add, _mul, _div = _FLOAT64.add, _FLOAT64.mul, _FLOAT64.div

_SLACK = 128  # in last places. The errors are those of csrc/core/arithmetic/elementary.h, or less
_POINT = 60  # of the fixed-point numbers in which a polynomial is summed


def _bits(number: float) -> int:
    return int(struct.unpack("<q", struct.pack("<d", number))[0])


_ONE, _TWO, _REACH = _bits(1), _bits(2), _bits(700)
_LN2_HIGH, _LN2_LOW = 0x3FE62E42FEE00000, 0x3DEA39EF35793C76
_LOG2_E, _SQRT_2 = 0x3FF71547652B82FE, 0x3FF6A09E667F3BCD


class Enclosure(NamedTuple):
    lo: Tensor  # the end nearer to zero
    hi: Tensor
    unknown: Tensor  # where they mean nothing


def enclose(how: Arithmetic, *operands: Tensor) -> Enclosure:
    x, y = operands[0], operands[1 % len(operands)]
    match how.operation:
        case Operation.add | Operation.sub:
            return _sum(how, x, y if how.operation == Operation.add else y ^ -FLOAT64.sign)
        case Operation.mul | Operation.div:
            return _product(x, y, how.operation == Operation.div)
        case Operation.fma:
            return _fused(how, *operands)
    functions = {"sqrt": _sqrt, "exp": _exp, "log": _log, "tanh": _tanh}
    ends = functions[how.operation.name](x)
    nan = _size(x) > _INFINITY
    lo, hi = (end.masked_fill_(nan, _NAN) for end in ends)
    return Enclosure(lo, hi, torch.zeros_like(nan))


def _size(x: Tensor) -> Tensor:
    return magnitude(x, FLOAT64)


def _is_ordinary(x: Tensor) -> Tensor:
    return (_size(x) > 0) & (_size(x) < _INFINITY)


def _sum(how: Arithmetic, x: Tensor, y: Tensor) -> Enclosure:
    total = ieee.add(x, y, FLOAT64, to_odd=True)
    if how.rounds_down:
        total = torch.where(total == 0, sign(x | y, FLOAT64), total)
    overflowed = (_size(total) == _INFINITY) & _is_ordinary(x) & _is_ordinary(y)
    return Enclosure(total, total, overflowed)


def _product(x: Tensor, y: Tensor, divides: bool) -> Enclosure:
    result = (ieee.div if divides else ieee.mul)(x, y, FLOAT64, to_odd=True)
    abnormal = (_size(result) <= _LEAST_NORMAL) | (_size(result) == _INFINITY)
    return Enclosure(result, result, abnormal & _is_ordinary(x) & _is_ordinary(y))


def _fused(how: Arithmetic, x: Tensor, y: Tensor, z: Tensor) -> Enclosure:
    product, _, unknown = _product(x, y, False)
    odd = product & 1
    one, other = _sum(how, product - odd, z), _sum(how, product + odd, z)
    unknown = unknown | one.unknown | other.unknown | ((one.lo ^ other.lo) < 0)
    unknown |= _size(product) == _INFINITY - 1
    return Enclosure(torch.minimum(one.lo, other.lo), torch.maximum(one.lo, other.lo), unknown)


def _sqrt(x: Tensor) -> tuple[Tensor, Tensor]:
    steps, exponent = normalized(_size(x), FLOAT64)
    steps, exponent = steps << (exponent & 1), exponent >> 1
    root, rest = torch.zeros_like(x), torch.zeros_like(x)
    for place in range(FLOAT64.man_bits, -FLOAT64.man_bits - 1, -2):  # a bit of the root each
        rest = rest << 2 | (steps >> place & 3 if place >= 0 else 0)
        trial = root << 2 | 1
        fits = rest >= trial
        root, rest = root << 1 | fits, rest - trial * fits
    result = compose(root | (rest != 0), exponent - FLOAT64.man_bits // 2, FLOAT64)
    result = torch.where(_is_ordinary(x), result, x).masked_fill_((x < 0) & (_size(x) > 0), _NAN)
    return result, result


def _fixed(x: Tensor, point: int) -> Tensor:
    steps, exponent = decompose(_size(x), FLOAT64)
    return negate_where(shift(steps, exponent + point), x >> 63)


def _floating(integer: Tensor, point: int = 0) -> Tensor:
    return compose(integer.abs(), -point, FLOAT64) | sign(integer, FLOAT64)


def _series(x: Tensor, divisors: list[int]) -> Tensor:
    """The sum of x^i / divisors[i], for |x| < 1/2."""
    half = _POINT // 2
    fixed, total = _fixed(x, _POINT), torch.zeros_like(x)
    high, low = fixed >> half, fixed & ((1 << half) - 1)
    for divisor in reversed(divisors):
        top, bottom = total >> half, total & ((1 << half) - 1)
        total = top * high + ((top * low + bottom * high) >> half) + (1 << _POINT) // divisor
    return _floating(total >> 1, _POINT - 1)


def _constant(like: Tensor, pattern: int) -> Tensor:
    return like.new_full((), pattern)


def _reduced(x: Tensor) -> tuple[Tensor, Tensor]:
    """k and E, where e^x = 2^k (1 + E). x is within `_REACH`."""
    k = (_fixed(_mul(x, _constant(x, _LOG2_E)), 20) + (1 << 19)) >> 20
    r, negated = x, _floating(-k)
    for part in (_LN2_HIGH, _LN2_LOW):
        r = _add(r, _mul(negated, _constant(x, part)))
    return k, _mul(r, _series(r, [math.factorial(n) for n in range(1, 14)]))


def _exp(x: Tensor) -> tuple[Tensor, Tensor]:
    size, negative = _size(x), x < 0
    k, rest = _reduced(size.clamp(max=_REACH) | sign(x, FLOAT64))
    y = _add(rest, _constant(x, _ONE)) + (k << FLOAT64.man_bits)
    lo = torch.where(negative, y - _SLACK, (y - _SLACK).clamp_(min=_ONE + 1))
    hi = torch.where(negative, (y + _SLACK).clamp_(max=_ONE - 1), y + _SLACK)
    lo.masked_fill_(negative & (size > _REACH), 1)
    hi.masked_fill_(~negative & (size > _REACH), _INFINITY - 1)
    for end in (lo, hi):
        end.masked_fill_(size == 0, _ONE).masked_fill_(size == _INFINITY, 0)
        end.masked_fill_(x == _INFINITY, _INFINITY)
    return lo, hi


def _tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    size, two = _size(x), _constant(x, _TWO)
    k, rest = _reduced(_mul(size.clamp(max=_bits(20)), two))
    power = _ONE + (k << FLOAT64.man_bits)
    less_one = _add(_mul(power, rest), ieee.sub(power, _constant(x, _ONE), FLOAT64))
    y = _div(less_one, _add(less_one, two))
    lo = (y - _SLACK).clamp_(min=1)
    hi = torch.minimum(y + _SLACK, (size.clamp(max=_ONE) - 1) | 1)
    for end in (lo, hi):
        end.masked_fill_(size == 0, 0).masked_fill_(size == _INFINITY, _ONE)
    return lo | sign(x, FLOAT64), hi | sign(x, FLOAT64)


def _log(x: Tensor) -> tuple[Tensor, Tensor]:
    size, one = _size(x), _constant(x, _ONE)
    steps, exponent = normalized(size, FLOAT64)
    m = steps & (_LEAST_NORMAL - 1) | _ONE
    halved = (m >= _SQRT_2).long()
    m, k = m - (halved << FLOAT64.man_bits), _floating(exponent + FLOAT64.man_bits + halved)
    s = _div(ieee.sub(m, one, FLOAT64), _add(m, one))
    y = _mul(_add(s, s), _series(_mul(s, s), list(range(1, 20, 2))))
    for part in (_LN2_LOW, _LN2_HIGH):
        y = _add(y, _mul(k, _constant(x, part)))
    lo, hi = y - _SLACK, y + _SLACK
    for end in (lo, hi):
        end.masked_fill_(x == _ONE, 0).masked_fill_(x == _INFINITY, _INFINITY)
        end.masked_fill_(x < 0, _NAN).masked_fill_(size == 0, _INFINITY - FLOAT64.sign)
    return lo, hi
