"""Between IEEE bit patterns and exact numbers, steps * 2^exponent."""

import torch
from torch import Tensor

from qfast._plan.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, kernel_dtype, signed_dtype


def width(x: Tensor) -> int:
    return 8 * x.itemsize


def negative_mask(x: Tensor) -> Tensor:
    """All ones where `x` is below zero."""
    return x >> (width(x) - 1)


def magnitude(x: Tensor, dtype: DType) -> Tensor:
    return x & (dtype.sign - 1)


def sign(x: Tensor, dtype: DType) -> Tensor:
    return x & -dtype.sign


def negate_where(x: Tensor, mask: Tensor) -> Tensor:
    return (x ^ mask) - mask


def look_up(array: Tensor, index: Tensor) -> Tensor:
    """Always a copy. A bare 0-d index would be read back from its device, and give a view."""
    return array[index[None]][0]


def shift(x: Tensor, count: Tensor) -> Tensor:
    """Left, or right for a negative count. `x` is not negative."""
    most = width(x) - 1
    return x << count.clamp(0, most) >> (-count).clamp_(0, most)


def bit_length(x: Tensor) -> Tensor:
    """Of an integer that is not negative. Zero gives 1."""
    x = x | 1
    # The conversion may have rounded up to the next power of two.
    length = (x.to(torch.float32).view(torch.int32) >> 23).to(x.dtype) - 127
    return length + (x >> length)


def decompose(a: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """A magnitude's steps and exponent. Infinity counts as the next power of two."""
    binades = (a >> dtype.man_bits).clamp_(min=1).sub_(1)
    return a - (binades << dtype.man_bits), binades + dtype.quantum


def normalized(a: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """As `decompose`, with a subnormal's leading bit moved up to where the hidden bit is."""
    steps, exponent = decompose(a, dtype)
    missing = dtype.man_bits + 1 - bit_length(steps)
    return steps << missing, exponent - missing


def normalize(a: Tensor, dtype: DType) -> Tensor:
    """Gives a subnormal its leading bit and an exponent field of zero or less."""
    steps, exponent = normalized(a, dtype)
    return steps + ((exponent - dtype.quantum) << dtype.man_bits)


def denormalize(pattern: Tensor, dtype: DType) -> Tensor:
    hidden = 1 << dtype.man_bits
    subnormal = shift(pattern & (hidden - 1) | hidden, (pattern >> dtype.man_bits) - 1)
    return torch.where(pattern < hidden, subnormal, pattern)


def compose(steps: Tensor, exponent: Tensor | int, dtype: DType) -> Tensor:
    """The nearest magnitude, ties to even. `steps` leaves the top three bits of its lanes clear."""
    last = (bit_length(steps) + (exponent - dtype.man_bits - 1)).clamp_(min=dtype.quantum)
    drop = last - exponent
    right = drop.clamp(0, width(steps) - 2)
    kept = steps << drop.neg_().clamp_(min=0)
    mask = (1 << right) - 1
    kept += (mask + (kept >> right & 1)) >> 1
    binades = last.sub_(dtype.quantum).clamp_(max=2 * dtype.bias)
    pattern = (binades << dtype.man_bits) + (kept >> right).clamp_(max=2 << dtype.man_bits)
    # One less, so that a carry out of the top binade cannot reach the sign.
    return (pattern - 1).clamp_(max=dtype.infinity - 1).add_(1) & negative_mask(-steps)


def convert(x: Tensor, source: DType, target: DType) -> Tensor:
    """From float32 to float64 or back, to nearest even. NaN becomes the positive quiet one."""
    if source == target:
        return x
    x = x.to(torch.int64)
    a = magnitude(x, source)
    finite = compose(*decompose(a, source), target)
    result = finite.masked_fill_(a == source.infinity, target.infinity) | sign(x >> 63, target)
    return result.masked_fill_(a > source.infinity, target.nan).to(signed_dtype(target.bits // 8))


def load(x: Tensor, source: DType, working: DType) -> Tensor:
    """The working dtype's patterns for a tensor that holds `source`, or its bits."""
    if source == BFLOAT16:
        return convert(x.view(torch.int16).to(torch.int32) << 16, FLOAT32, working)
    if source == FLOAT16:  # all of its values are normal in float32
        return convert(x.to(torch.float32).view(torch.int32), FLOAT32, working)
    return convert(x.view(signed_dtype(x.itemsize)), source, working)


def store(x: Tensor, working: DType, target: DType) -> Tensor:
    """The bits of `target`, which holds every value of `x`."""
    if target == BFLOAT16:
        return (convert(x, working, FLOAT32) >> 16).to(torch.int16)
    if target == FLOAT16:
        return convert(x, working, FLOAT32).view(torch.float32).to(torch.float16).view(torch.int16)
    return convert(x, working, target)


def patterns_of(values: Tensor, working: DType) -> Tensor:
    """For real numbers of any dtype, which the working dtype holds."""
    if values.is_floating_point():
        return load(values, kernel_dtype("a scale", values.dtype), working)
    integers = values.to(torch.int64)
    patterns = compose(integers.abs(), 0, working) | sign(integers >> 63, working)
    return patterns.to(signed_dtype(working.bits // 8))
