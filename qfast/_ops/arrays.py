"""NumPy arrays in, NumPy arrays out."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qref._formats import Scaled

from .._backends.call import Call, Extras
from .._backends.memory import check_writable, view_of
from .._backends.ndarrays import native_order, numpy_dtype
from .affine import check_given, checked_extras, spread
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
    """`quantize` for an array. It checks the operands in `extras`, and draws the random key.

    A masked array's result has its mask.
    """
    array = native_order(np.asanyarray(x))
    dtype = numpy_dtype(dtype)
    noise = None if extras.noise is None else native_order(np.asarray(extras.noise))
    if noise is not None:
        check_noise(noise, array.shape)
    check_axis_of(call.options.fmt, array.shape, extras.axis)
    scale, zero_point, _, block, tensor_scale = extras[4:]
    given = not (scale is None and zero_point is None and block is None and tensor_scale is None)
    if given:
        fmt, axis = call.options.fmt, extras.axis
        check_given(fmt, array.shape, call.device, axis, scale, zero_point, block, tensor_scale)
    if out is not None:
        check_out_array(out, array.shape, dtype)
    mask = np.ma.getmask(array)
    _check_masks(call, x, extras.noise, out)
    if given:
        scale = _unused_filled(scale, mask, 1, extras)
        zero_point = _unused_filled(zero_point, mask, 0, extras)
        extras = Extras(*extras[:4], scale, zero_point, *extras[6:])
        extras = checked_extras(call.options.fmt, array.dtype == np.float64, extras)
    if out is not None:
        operands = {name: getattr(extras, name) for name in ("scale", "zero_point", "tensor_scale")}
        check_writable(view_of(out), view_of(array), {"noise": noise} | operands)

    key = draw_key(generator, seed, call.device) if call.stochastic and noise is None else 0
    fresh = out is None or not out.dtype.isnative
    result = np.empty_like(array, dtype=dtype.newbyteorder("=")) if fresh else out
    extras = Extras(key, extras.offset, noise, *extras[3:])
    # Backends get plain views, since assigning to a masked array would clear its mask.
    call.run(np.asarray(array), np.asarray(result), extras, fresh)
    if out is not None:
        if fresh:
            np.asarray(out)[...] = result
        if isinstance(x, np.ma.MaskedArray) and isinstance(out, np.ma.MaskedArray) and out is not x:
            out.mask = mask
        return out
    return result[()] if isinstance(x, np.generic) else result.astype(dtype, copy=False)


def _check_masks(call: Call, x: NDArray[Any] | np.generic, noise: Any, out: Any) -> None:
    """Refuses a call in which a masked value would affect a result that is not masked."""
    mask = np.ma.getmask(x)
    if call.stochastic and np.ma.is_masked(noise) and (noise.mask & ~mask).any():
        raise ValueError(
            "noise is masked where the input is not. Mask the input there too, or pass "
            "noise.filled(R) with the random integer R that those elements should get"
        )
    if not np.ma.is_masked(x):
        return
    if isinstance(call.options.fmt, Scaled):
        raise ValueError(
            "the input has masked values, which would set their blocks' scales. Pass x.filled(0), "
            "and put the mask back with np.ma.array(result, mask=x.mask)"
        )
    if out is None or isinstance(out, np.ma.MaskedArray):
        return
    if view_of(out) != view_of(np.asarray(x)):  # `out=x.data` stays under x's own mask
        raise ValueError(
            "the input has masked values, and out cannot hold a mask. Pass a masked array as out"
        )


def _unused_filled(values: Any, mask: Any, neutral: int, extras: Extras) -> torch.Tensor | None:
    """Puts `neutral` for NaN in a scale or zero point, if only masked inputs would meet that NaN.

    `as_tensor` has made each masked value a NaN. A per-row scale that was computed from a masked
    array has one for each row that is masked throughout.
    """
    if values is None or mask is np.ma.nomask:
        return values
    missing = values.isnan()
    met = spread(missing, mask.shape, extras.axis, extras.block).numpy() & ~mask
    return values if met.any() else values.where(~missing, neutral)


def check_out_array(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, as the input is, got {type(out).__name__}")
    if out.dtype.name != dtype.name:
        raise TypeError(f"out has dtype {out.dtype.name}, but the result has dtype {dtype.name}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the input has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
