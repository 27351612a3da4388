"""IEEE arithmetic on patterns, to nearest even."""

from typing import NamedTuple

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, DType

from .patterns import (
    bit_length,
    compose,
    convert,
    decompose,
    magnitude,
    negate_where,
    negative_mask,
    normalized,
    sign,
)

# Kept below a result's last bit, so that the lowest can stand for everything that was dropped.
_GUARD_BITS = 3


def _nonzero(x: Tensor) -> Tensor:
    return x.clamp(max=1)


class Arithmetic(NamedTuple):
    """Operands and results are patterns of `working` that hold values of `precision`."""

    working: DType
    precision: DType

    def settle(self, x: Tensor) -> Tensor:
        """Rounds any value of the working dtype to `precision`."""
        return self._outward(self._inward(x))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._outward(add(self._inward(x), self._inward(y), self.precision))

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return self._outward(mul(self._inward(x), self._inward(y), self.precision))

    def div(self, x: Tensor, y: Tensor) -> Tensor:
        return self._outward(div(self._inward(x), self._inward(y), self.precision))

    def _inward(self, x: Tensor) -> Tensor:
        return convert(x, self.working, self.precision)

    def _outward(self, x: Tensor) -> Tensor:
        return convert(x, self.precision, self.working)


def mul_by_power_of_two(x: Tensor, power: Tensor, dtype: DType) -> Tensor:
    """`x` is finite, and `power` may also be zero or NaN. No lane need be wider than the dtype."""
    steps, exponent = decompose(magnitude(x, dtype), dtype)
    unit, scale = normalized(power, dtype)
    product = compose(steps * _nonzero(unit), exponent + (scale + dtype.man_bits), dtype)
    return torch.where(power > dtype.infinity, power, product | sign(x, dtype))


def long_product(m: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
    """The high and the low 53 bits of the product of two integers of 53."""
    half = (1 << 26) - 1
    low = (m & half) * (n & half)
    middle = (m >> 26) * (n & half) + (m & half) * (n >> 26) + (low >> 26)
    high = (m >> 26) * (n >> 26) + (middle >> 26)
    return high >> 1, (high & 1) << 52 | (middle & half) << 26 | low & half


def _composed(steps: Tensor, exponent: Tensor, dtype: DType, to_odd: bool) -> Tensor:
    """`to_odd` holds for a result in the normal range."""
    if to_odd:
        dropped = (1 << (bit_length(steps) - (dtype.man_bits + 1)).clamp_(min=0)) - 1
        steps = (steps | (steps & dropped) + dropped) & ~dropped
    return compose(steps, exponent, dtype)


def mul(x: Tensor, y: Tensor, dtype: DType, to_odd: bool = False) -> Tensor:
    a, b = magnitude(x, dtype), magnitude(y, dtype)
    split = decompose if dtype == FLOAT32 else normalized
    (m, e), (n, f) = split(a.long(), dtype), split(b.long(), dtype)
    if dtype == FLOAT32:
        product = _composed(m * n, e + f, dtype, to_odd)
    else:
        high, low = long_product(m, n)
        steps = high << 5 | low >> 48 | _nonzero(low & ((1 << 48) - 1))
        product = _composed(steps, e + f + 48, dtype, to_odd)
    infinite = torch.maximum(a, b) == dtype.infinity
    invalid = infinite & (torch.minimum(a, b) == 0)
    return _finish(product, x ^ y, infinite, invalid, a, b, dtype)


def div(x: Tensor, y: Tensor, dtype: DType, to_odd: bool = False) -> Tensor:
    a, b = magnitude(x, dtype), magnitude(y, dtype)
    (rest, e), (n, f) = normalized(a.long(), dtype), normalized(b.long(), dtype)
    n = n.clamp(min=1 << dtype.man_bits)
    # Long division, in digits as wide as a lane has room for.
    places, quotient = dtype.man_bits + 1 + _GUARD_BITS, torch.zeros_like(rest)
    for done in range(0, places, 62 - dtype.man_bits):
        digit_bits = min(62 - dtype.man_bits, places - done)
        rest = rest << digit_bits
        digit = torch.div(rest, n, rounding_mode="trunc")
        quotient, rest = (quotient << digit_bits) + digit, rest - digit * n
    result = _composed(quotient | _nonzero(rest), e - f - places, dtype, to_odd)
    result.masked_fill_(b == dtype.infinity, 0)
    infinite = (a == dtype.infinity) | (b == 0)
    return _finish(result, x ^ y, infinite, infinite & (a == b), a, b, dtype)


def add(x: Tensor, y: Tensor, dtype: DType, to_odd: bool = False) -> Tensor:
    swap = magnitude(x, dtype) < magnitude(y, dtype)
    x, y = torch.where(swap, y, x), torch.where(swap, x, y)
    a, b = magnitude(x, dtype), magnitude(y, dtype)
    (m, e), (n, f) = decompose(a, dtype), decompose(b, dtype)
    m, n, gap = m << _GUARD_BITS, n << _GUARD_BITS, (e - f).clamp_(max=dtype.bits - 2)
    aligned = n >> gap | _nonzero(n & ((1 << gap) - 1))
    total = m + negate_where(aligned, negative_mask(x ^ y))
    signs = torch.where(total == 0, x & y, x)
    invalid = (b == dtype.infinity) & (x != y)
    result = _composed(total, e - _GUARD_BITS, dtype, to_odd)
    return _finish(result, signs, a == dtype.infinity, invalid, a, b, dtype)


def sub(x: Tensor, y: Tensor, dtype: DType) -> Tensor:
    return add(x, y ^ -dtype.sign, dtype)


def _finish(
    result: Tensor,
    signs: Tensor,
    infinite: Tensor,
    invalid: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: DType,
) -> Tensor:
    result = result.to(a.dtype).masked_fill_(infinite, dtype.infinity) | sign(signs, dtype)
    return result.masked_fill_(invalid | (torch.maximum(a, b) > dtype.infinity), dtype.nan)
