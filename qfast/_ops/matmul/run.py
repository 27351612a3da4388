"""Runs a checked product on a backend. Values are float64 bits in int64, which any device has."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qfast._backends.call import NO_EXTRAS, Call, Extras
from qfast._backends.prepare import prepare
from qfast._plan.dtypes import FLOAT64
from qfast._plan.plan import Task
from qfast._plan.summing import Matrices, Summing, summing_for
from qfast._plan.units import scale_blocks
from qref._formats import Accumulator, Format, MatrixUnit, Scaled, display_name

from .shapes import Shapes, as_matrices

# Between these, no product of two float64s overflows or loses a bit to underflow.
REACH = 450
_LEAST, _GREATEST = ((FLOAT64.bias + exponent) << FLOAT64.man_bits for exponent in (-REACH, REACH))

_SPARE = 8  # the kernels read up to a vector past the end of b

_NEAREST, _DECODING = ("nearest_even", "standard", 32), Task(reads_codes=1)
_IN_FLOAT32 = Accumulator("float32", product="float32")
_ONE, _NEGATIVE_ZERO = FLOAT64.bias << FLOAT64.man_bits, -FLOAT64.sign


class Scales(NamedTuple):
    """The codes of both operands' block scales, and any tensor scales."""

    a: Tensor
    b: Tensor
    whole_a: Tensor | None
    whole_b: Tensor | None


def run(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    how: Accumulator | MatrixUnit,
    shapes: Shapes,
    key: int | Tensor,
    dtype: torch.dtype,
    check: bool,
    scales: Scales | None = None,
) -> Tensor:
    formats = how.elements if isinstance(how, MatrixUnit) else (None, None)
    a, b = as_matrices(a, b)
    left, right = _operand("a", a, formats[0], check), _operand("b", b, formats[1], check)
    options = (how.fmt, "nearest_even", "standard")
    if isinstance(how, Accumulator):
        options = (how.fmt, how.rounding, how.overflow)

    totals = a.new_zeros(shapes.result, dtype=torch.int64)
    # An empty sum is zero, which is rounded as c would be.
    start = a.new_zeros(()) if c is None and shapes.length == 0 else c
    if start is not None:
        call = prepare(*options, 32, start.dtype, torch.float64, None, start.device)
        call.run(start.expand(shapes.result), totals, Extras(key), False)
    which = torch.stack([_numbered(x).expand(shapes.batch) for x in (a, b)], -1)
    sizes = (math.prod(shapes.batch), *shapes[1:4])
    matrices = Matrices(left, right, which.contiguous(), totals, sizes, key)

    # Each total is a value of the format, so this rounding only stores it.
    call = prepare(how.fmt, "nearest_even", options[2], 32, torch.float64, dtype, None, a.device)
    if not totals.numel():
        return call.round(totals, dtype, NO_EXTRAS)
    summing = summing_for(how, torch.float64 in (a.dtype, b.dtype))
    if scales is not None:
        assert isinstance(how, MatrixUnit)
        of_a, of_b = _scale_values(scales, how, summing.unit.scale_block, shapes.length)
        matrices = matrices._replace(a_scales=of_a, b_scales=of_b)
        if scales.whole_a is not None or scales.whole_b is not None:
            call = prepare("float32", *_NEAREST, torch.float64, dtype, None, a.device)
            _sum_and_scale(call, summing, matrices, scales, c)
            return call.round(totals, dtype, NO_EXTRAS)
    call.matmul(summing, matrices)
    return call.round(totals, dtype, NO_EXTRAS)


def _scale_values(scales: Scales, how: MatrixUnit, common: int, length: int) -> list[Tensor]:
    """Without their signs, and with one for each `common` elements."""
    values = []
    grids = zip(as_matrices(scales.a, scales.b), (-1, -2), scale_blocks(how), strict=True)
    for (codes, axis, block), fmt in zip(grids, how.inputs or (), strict=True):
        assert isinstance(fmt, Scaled)
        starts = torch.arange(0, length, common, device=codes.device)
        spread = codes if block == common else codes.index_select(axis, starts // block)
        bits = _filled_by(
            prepare(fmt.scale, *_NEAREST, torch.float32, torch.float64, _DECODING, codes.device),
            spread,
        )
        values.append(bits.bitwise_and_(FLOAT64.sign - 1))
    return values


def _sum_and_scale(
    call: Call, summing: Summing, matrices: Matrices, scales: Scales, c: Tensor | None
) -> None:
    """Unless the tensor scales' product is 1, it multiplies a sum from zero, and then c is added.
    That choice is made on the device."""
    totals = matrices.totals
    one = totals.new_ones((), dtype=torch.float32)
    first, second = (_bits(one if x is None else x, "float32") for x in scales[2:])
    alpha = _multiply_add(call, first, second, totals.new_full((1,), _NEGATIVE_ZERO))
    is_one = alpha[0] == _ONE
    totals.mul_(is_one)
    call.matmul(summing, matrices)

    count = totals.numel()
    addends = totals.new_full((count,), _NEGATIVE_ZERO)
    if c is not None:
        addends = torch.where(is_one, addends, _bits(c.expand(totals.shape), "float32")[:count])
    sums = torch.cat([totals.view(-1), totals.new_zeros(_SPARE)])
    totals.view(-1).copy_(_multiply_add(call, alpha, sums, addends))


def _multiply_add(call: Call, factor: Tensor, values: Tensor, addends: Tensor) -> Tensor:
    """Adds one factor times each value to `addends`, in two float32 operations. They are a product
    of length 1, since torch's own would obey flush-to-zero."""
    sizes = (1, 1, 1, len(addends))
    matrices = Matrices(factor, values, addends.new_zeros(2), addends, sizes, 0)
    call.matmul(summing_for(_IN_FLOAT32, False), matrices)
    return addends


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(math.prod(x.shape[:-2]), device=x.device).view(x.shape[:-2])


def _bits(x: Tensor, fmt: Format | str) -> Tensor:
    """`x` in a format."""
    return _filled_by(prepare(fmt, *_NEAREST, x.dtype, torch.float64, None, x.device), x)


def _filled_by(call: Call, x: Tensor) -> Tensor:
    """The call's results, dense and flat."""
    bits = x.new_empty(x.numel() + _SPARE, dtype=torch.int64)
    bits[x.numel() :] = 0
    call.run(x, bits[: x.numel()].view(x.shape), NO_EXTRAS, False)
    return bits


def _operand(name: str, x: Tensor, fmt: Format | None, check: bool) -> Tensor:
    bits = _bits(x, fmt or "float64")
    if fmt is not None and check:
        # Shifting drops the sign, so that a format need not have -0.
        wrong = _bits(x, "float64").bitwise_xor_(bits).bitwise_left_shift_(1)
        why = f"is not a value of {display_name(fmt)}"
        why += ". Round it first, or give check=False to have it rounded"
    elif fmt is None and x.dtype == torch.float64:
        size = bits & (FLOAT64.sign - 1)
        wrong = (size != 0) & (size < _LEAST) | (size > _GREATEST) & (size < FLOAT64.infinity)
        why = f"is outside 2^-{REACH} to 2^{REACH}, where products are exact"
        bits.masked_fill_(wrong, FLOAT64.nan)
    else:
        return bits
    if check and wrong.count_nonzero():
        raise ValueError(f"{name} holds {x.flatten()[wrong.nonzero()[0, 0]].item()!r}, which {why}")
    return bits
