"""`scale=` and `zero_point=`: their checks, and their form for a kernel."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qref._formats import Format


def as_tensor(name: str, value: Any, device: torch.device | str) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) if abs(value) < 2**1023 or isinstance(value, float) else np.inf  # type: ignore[operator]
        return torch.full((), number, dtype=torch.float64, device=device)
    if isinstance(value, np.ndarray | np.generic) and np.can_cast(value.dtype, np.float64):
        return torch.from_numpy(np.array(value, dtype=np.float64)).to(device)
    raise TypeError(
        f"{name} must be a real number, a tensor or an array, got {type(value).__name__}"
    )


def check_shapes(shape: tuple[int, ...], device: torch.device, scale: Any, zero_point: Any) -> None:
    for name, tensor in (("scale", scale), ("zero_point", zero_point)):
        if tensor is None:
            continue
        if tensor.is_complex() or tensor.dtype == torch.bool or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be strided and real, got {tensor.layout} {tensor.dtype}")
        sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.ndim > len(shape) or any(size not in (1, whole) for size, whole in sizes):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to the input's "
                f"{tuple(shape)}"
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")
    if zero_point is not None and zero_point.requires_grad and torch.is_grad_enabled():
        raise ValueError("zero_point has no gradient. Detach it")


def checked_values(
    fmt: Format, wide: bool, scale: Tensor | None, zero_point: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Both in a recipe's own precision, float64 if `wide`. A zero point alone has a scale of 1."""
    if scale is None and zero_point is None:
        return None, None
    working = torch.float64 if wide else torch.float32
    scale = torch.ones((), device="cpu") if scale is None else scale
    scale = scale.detach().resolve_neg().to(working)
    values = scale.numpy()
    if values.size and not 0 < values.min() <= values.max() < np.inf:
        bad = values[~((values > 0) & (values < np.inf))][0]
        raise ValueError(f"scale must be positive and finite in {values.dtype}, got {bad}")
    if zero_point is None:
        return scale, None
    zero_point = zero_point.detach().resolve_neg().double()
    values = zero_point.numpy()
    with np.errstate(invalid="ignore"):
        good = (values >= fmt.min) & (values <= fmt.max) & (np.fmod(values, fmt.eps) == 0)
    if not good.all():
        raise ValueError(f"zero_point must be a value of {fmt}, got {values[~good][0]}")
    return scale, zero_point
