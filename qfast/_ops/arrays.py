"""NumPy arrays in, NumPy arrays out."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._backends.call import Call, Extras
from .._backends.memory import check_writable, view_of
from .._backends.ndarrays import native_order, numpy_dtype
from .affine import check_shapes, checked_values
from .operator import check_axis_of
from .randomness import check_noise, draw_key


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
    array = native_order(np.asanyarray(x))
    dtype = numpy_dtype(dtype)
    noise = None if extras.noise is None else native_order(np.asarray(extras.noise))
    if noise is not None:
        check_noise(noise, array.shape)
    check_axis_of(call.options.fmt, array.shape, extras.axis)
    check_shapes(array.shape, call.device, extras.scale, extras.zero_point)
    wide = array.dtype == np.float64
    affine = checked_values(call.options.fmt, wide, extras.scale, extras.zero_point)
    if out is not None:
        _check_out(out, array.shape, dtype)
        check_writable(
            view_of(out),
            view_of(array),
            {"noise": noise, "scale": affine[0], "zero_point": affine[1]},
        )

    key = draw_key(generator, seed, call.device) if call.stochastic and noise is None else 0
    fresh = out is None or not out.dtype.isnative
    result = np.empty_like(array, dtype=dtype.newbyteorder("=")) if fresh else out
    call.run(array, result, Extras(key, extras.offset, noise, extras.axis, *affine), fresh)
    if out is not None:
        if fresh:
            out[...] = result
        return out
    return result[()] if isinstance(x, np.generic) else result.astype(dtype, copy=False)


def _check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, as the input is, got {type(out).__name__}")
    if out.dtype.name != dtype.name:
        raise TypeError(f"out has dtype {out.dtype.name}, but the result has dtype {dtype.name}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the input has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
