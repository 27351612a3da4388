"""Checks the scales and zero points that a caller gives, and makes them ready for a kernel."""

import math
from array import array
from functools import lru_cache
from numbers import Rational, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qref._formats import Format, check_given_block, check_int, check_tensor_scale

from .._backends.call import NO_EXTRAS, Extras
from .._backends.prepare import prepare
from .._plan.dtypes import FLOAT32, FLOAT64, signed_dtype, torch_dtype
from .._plan.geometry import broadcasts_to
from .._torch import is_faking, kept_on

# Between these a scale is a normal float32, whichever way it rounds.
_LEAST, _MOST = 2.0**-126, 2.0**127


def are_ordinary_numbers(scale: object, zero_point: object) -> bool:
    """Whether `checked_numbers` takes them. Any others go through `as_tensor`."""
    return (
        scale is None or ((type(scale) is float or type(scale) is int) and _LEAST <= scale <= _MOST)
    ) and (
        zero_point is None
        or ((type(zero_point) is int or type(zero_point) is float) and abs(zero_point) <= _MOST)
    )


def checked_numbers(
    fmt: Format, wide: bool, scale: float | None, zero_point: float | None
) -> tuple[float, float | None]:
    """`checked_values` for ordinary numbers. A tensor costs more to make than a small call does."""
    scale = 1.0 if scale is None else float(scale) if wide else array("f", (scale,))[0]
    if zero_point is None:
        return scale, None
    zero_point = float(zero_point)
    if not fmt.min <= zero_point <= fmt.max or math.fmod(zero_point, fmt.eps):
        raise _bad_zero_point(zero_point, fmt)
    return scale, zero_point


def as_tensor(name: str, value: Any, device: torch.device) -> Tensor | None:
    """A single number stays on the CPU, where checking it does not wait for a device.

    A masked value becomes NaN, which `checked_values` refuses, so what the mask hid is never used.
    """
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        number = np.inf if isinstance(value, Rational) and abs(value) >= 2**1023 else float(value)  # type: ignore[operator]
        return torch.full((), number, dtype=torch.float64, device="cpu")
    if isinstance(value, np.ndarray | np.generic) and np.can_cast(value.dtype, np.float64):
        values = np.array(value, dtype=np.float64)
        if isinstance(value, np.ma.MaskedArray):
            values[np.ma.getmaskarray(value)] = np.nan
        if device.type == "cpu" or not values.ndim:
            return torch.from_numpy(values)
        if torch.compiler.is_compiling() or is_faking():
            return torch.from_numpy(values).to(device)
        return _copied_once(values.tobytes(), values.shape, device)
    raise TypeError(
        f"{name} must be a real number, a tensor or an array, got {type(value).__name__}"
    )


