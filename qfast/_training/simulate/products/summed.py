"""One pass of a product, summed by a policy's accumulator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qfast._ops.matmul.operator import describe, evaluated_on, run_described
from qfast._plan.dtypes import dtype_name, get_format
from qfast._training.casts.cast import Cast
from qfast._training.casts.function import straight_through
from qref._formats import Accumulator, AnyAccumulator, display_name

from ..operands.cache import WeightCache
from ..operands.geometry import C, Geometry, others
from ..operands.layout import round_operand
from .block_scaled import check_alignment, has_scales_inside, multiply_blocks, unit_for
from .blocks import split_blocks
from .rotation import round_rotated, split_rotated, split_rotated_blocks
from .unscaled import Unscaled, element_format, split


def summed(
    how: AnyAccumulator,
    geometry: Geometry,
    made: int,
    tensors: list[Tensor],
    casts: list[Cast | None],
    caches: list[WeightCache | None],
    dtype: torch.dtype,
    rotation: tuple[int, int] | None,
) -> Tensor:
    """`tensors` are the unrounded a, b and gradient of c. Each may have a cast and a cache."""
    pair, rounded = others(made), list(tensors)

    def prepared(rounding: Callable[..., Any], i: int) -> Any:
        cast, cache, dims = casts[i], caches[i], geometry.dims(i, made)
        dims = dims if rotation is None else dims._replace(rotation=rotation)
        if cast is None or cache is None:
            return rounding(cast, tensors[i], dims, i == C)
        return cache.get(rounding, cast, tensors[i], dims)

    if isinstance(how, Accumulator):
        for i in pair:
            rounded[i] = prepared(round_operand if rotation is None else round_rotated, i)
        left, right, _, finish = geometry.lower(made, rounded)
        return finish(run_described(left, right, describe(how, "", ""), dtype))

    if has_scales_inside(how, geometry, made, casts):
        unit = unit_for(how, geometry, made, tensors, casts)
        splitting = split_blocks if rotation is None else split_rotated_blocks
        blocks = {i: prepared(splitting, i) for i in pair}
        y = multiply_blocks(unit, geometry, made, tensors, blocks, dtype)
        return _differentiable(y, geometry, made, tensors, blocks)

    parts = {i: prepared(split if rotation is None else split_rotated, i) for i in pair}
    for i in pair:
        rounded[i] = parts[i].elements
    left, right, first, finish = geometry.lower(made, rounded)
    order = (first, pair[0] + pair[1] - first)
    names = [_input_name(casts[i], tensors[i]) for i in order]
    for i in order:
        _check_blocks(parts[i], casts[i], geometry, i, made, how.promote)
        if parts[i].period:
            check_alignment(geometry, i, made, tensors, casts[i])
    scales = [_lowered_scales(geometry, made, rounded, i, parts[i]) for i in order]

    def scaled(y: Tensor, k: int) -> Tensor:
        """Multiplies the partial sum that starts at index k by its operands' scales."""
        of_left, of_right = scales
        of_left = of_left if of_left is None or not of_left.ndim else of_left[..., k : k + 1]
        of_right = (
            of_right if of_right is None or not of_right.ndim else of_right[..., k : k + 1, :]
        )
        factors = [scale for scale in (of_left, of_right) if scale is not None]
        return y * (factors[0] * factors[1] if len(factors) == 2 else factors[0]) if factors else y

    core, length = evaluated_on(_core, how, *names), left.shape[-1]
    step = how.promote if how.promote and any(parts[i].period for i in pair) else max(length, 1)
    total = None
    for k in range(0, max(length, 1), step):
        y = run_described(left[..., k : k + step], right[..., k : k + step, :], core, torch.float32)
        y = scaled(y, k) if length else y
        total = y if total is None else total + y
    assert total is not None
    y = finish(total.to(dtype))
    if parts[pair[0]].source is None and parts[pair[1]].source is None:
        return y
    return _differentiable(y, geometry, made, tensors, parts)


def _differentiable(
    y: Tensor, geometry: Geometry, made: int, tensors: list[Tensor], parts: dict[int, Any]
) -> Tensor:
    """Codes have no gradient, so a second derivative goes through the rounded values' product."""
    if not torch.is_grad_enabled():
        return y
    wide, values = torch.promote_types(y.dtype, torch.float32), list(tensors)
    for i in others(made):
        values[i] = parts[i].values.to(wide)
    left, right, _, finish = geometry.lower(made, values)
    return straight_through(finish(left @ right).to(y.dtype), y.detach())


def _input_name(cast: Cast | None, x: Tensor) -> str:
    return dtype_name(x.dtype) if cast is None else str(element_format(cast))


def _core(how: Any, *names: str) -> tuple[str, bool]:
    formats = tuple(map(get_format, names))
    if getattr(how, "inputs", None) not in (None, formats):
        wanted, given = (" by ".join(map(display_name, pair)) for pair in (how.inputs, formats))
        raise ValueError(
            f"this tensor core multiplies {wanted}, but the casts give {given}. "
            "Leave its inputs as None to take them from the casts"
        )
    try:
        return describe(how._taking(formats), "", "")
    except ValueError as error:
        raise ValueError(f"{error}. Give a cast to input, weight and grad_output") from None


def _check_blocks(
    part: Unscaled,
    cast: Cast | None,
    geometry: Geometry,
    operand: int,
    made: int,
    promote: int | None,
) -> None:
    if part.scales is None or part.scales.ndim == 0 or cast is None:
        return
    # A convolution's weight can have a scale for each output channel, which spans its kernel.
    spans_kernel = (
        bool(geometry.dims(operand, made).window)
        and getattr(cast.fmt, "block", "channel") == "channel"
    )
    outside = part.period is None and (geometry.keeps_blocks(operand, made) or spans_kernel)
    lines_up = (
        promote
        and part.period
        and part.period % promote == 0
        and geometry.keeps_blocks(operand, made)
    )
    if not (outside or lines_up):
        raise ValueError(
            "a tensor core applies scales after the sum or at each promotion, and those of "
            f"{cast!r} change inside the sum (promote={promote}). Use blocks that are a multiple "
            "of promote, or one scale for each channel or tensor"
        )


def _lowered_scales(
    geometry: Geometry, made: int, tensors: list[Tensor], operand: int, part: Unscaled
) -> Tensor | None:
    if part.scales is None or part.scales.ndim == 0:
        return part.scales
    lowered = geometry.lower(
        made, [part.scales if i == operand else x for i, x in enumerate(tensors)]
    )
    return lowered.left if lowered.first == operand else lowered.right
