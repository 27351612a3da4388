"""Runs a checked product on a backend. Values are float64 bits in int64, which any device has."""

import math

import torch
from torch import Tensor

from qfast._backends.call import NO_EXTRAS, Extras
from qfast._backends.prepare import prepare
from qfast._plan.dtypes import FLOAT64
from qfast._plan.summing import Matrices, summing_for
from qref._formats import Accumulator, Format, TensorCore, display_name

from .shapes import Shapes, as_matrices

# Between these, no product of two float64s overflows or loses a bit to underflow.
REACH = 450
_LEAST, _GREATEST = ((FLOAT64.bias + exponent) << FLOAT64.man_bits for exponent in (-REACH, REACH))

_SPARE = 8  # the kernels read up to a vector past the end of b


def run(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    how: Accumulator | TensorCore,
    shapes: Shapes,
    key: int | Tensor,
    dtype: torch.dtype,
    check: bool,
) -> Tensor:
    formats = how.inputs if isinstance(how, TensorCore) and how.inputs else (None, None)
    a, b = as_matrices(a, b)
    left, right = _operand("a", a, formats[0], check), _operand("b", b, formats[1], check)
    options = (how.fmt, "nearest_even", "standard")
    if isinstance(how, Accumulator):
        options = (how.fmt, how.rounding, how.overflow)

    totals = a.new_zeros(shapes.result, dtype=torch.int64)
    if c is None and shapes.length == 0:  # an empty sum is zero, which is rounded as c would be
        c = a.new_zeros(())
    if c is not None:
        call = prepare(*options, 32, c.dtype, torch.float64, None, c.device)
        call.run(c.expand(shapes.result), totals, Extras(key), False)
    which = torch.stack([_numbered(x).expand(shapes.batch) for x in (a, b)], -1)
    sizes = (math.prod(shapes.batch), *shapes[1:4])

    # Each total is a value of the format, so this rounding only stores it.
    call = prepare(how.fmt, "nearest_even", options[2], 32, torch.float64, dtype, None, a.device)
    if totals.numel():
        summing = summing_for(how, torch.float64 in (a.dtype, b.dtype))
        call.matmul(summing, Matrices(left, right, which.contiguous(), totals, sizes, key))
    return call.round(totals, dtype, NO_EXTRAS)


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(math.prod(x.shape[:-2]), device=x.device).view(x.shape[:-2])


def _bits(x: Tensor, fmt: Format | str) -> Tensor:
    """`x` in a format, dense and flat."""
    bits = x.new_empty(x.numel() + _SPARE, dtype=torch.int64)
    bits[x.numel() :] = 0
    call = prepare(fmt, "nearest_even", "standard", 32, x.dtype, torch.float64, None, x.device)
    call.run(x, bits[: x.numel()].view(x.shape), NO_EXTRAS, False)
    return bits


def _operand(name: str, x: Tensor, fmt: Format | None, check: bool) -> Tensor:
    bits = _bits(x, fmt or "float64")
    if fmt is not None and check:
        # Doubling drops the sign, so that a format need not have -0.
        wrong, why = bits << 1 != _bits(x, "float64") << 1, f"is not a value of {display_name(fmt)}"
        why += ". Round it first, or give check=False to have it rounded"
    elif fmt is None and x.dtype == torch.float64:
        size = bits & (FLOAT64.sign - 1)
        wrong = (size != 0) & (size < _LEAST) | (size > _GREATEST) & (size < FLOAT64.infinity)
        why = f"is outside 2^-{REACH} to 2^{REACH}, where products are exact"
        bits.masked_fill_(wrong, FLOAT64.nan)
    else:
        return bits
    if check and wrong.any():
        raise ValueError(f"{name} holds {x.flatten()[wrong.nonzero()[0, 0]].item()!r}, which {why}")
    return bits
