"""The scales and zero points that a caller gives."""

from typing import Any

import numpy as np

from .._core.exact import Exact, exact
from .._formats import Format, check_given_block, check_int, check_tensor_scale
from .._rounding.precision import Precision
from .._rounding.request import as_array, unmasked


def given_scales(x: Any, scale: Any, zero_point: Any, block: int | None, axis: int) -> list[Any]:
    """Nothing, a scale, or a scale and a zero point. They broadcast to `x`."""
    if scale is None and zero_point is None:
        return []
    given = {"scale": 1 if scale is None else scale}
    given |= {} if zero_point is None else {"zero_point": zero_point}
    shape = as_array(x).shape
    grid, wanted = list(shape), "the input's shape"
    if block is not None:
        axis = check_int("axis", axis, -max(len(shape), 1), max(len(shape), 1) - 1)
    if block is not None and shape:
        grid[axis] = -(-shape[axis] // block)
        wanted = f"{tuple(grid)}, which has one for each block of {block} along axis {axis}"
    for role, operand in given.items():
        array = unmasked(role, operand)
        try:
            array = np.broadcast_to(array, grid)
        except ValueError:
            raise ValueError(f"{role} does not broadcast to {wanted}") from None
        if block is not None and shape:
            given[role] = array.take(np.arange(shape[axis]) // block, axis)
    return list(given.values())


def given_block(block: object, fmt: Format, scale: Any, zero_point: Any) -> int | None:
    if block is None:
        return None
    return check_given_block(block, fmt, scale is not None or zero_point is not None)


def given_tensor_scale(tensor_scale: Any, fmt: Format, precision: Precision) -> Exact | None:
    if tensor_scale is None:
        return None
    check_tensor_scale(fmt)
    array = unmasked("tensor_scale", tensor_scale)
    if array.size != 1:
        raise ValueError(f"tensor_scale must be one number, got shape {array.shape}")
    t = precision.number(exact(array.ravel().tolist()[0]))
    if t.kind != "finite" or t.value <= 0:
        raise ValueError(
            f"tensor_scale must be positive and finite in {precision.dtype}, got {float(t)}"
        )
    return t
