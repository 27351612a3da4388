"""The scales of a packed tensor's blocks. Their float64 values travel as bits, in int64."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfast._backends.call import NO_EXTRAS, Extras, kept_arrays
from qfast._backends.prepare import prepare
from qfast._plan.dtypes import DType, kernel_dtype, signed_dtype, torch_dtype
from qfast._plan.extent import has_zero
from qfast._plan.plan import Task
from qref._formats import Format, Scaled, short_name

from .elements import code_dtype, encode

_EXACT = ("nearest_even", "standard", 32)


class BlockScales(NamedTuple):
    """The fields of `Packed` that have these names."""

    scales: Tensor
    tensor_scale: Tensor | None
    zero_blocks: Tensor | None
    zero_points: Tensor | None = None


def kept_parts(
    fmt: Scaled, found: Tensor, grid: tuple[int, ...], precision: torch.dtype, check: bool
) -> BlockScales:
    """From what a kernel wrote to `Extras.block_scales`."""
    kept = kept_arrays(found, grid)
    codes, accepted = _codes_of(kept.scales, fmt.scale)
    if check and not accepted:
        raise ValueError(
            f"a block holds NaN or infinity, and its scale {fmt.scale} has no code for NaN"
        )
    tensor_scale = zero_points = None
    if fmt._rule._has_tensor_scale:
        call = prepare("float64", *_EXACT, torch.float64, precision, None, found.device)
        tensor_scale = call.round(kept.tensor_scale, precision, NO_EXTRAS)
    if fmt._rule._has_zero_point:
        zero_points, _ = _codes_of(kept.zero_points.view(grid), fmt.element)
    zero_blocks = None if has_zero(fmt.element) else kept.amax == 0
    return BlockScales(codes, tensor_scale, zero_blocks, zero_points)


def _codes_of(bits: Tensor, fmt: Format) -> tuple[Tensor, bool | Tensor]:
    """And whether each value has one."""
    codes = torch.empty_like(bits, dtype=code_dtype(fmt))
    task = Task(writes_codes=codes.itemsize)
    call = prepare(fmt, *_EXACT, torch.float64, torch.float64, task, bits.device)
    return codes, call.run(bits, codes, NO_EXTRAS, fresh=True)


@lru_cache(maxsize=16)
def codes_of_bfloat16(scale: Format) -> NDArray[np.uint8]:
    """For a scale format of one byte, the code of each bfloat16 that has no sign bit."""
    values = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    return np.array(encode(values, scale, check=False), np.uint8)


def factors(
    fmt: Scaled, blocks: BlockScales, precision: torch.dtype, working: DType, check: bool
) -> Tensor:
    """What each block's elements are multiplied by, as the working dtype's bits."""
    codes, tensor_scale, zero_blocks, _ = blocks
    bits = torch.empty_like(codes, dtype=signed_dtype(working.bits // 8))
    task = Task(scale=tensor_scale is not None, reads_codes=codes.itemsize)
    call = prepare(fmt.scale, *_EXACT, precision, torch_dtype(working), task, codes.device)
    scale = None if tensor_scale is None else _as_bits(tensor_scale, call.plan.working)
    accepted = call.run(codes, bits, Extras(scale=scale), fresh=True)
    if check and not accepted:
        raise ValueError(f"packed scales hold a code outside {short_name(fmt.scale)}")
    if tensor_scale is not None:
        largest = working.pattern(kernel_dtype("dtype", precision).max)
        bits.masked_fill_(bits == working.infinity, largest)
    return bits if zero_blocks is None else bits.masked_fill_(zero_blocks, 0)


def _as_bits(x: Tensor, working: DType) -> Tensor:
    """By our own kernel, since torch's conversion would obey flush-to-zero."""
    bits = torch.empty_like(x, dtype=signed_dtype(working.bits // 8))
    call = prepare("float64", *_EXACT, x.dtype, torch_dtype(working), None, x.device)
    call.run(x, bits, NO_EXTRAS, fresh=True)
    return bits
