"""QPyTorch's functions, and those for posits and tables. Their results have no gradient."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from qfast._ops.codes.elements import decode, encode
from qref._formats import check_int

from ... import _tables
from ..._casts import check_rounding, check_tensor, with_scale
from ...qtorch.quant.quant_function import block_quantize, fixed_point_quantize, quantizer
from ..number import FloatingPoint, Posit

__all__ = [
    "act_format_quantize",
    "block_quantize",
    "configurable_table_quantize",
    "configurable_table_quantize_geomean",
    "configurable_table_quantize_rounding_hint",
    "fixed_point_quantize",
    "float_quantize",
    "new_format_quantize",
    "posit_quantize",
    "posit_sigmoid",
    "posit_tanh",
    "posit_tanh_enhanced",
    "quantizer",
]

_CORRECTED_ABOVE, _CORRECTION = 0.7583, 0.06795


def float_quantize(x: Tensor, exp: int, man: int, rounding: str = "stochastic") -> Tensor:
    return FloatingPoint(exp, man)._round(_values(x), rounding)


def posit_quantize(
    x: Tensor, nsize: int, es: int, scale: float = 1.0, rounding: str = "nearest"
) -> Tensor:
    return Posit(nsize, es, scale)._round(_values(x), rounding)


def posit_sigmoid(
    x: Tensor, nsize: int, es: int = 0, scale: float = 1.0, rounding: str = "nearest"
) -> Tensor:
    """The (nsize,0) code, sign flipped and shifted right by 2. The other options are unused."""
    x, nsize = _values(x, rounding), check_int("nsize", nsize, 2, 16)
    largest = 2.0 ** (nsize - 2)
    codes = encode(x.clamp(-largest, largest), f"posit({nsize},0)", check=False).to(torch.int32)
    shifted = ((codes << (16 - nsize)) ^ 0x8000) >> 2
    return decode(shifted, "posit(16,0)", x.dtype, check=False).masked_fill_(x.isnan(), torch.nan)


def posit_tanh(
    x: Tensor, nsize: int, es: int = 0, scale: float = 1.0, rounding: str = "nearest"
) -> Tensor:
    return 2 * posit_sigmoid(2 * _values(x), nsize, rounding=rounding) - 1


def posit_tanh_enhanced(
    x: Tensor, nsize: int, es: int = 0, scale: float = 1.0, rounding: str = "nearest"
) -> Tensor:
    """`posit_tanh`, with its outer parts moved toward the true function."""
    y = posit_tanh(x, nsize, rounding=rounding)
    return torch.where(y.abs() > _CORRECTED_ABOVE, y + _CORRECTION * y.sign(), y).clamp_(-1, 1)


def new_format_quantize(x: Tensor, scale: float = 1.0, rounding: str = "nearest") -> Tensor:
    """To a table of 32 magnitudes for weights."""
    return configurable_table_quantize(x, _tables.FOR_WEIGHTS, scale, rounding)


def act_format_quantize(x: Tensor, scale: float = 1.0, rounding: str = "nearest") -> Tensor:
    """To a table of 32 magnitudes for activations."""
    return configurable_table_quantize(x, _tables.FOR_ACTIVATIONS, scale, rounding)


def configurable_table_quantize(
    x: Tensor, table_lookup: Tensor | Sequence[float], scale: float = 1.0, rounding: str = "nearest"
) -> Tensor:
    """Each magnitude goes to the nearest entry, or on a tie the first. `rounding` is unused."""
    cast = _tables.nearest(tuple(_tables.entries("table_lookup", table_lookup).tolist()))
    return with_scale(partial(_tables.by_magnitude, cast), _values(x, rounding), scale)


def configurable_table_quantize_rounding_hint(
    x: Tensor, table_lookup: Tensor, rounding_hint: Tensor, scale: float = 1.0
) -> Tensor:
    """Each magnitude goes to the last entry whose hint it exceeds, or to zero."""
    table, hints = (
        _tables.entries("table_lookup", table_lookup),
        _tables.entries("rounding_hint", rounding_hint),
    )
    if len(hints) < len(table):
        raise ValueError(f"rounding_hint has {len(hints)} entries, and the table {len(table)}")
    lookup = partial(_tables.by_hints, table, hints[: len(table)])
    return with_scale(partial(_tables.by_magnitude, lookup), _values(x), scale)


def configurable_table_quantize_geomean(
    x: Tensor, table_lookup: Tensor, scale: float = 1.0
) -> Tensor:
    """The hints are 0.0001, and then the geometric means of neighbouring entries."""
    table = _tables.entries("table_lookup", table_lookup)
    hints = torch.cat([table.new_tensor([0.0001]), (table[1:] * table[:-1]).sqrt()])
    return configurable_table_quantize_rounding_hint(x, table, hints, scale)


def _values(x: Tensor, rounding: str = "nearest") -> Tensor:
    check_rounding(rounding)
    return check_tensor(x).detach().contiguous()
