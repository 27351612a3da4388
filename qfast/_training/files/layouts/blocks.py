"""The steps that the layouts of other libraries share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qfast._ops.codes.elements import decode
from qfast._ops.codes.packed import Packed, pack
from qfast._plan.dtypes import dtype_name
from qref._formats import Fixed

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
E4M3 = torch.float8_e4m3fn

Tensors = dict[str, Tensor]


def part(
    tensors: Tensors, name: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | None] | None
) -> Tensor:
    """The tensor of that name, checked. A size of None allows any."""
    if name not in tensors:
        raise ValueError(f"{name} is missing")
    x = tensors[name]
    if x.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        raise ValueError(f"{name} should be {wanted}, but is {dtype_name(x.dtype)}")
    if shape is not None and not (
        x.ndim == len(shape) and all(a in (None, b) for a, b in zip(shape, x.shape, strict=True))
    ):
        wanted = str(list(shape)).replace("None", "any")
        raise ValueError(f"{name} should have the shape {wanted}, but has {list(x.shape)}")
    return x


def number(tensors: Tensors, name: str) -> Tensor:
    x = part(tensors, name, FLOATS, None)
    if x.numel() != 1:
        raise ValueError(f"{name} should be one number, but has the shape {list(x.shape)}")
    if not x.isfinite().all():
        raise ValueError(f"{name} should be finite, but is {x.item()}")
    return widened(x).reshape(())


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def grid(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    """How many blocks lie along each dimension. `block` has their sides in the last two."""
    return [*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True))]


def spread(scales: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Gives each element its block's scale, in a tensor that broadcasts to `shape`."""
    for dim, side in zip((-2, -1), block, strict=True):
        if side > 1 and scales.shape[dim] > 1:
            scales = scales.repeat_interleave(side, dim).narrow(dim, 0, shape[dim])
    return scales


def unpacked_rows(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of a matrix, whose lowest bits come first."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    data = functional.pad(data, (0, -data.shape[1] % bits))
    shape = (len(data), data.shape[1] * 8 // bits)
    dtypes: dict[str, Any] = {"dtype": torch.float32, "source_dtype": torch.float32}
    fmt = Fixed(bits, signed=False)
    return Packed(format=fmt, shape=shape, axis=-1, data=data.flatten(), **dtypes).codes()[
        :, :count
    ]


def packed_rows(codes: Tensor, bits: int) -> Tensor:
    """The inverse, in as many int32 words as each row needs."""
    rows, count = codes.shape
    data = pack(functional.pad(codes.float(), (0, -count % 32)), Fixed(bits, signed=False)).data
    return data.view(torch.int32).view(rows, -1)[:, : math.ceil(count * bits / 32)].contiguous()


def small_floats(data: Tensor, element: str, bits: int) -> Tensor:
    """The values of a matrix whose bytes are full of FP4 or FP6 codes."""
    if data.shape[1] * 8 % bits:
        raise ValueError(f"rows of {data.shape[1]} bytes are not whole codes of {element}")
    return decode(unpacked_rows(data, bits, data.shape[1] * 8 // bits), element)


def powers_of_two(codes: Tensor) -> Tensor:
    return decode(codes.view(torch.uint8), "e8m0")