@lru_cache(maxsize=1024)
def _copied_once(data: bytes, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a `Cast` passes the same array on every step and a copy waits for the GPU."""
    return kept_on(device, np.frombuffer(data).reshape(shape).copy())


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """Moves a CPU scalar by multiplying with it: unlike a copy, that does not wait for the GPU."""
    return x if x.device == device else torch.ones((), dtype=x.dtype, device=device) * x


def check_block(block: object) -> int | None:
    return None if block is None else check_int("block", block, 1, 2**63 - 1)


def check_given(
    fmt: Format,
    shape: tuple[int, ...],
    device: torch.device,
    axis: int,
    scale: Any,
    zero_point: Any,
    block: int | None = None,
    tensor_scale: Tensor | float | None = None,
) -> None:
    """All but the values, for an input of this shape."""
    target, whose = shape, "the input's"
    if block is not None:
        check_given_block(block, fmt, scale is not None or zero_point is not None)
        check_int("axis", axis, -max(len(shape), 1), max(len(shape), 1) - 1)
        grid = list(shape)
        if grid:
            grid[axis] = (grid[axis] + (block - 1)) // block
        target, whose = tuple(grid), "the grid of blocks,"
    for name, tensor in (("scale", scale), ("zero_point", zero_point)):
        if not isinstance(tensor, Tensor):
            continue
        _check_operand(name, tensor, device)
        if not broadcasts_to(tensor.shape, target):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {whose} "
                f"{tuple(target)}"
            )
    if tensor_scale is None:
        return
    check_tensor_scale(fmt)
    if not isinstance(tensor_scale, Tensor):
        return
    _check_operand("tensor_scale", tensor_scale, device)
    if tensor_scale.numel() != 1:
        raise ValueError(f"tensor_scale must be one number, got shape {tuple(tensor_scale.shape)}")


def _check_operand(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.is_complex() or tensor.dtype == torch.bool or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be strided and real, got {tensor.layout} {tensor.dtype}")
    if tensor.device != device and not (tensor.is_cpu and tensor.ndim == 0):
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")
    if name != "scale" and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} has no gradient. Detach it")


def spread(given: Tensor, shape: tuple[int, ...], axis: int, block: int | None) -> Tensor:
    """Repeats each block's entry for its elements, so that it broadcasts to an input's shape."""
    dim = _blocked_dim(given.shape, len(shape), axis, block)
    if block is None or dim is None:
        return given
    return given.index_select(dim, torch.arange(shape[dim], device=given.device) // block)


def sum_to_given(x: Tensor, given: tuple[int, ...], axis: int, block: int | None) -> Tensor:
    """Adds the elements that share each entry of a scale whose shape is `given`."""
    dim = _blocked_dim(given, x.ndim, axis, block)
    if block is not None and dim is not None:
        padding = [0, 0] * (-1 - dim) + [0, given[dim] * block - x.shape[dim]]
        x = torch.nn.functional.pad(x, padding).unflatten(dim, (given[dim], block)).sum(dim)
    return x.sum_to_size(given)


def _blocked_dim(given: tuple[int, ...], ndim: int, axis: int, block: int | None) -> int | None:
    """`axis` counted from the end, unless broadcasting alone takes each entry to its elements."""
    dim = axis - ndim if axis >= 0 else axis
    return dim if block is not None and 0 < -dim <= len(given) and given[dim] != 1 else None


def checked_extras(fmt: Format, wide: bool, extras: Extras, reads: bool = False) -> Extras:
    """With `checked_values` applied to its tensors. A tensor scale is treated as a scale is."""
    key, offset, noise, axis, scale, zero_point, kept, block, tensor_scale = extras
    if isinstance(tensor_scale, Tensor):
        tensor_scale = _checked_scale("tensor_scale", wide, tensor_scale.reshape(()), reads)
    affine = checked_values(fmt, wide, scale, zero_point, reads)  # type: ignore[arg-type]
    return Extras(key, offset, noise, axis, *affine, kept, block, tensor_scale)


def checked_values(
    fmt: Format, wide: bool, scale: Tensor | None, zero_point: Tensor | None, reads: bool = False
) -> tuple[Tensor | None, Tensor | None]:
    """The scale, as float64 if `wide` and otherwise as float32, and the zero point.

    A zero point with no scale gets a scale of 1. A bad value on the CPU raises ValueError. Checking
    one on another device means waiting for that device, so it is done only if `reads`. Otherwise
    the bad value's scale becomes NaN, and so do its results.
    """
    if scale is None and zero_point is None:
        return None, None
    scale = torch.ones((), device="cpu") if scale is None else scale
    scale = _checked_scale("scale", wide, scale, reads)
    if zero_point is None:
        return scale, None
    zero_point = zero_point.detach().resolve_neg()
    if zero_point.is_cpu or reads:
        _check_zero_point(zero_point.cpu(), fmt)
    else:
        scale = torch.where(_is_value(zero_point, fmt), scale, math.nan)
    return scale, zero_point


def _checked_scale(name: str, wide: bool, scale: Tensor, reads: bool) -> Tensor:
    precision = FLOAT64 if wide else FLOAT32
    scale = scale.detach().resolve_neg().to(torch_dtype(precision))
    if scale.is_cpu or reads:
        _check_scale(name, scale.cpu())
        return scale
    bits = scale.view(signed_dtype(scale.itemsize))
    return scale.masked_fill((bits <= 0) | (bits >= precision.infinity), math.nan)


def _check_scale(name: str, scale: Tensor) -> None:
    if not scale.ndim and _LEAST <= scale.item() <= _MOST:
        return
    values = scale.numpy()
    if values.size and not 0 < values.min() <= values.max() < np.inf:
        bad = values[~((values > 0) & (values < np.inf))][0]
        raise ValueError(
            f"{name} must be positive and finite in {values.dtype}, got {bad}{_mask_advice(bad, 1)}"
        )


def _check_zero_point(zero_point: Tensor, fmt: Format) -> None:
    values = zero_point.double().numpy()
    with np.errstate(all="ignore"):
        # The step is a power of two, so this is exact. fmod would take as long as the rounding.
        nearest = np.rint(values / fmt.eps) * fmt.eps
        good = (values >= fmt.min) & (values <= fmt.max) & (nearest == values)
    if not good.all():
        raise _bad_zero_point(values[~good][0], fmt)


def _bad_zero_point(bad: float, fmt: Format) -> ValueError:
    return ValueError(f"zero_point must be a value of {fmt}, got {bad}{_mask_advice(bad, 0)}")


def _mask_advice(bad: float, neutral: int) -> str:
    advice = f". A masked value counts as NaN: for a masked array, pass its .filled({neutral})"
    return advice if math.isnan(bad) else ""


def _is_value(x: Tensor, fmt: Format) -> Tensor:
    """Which elements are values of a `Fixed` format, found without float64 or a device read."""
    if x.is_floating_point():
        call = prepare(fmt, "toward_zero", "saturate", 32, x.dtype, x.dtype, None, x.device)
        return call.round(x, x.dtype, NO_EXTRAS) == x
    x, most = x.long(), 1 << 62
    low, high, step = max(math.ceil(fmt.min), -most), min(int(fmt.max), most), min(fmt.eps, most)
    return (x >= low) & (x <= high) & (x & (math.ceil(step) - 1) == 0)
