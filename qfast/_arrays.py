"""NumPy arrays in, NumPy arrays out."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._affine import check_shapes, checked_values
from ._call import Call
from ._dense import Extras, round_strided
from ._dtypes import dtype_name
from ._memory import check_writable, view_of
from ._operator import check_axis_of
from ._randomness import check_noise, draw_key


def round_array(
    call: Call,
    x: NDArray[Any] | np.generic,
    dtype: Any,
    generator: torch.Generator | None,
    seed: int | None,
    extras: Extras,
    out: Any,
) -> Any:
    """`extras` holds what the caller gave, unchecked and with no key yet."""
    array = _native_order(np.asanyarray(x))
    dtype = _numpy_dtype(dtype)
    noise = None if extras.noise is None else _native_order(np.asarray(extras.noise))
    if noise is not None:
        check_noise(noise, array.shape)
    check_axis_of(call, array.shape, extras.axis)
    check_shapes(array.shape, torch.device("cpu"), extras.scale, extras.zero_point)
    wide = array.dtype == np.float64
    affine = checked_values(call.options.fmt, wide, extras.scale, extras.zero_point)
    if out is not None:
        _check_out(out, array.shape, dtype)
        check_writable(
            view_of(out),
            view_of(array),
            {"noise": noise, "scale": affine[0], "zero_point": affine[1]},
        )

    key = draw_key(generator, seed) if call.stochastic and noise is None else 0
    fresh = out is None or not out.dtype.isnative
    result = np.empty_like(array, dtype=dtype.newbyteorder("=")) if fresh else out
    round_strided(
        call, array, result, Extras(key, extras.offset, noise, extras.axis, *affine), fresh
    )
    if out is not None:
        if fresh:
            out[...] = result
        return out
    return result[()] if isinstance(x, np.generic) else result.astype(dtype, copy=False)


def to_tensor(x: NDArray[Any] | np.generic) -> torch.Tensor:
    array = np.require(_native_order(np.asarray(x)), requirements=["C", "A", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(x: torch.Tensor) -> NDArray[Any]:
    return x.view(getattr(torch, f"uint{8 * x.itemsize}")).numpy().view(_numpy_dtype(x.dtype))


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
