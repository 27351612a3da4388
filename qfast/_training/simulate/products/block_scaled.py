"""One pass of a product on a unit that multiplies the blocks' scales too, as Blackwell's do."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qfast._ops.matmul.operator import describe, evaluated_on
from qfast._ops.matmul.scaled import scaled_product
from qfast._plan.dtypes import dtype_name, get_format
from qfast._training.casts.cast import Cast
from qref._formats import Format, Scaled, display_name, operand_format

from ..operands.geometry import Geometry, others
from .blocks import Blocks


class Unit(NamedTuple):
    described: tuple[str, bool]
    blocks: tuple[int, int]  # how many elements share a scale, in the left and the right operand
    whole: int  # the shortest run that is whole blocks of both


def has_scales_inside(how: Any, geometry: Geometry, made: int, casts: list[Cast | None]) -> bool:
    """Whether the unit must take the scales, since they cannot apply after it or at a promotion."""
    if getattr(how, "inputs", None) is not None:
        return isinstance(how.inputs[0], Scaled)
    for i in others(made):
        cast = casts[i]
        length = None if cast is None else _block_length(cast.fmt)
        if length is not None and not (
            how.promote and length % how.promote == 0 and geometry.keeps_blocks(i, made)
        ):
            return True
    return False


def unit_for(
    how: Any, geometry: Geometry, made: int, tensors: list[Tensor], casts: list[Cast | None]
) -> Unit:
    """Refuses what the unit cannot multiply, before anything is rounded."""
    order = _order(geometry, made)
    names = [_name(casts[i], tensors[i]) for i in order]
    unit = Unit(*evaluated_on(_unit, how, *names))
    for i in order:
        check_alignment(geometry, i, made, tensors, casts[i])
    return unit


def check_alignment(
    geometry: Geometry, operand: int, made: int, tensors: list[Tensor], cast: Cast | None
) -> None:
    why = geometry.misalignment(operand, made, tensors)
    if why is not None:
        raise ValueError(f"the blocks of {cast!r} do not run along the sum: {why}")


def multiply_blocks(
    unit: Unit,
    geometry: Geometry,
    made: int,
    tensors: list[Tensor],
    parts: dict[int, Blocks],
    dtype: torch.dtype,
) -> Tensor:
    elements, scales = list(tensors), list(tensors)
    for i in others(made):
        elements[i], scales[i] = parts[i].elements, parts[i].scales
    a, b, _, finish = geometry.lower(made, elements)
    of_a, of_b, _, _ = geometry.lower(made, scales)
    taps = geometry.taps(made, tensors)
    if taps > 1:
        whole = unit.whole
        a, of_a = _by_tap(a, taps, whole), _by_tap(of_a, taps, whole)
        b, of_b = _by_tap(b.mT, taps, whole).mT, _by_tap(of_b.mT, taps, whole).mT
    of_a, of_b = of_a[..., :: unit.blocks[0]], of_b[..., :: unit.blocks[1], :]
    left, right = [parts[i].tensor_scale for i in _order(geometry, made)]
    y = scaled_product(a, b, of_a, of_b, unit.described, torch.float32, left, right)
    return finish(y.to(dtype))


def _by_tap(x: Tensor, taps: int, block: int) -> Tensor:
    """Reorders a sum over channels and then taps, so that each tap's channels fill whole blocks."""
    channels = x.shape[-1] // taps
    return pad(x.unflatten(-1, (channels, taps)).mT, (0, -channels % block)).flatten(-2)


def _order(geometry: Geometry, made: int) -> tuple[int, int]:
    first = geometry.first(made)
    return first, sum(others(made)) - first


def _name(cast: Cast | None, x: Tensor) -> str:
    return dtype_name(x.dtype) if cast is None else str(cast.fmt)


def _block_length(fmt: Format) -> int | None:
    """Along the sum, which is a tile's second side. None if a scale spans the whole sum."""
    block = fmt.block if isinstance(fmt, Scaled) else None
    return block[1] if isinstance(block, tuple) else block if isinstance(block, int) else None


def _as_seen(fmt: Format) -> Format:
    """To the unit, each row of a tile is a block with a scale of its own."""
    if isinstance(fmt, Scaled) and isinstance(fmt.block, tuple):
        fmt = replace(fmt, block=fmt.block[1])
    return operand_format(fmt)


def _can_take(how: Any, fmt: Format) -> bool:
    try:
        how._taking(_as_seen(fmt))
    except ValueError:
        return False
    return True


def _unit(how: Any, *names: str) -> tuple[Any, ...]:
    given = [get_format(name) for name in names]
    formats = tuple(map(_as_seen, given))
    has_blocks = [fmt for fmt in given if _block_length(fmt) is not None]
    advice = "Give each of input, weight and grad_output a block format that it takes"
    if getattr(how, "inputs", None) not in (None, formats):
        wanted, found = (" by ".join(map(display_name, pair)) for pair in (how.inputs, given))
        if len(has_blocks) == 2:
            advice = "Leave its inputs as None to take them from the casts"
        raise ValueError(
            f"this tensor core multiplies {wanted}, but the casts give {found}. {advice}"
        )
    try:
        unit = how._taking(formats)
    except ValueError as error:
        if len(has_blocks) < 2 and _can_take(how, has_blocks[0]):
            raise ValueError(f"{error}. {advice}") from None
        raise ValueError(
            f"the scales of {display_name(has_blocks[0])} change inside the sum "
            f"(promote={how.promote}), so the tensor core must take them, but {error}. Use a block "
            "format that it takes, if there is one, or blocks that are a multiple of promote, or "
            "one scale for each channel or tensor"
        ) from None
    blocks = tuple(fmt.block for fmt in unit.inputs)
    return describe(unit, "", ""), blocks, math.lcm(*blocks)
