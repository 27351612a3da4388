"""NumPy arrays in, NumPy arrays out."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._call import Call
from ._dense import round_strided
from ._dtypes import dtype_name
from ._memory import check_writable, view_of
from ._randomness import check_noise, draw_key


def round_array(
    call: Call,
    x: NDArray[Any] | np.generic,
    dtype: Any,
    generator: torch.Generator | None,
    seed: int | None,
    offset: int,
    noise: Any,
    out: Any,
) -> Any:
    array = _native_order(np.asanyarray(x))
    dtype = _numpy_dtype(dtype)
    if noise is not None:
        noise = _native_order(np.asarray(noise))
        check_noise(noise, array.shape)
    if out is not None:
        _check_out(out, array.shape, dtype)
        check_writable(view_of(out), view_of(array), None if noise is None else view_of(noise))

    key = draw_key(generator, seed) if call.stochastic and noise is None else 0
    fresh = out is None or not out.dtype.isnative
    result = np.empty_like(array, dtype=dtype.newbyteorder("=")) if fresh else out
    round_strided(call, array, result, key, offset, noise, fresh)
    if out is not None:
        if fresh:
            out[...] = result
        return out
    return result[()] if isinstance(x, np.generic) else result.astype(dtype, copy=False)


def _native_order(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        return np.dtype(dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        raise TypeError(f"NumPy has no {dtype_name(dtype)} until ml_dtypes is imported") from None


def _check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, as the input is, got {type(out).__name__}")
    if out.dtype.name != dtype.name:
        raise TypeError(f"out has dtype {out.dtype.name}, but the result has dtype {dtype.name}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the input has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
