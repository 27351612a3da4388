"""The codes of a tensor's elements and scales."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact, exact
from .._formats import Format, Scaled, check_axis, check_scaling, family_of, short_name
from .._rounding.element import round_affine
from .._rounding.modes import Draw
from .._rounding.precision import Precision
from .._rounding.request import Request, unmasked
from .blocks import round_blocks
from .encode import code_dtype, code_of
from .given import given_block, given_scales, given_tensor_scale
from .quantize import precision_of

Codes = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True, eq=False)
class Packed:
    """What `qref.pack` gives. Each part equals that of `qfast.pack`."""

    codes: Codes  # of the elements, in the input's shape
    scales: Codes | None = None  # codes of the scale format, shaped as the grid of blocks
    tensor_scale: float | None = None  # under a two-level rule
    zero_points: Codes | None = None  # under minmax: codes of the element, shaped as `scales`
    format: Format | None = None
    axis: int = -1
    has_given_scale: bool = False  # `scale=` or `zero_point=`, which are not kept here


def pack(
    x: Any,
    fmt: Format | str,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    axis: int = -1,
    scale: Any = None,
    zero_point: Any = None,
    block: int | None = None,
    tensor_scale: Any = None,
    random_bits: int = 32,
    seed: int | None = None,
    offset: int = 0,
    noise: Any = None,
) -> Packed:
    """Round as `quantize` does, and give the codes of the elements and of the blocks' scales.

    In a block that holds NaN or infinity, the scale is NaN and the elements mean nothing. Scaling
    that rounds does so in float32 if `x` is narrower than float64, and otherwise in float64.
    """
    sources: dict[str, Any] = {"seed": seed, "offset": offset, "noise": noise}
    request = Request(
        fmt, rounding, overflow=overflow, random_bits=random_bits, scaled=True, **sources
    )
    check_axis(axis)
    check_scaling(request.fmt, scale is not None, zero_point is not None)
    array, precision = unmasked("the input", x), precision_of(x)
    block = given_block(block, request.fmt, scale, zero_point)
    outer = given_tensor_scale(tensor_scale, request.fmt, precision)
    if isinstance(request.fmt, Scaled):
        return _pack_blocks(array, request, request.fmt, axis, precision, outer)
    family = family_of(request.fmt)

    def element(draw: Draw, value: Exact, s: Exact | None = None, z: Exact | None = None) -> int:
        if s is None:
            return code_of(request.round(value, draw), family)
        options = (request.rounding, request.overflow, draw, precision)
        return code_of(round_affine(value, s, z, family, *options)[0], family)

    operands = [array, *given_scales(x, scale, zero_point, block, axis)]
    codes = request.map(element, operands, code_dtype(family))
    return Packed(codes, format=request.fmt, axis=axis, has_given_scale=len(operands) > 1)


def _pack_blocks(
    x: NDArray[Any],
    request: Request,
    fmt: Scaled,
    axis: int,
    precision: Precision,
    tensor_scale: Exact | None,
) -> Packed:
    numbers, draws = [exact(number) for number in x.ravel().tolist()], request.draws(x.shape)
    blocks = round_blocks(
        numbers, x.shape, fmt, axis, request.rounding, draws, precision, tensor_scale
    )
    if not fmt.has_nan and any(scale.is_nan for scale in blocks.scales):
        raise ValueError(
            f"a block holds NaN or infinity, and its scale {short_name(fmt.scale)} has no code "
            "for NaN"
        )
    element, scale = family_of(fmt.element), family_of(fmt.scale)
    codes = [code_of(q, element) for q in blocks.elements]
    # A scale that was held in float32 is not always a value of a wider format.
    scales = [
        code_of(Request(scale, "nearest_even").round(s, Draw()), scale) for s in blocks.scales
    ]
    lengths = fmt._block_shape(x.shape, axis)
    grid = [-(-size // length) for size, length in zip(x.shape, lengths, strict=True)]
    zero_points = None
    if fmt._rule._has_zero_point:
        each = [code_of(z, element) for z in blocks.zero_points]
        zero_points = np.array(each, code_dtype(element)).reshape(grid)
    return Packed(
        np.array(codes, code_dtype(element)).reshape(x.shape),
        np.array(scales, code_dtype(scale)).reshape(grid),
        None if blocks.tensor_scale is None else float(blocks.tensor_scale),
        zero_points,
        fmt,
        axis,
    )
