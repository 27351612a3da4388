"""Runs a kernel on strided memory. The callers have checked every argument."""

from typing import Any

import torch
from numpy.typing import NDArray

from ._call import Call
from ._dtypes import dtype_name
from ._loader import native
from ._memory import view_of

Dense = torch.Tensor | NDArray[Any]


def round_strided(
    call: Call, x: Dense, out: Dense, key: int, offset: int, noise: Dense | None, fresh: bool
) -> None:
    """`fresh` says that `out` was just allocated."""
    src, dst = view_of(x), view_of(out)
    source, strides = native.Noise.seeded(key, offset), [0] * len(src.shape)
    if call.stochastic and noise is not None:
        given = view_of(noise)
        is_signed = dtype_name(noise.dtype).startswith("int")
        source = native.Noise.given(given.address, given.itemsize, is_signed)
        strides = list(given.strides)
    elif call.stochastic and 0 not in src.shape:
        strides = row_major_strides(src.shape)
    call.kernel.strided(
        src.shape, src.address, src.strides, dst.address, dst.strides, source, strides, fresh
    )


def round_tensor(
    call: Call,
    x: torch.Tensor,
    dtype: torch.dtype,
    key: int,
    offset: int,
    noise: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    fresh = out is None
    if out is None:
        out = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
    if noise is None and x.is_contiguous() and (fresh or out.is_contiguous()):
        call.kernel.contiguous(x.data_ptr(), out.data_ptr(), x.numel(), key, offset, fresh)
    else:
        round_strided(call, x, out, key, offset, noise, fresh)
    return out


def row_major_strides(shape: tuple[int, ...]) -> list[int]:
    strides = [1] * len(shape)
    for d in reversed(range(len(shape) - 1)):
        strides[d] = strides[d + 1] * shape[d + 1]
    return strides
