"""Writes a packed matrix, and the cast of its layer's input, as compressed-tensors stores them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._ops.codes.elements import decode
from qfast._ops.codes.packed import Packed
from qref._formats import Fixed, Format, Scaled, display_name, get_format

from ...casts.cast import Cast
from .blocks import E4M3, Tensors, grid, packed_rows
from .compressed_read import FP8, INTEGERS, MX, NVFP4, scheme_of, values

_E2M1, _E2M3, _E4M3, _E8M0 = map(get_format, ("e2m1", "e2m3", "e4m3", "e8m0"))
_HELD = "It holds nvfp4, mxfp4, mxfp6_e2m3, e4m3 and integers of 2 to 8 bits"
# The float32 steps from 1 / t that a global scale may take. Past these, every tie goes one way.
_NEIGHBOURS = (0, 1, -1, 2, -2, 3, -3)


class Written(NamedTuple):
    format: str
    arguments: dict[str, Any]  # a group's "weights"
    tensors: Tensors  # by their names within the layer


def _arguments(element: Format, strategy: str, **more: Any) -> dict[str, Any]:
    kind = "int" if isinstance(element, Fixed) else "float"
    usual = {"symmetric": True, "dynamic": False}
    return {"num_bits": element.bits, "type": kind, "strategy": strategy} | usual | more


def _own_scheme(fmt: Format) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments of the scheme that only this format has: NVFP4, or one of MX."""
    if not isinstance(fmt, Scaled):
        return None
    if fmt._rule._has_tensor_scale:
        if (fmt.element, fmt.block, fmt.scale) != (_E2M1, 16, _E4M3):
            raise ValueError(f"{display_name(fmt)} has two levels of scales, but is not NVFP4")
        return NVFP4, _arguments(_E2M1, "tensor_group", group_size=16, scale_dtype=str(E4M3))
    if (fmt.block, fmt.scale) == (32, _E8M0) and fmt.element in (_E2M1, _E2M3, _E4M3):
        scales = str(torch.uint8)
        return MX[fmt.bits], _arguments(fmt.element, "group", group_size=32, scale_dtype=scales)
    return None


def check_weight_format(fmt: Format, columns: int) -> None:
    element = getattr(fmt, "element", fmt)
    is_integer = isinstance(element, Fixed) and 2 <= element.bits <= 8
    if _own_scheme(fmt) is None and not (is_integer or element == _E4M3):
        raise ValueError(f"it has no scheme for {display_name(fmt)}. {_HELD}")
    _check_groups(getattr(fmt, "block", None), columns, _own_scheme(fmt) is not None)


def _check_groups(block: Any, columns: int, is_fixed: bool) -> None:
    if isinstance(block, int) and columns % block and (is_fixed or block < columns):
        raise ValueError(f"groups of {block} do not divide the layer's {columns} input features")


def write_weight(packed: Packed) -> Written | None:
    """None for NVFP4 if no global scale makes a reader's bfloat16 values those of `packed`."""
    fmt, expected = packed.format, packed.unpack()
    check_weight_format(fmt, packed.shape[1])
    if not expected.isfinite().all():
        raise ValueError("the weight has NaN or infinity")
    if (own := _own_scheme(fmt)) is None:
        written = _with_float_scales(packed)
    else:
        assert packed.scales is not None
        data = packed.data.view(packed.shape[0], -1)
        tensors = {"weight": data.view(E4M3)} if fmt.bits == 8 else {"weight_packed": data}
        written = Written(*own, tensors | {"weight_scale": packed.scales})
    if written.format == NVFP4:
        return _with_global_scale(written, packed, expected)
    if not torch.equal(read_back(written).to(packed.dtype), expected):
        raise ValueError("a reader would not get this weight's values from its codes and scales")
    return written


def read_back(written: Written) -> Tensor:
    scheme = scheme_of({"format": written.format, "weights": written.arguments})
    return values(written.tensors, "weight", scheme)


def _with_global_scale(written: Written, packed: Packed, expected: Tensor) -> Written | None:
    """A reader divides by G where qfast multiplies by t. The two can differ in float32's last bit,
    which shows in bfloat16 where a value lies at a tie. A neighbour of 1 / t may then do better."""
    assert packed.tensor_scale is not None
    written.tensors["weight_scale"] = written.tensors["weight_scale"].view(E4M3)
    nearest = (1 / packed.tensor_scale.double()).clamp(2.0**-125, 2.0**127).float().reshape(1)
    for step in _NEIGHBOURS:
        whole = (nearest.view(torch.int32) + step).view(torch.float32)
        written.tensors["weight_global_scale"] = whole
        got = read_back(written)
        if packed.dtype != torch.bfloat16:
            rtol = 2 * max(torch.finfo(packed.dtype).eps, 2.0**-22)
            return written if torch.allclose(got.double(), expected.double(), rtol, 1e-7) else None
        if torch.equal(got.bfloat16(), expected):
            return written
    return None


def _with_float_scales(packed: Packed) -> Written:
    element = getattr(packed.format, "element", packed.format)
    scales, zeros, block = _scales_of(packed)
    rows, columns = packed.shape
    more: dict[str, Any] = {}
    q, is_integer = decode(packed.codes(), element), isinstance(element, Fixed)
    if isinstance(element, Fixed):  # to signed whole numbers
        shift = 0 if element.signed else 2 ** (element.bits - 1)
        q, scales = q / element.eps - shift, scales * element.eps
        if zeros is not None or shift:
            zeros = (torch.zeros_like(scales) if zeros is None else zeros / element.eps) - shift
    asked = getattr(packed.format, "block", None)
    if isinstance(asked, tuple) and not is_integer:
        strategy, more = "block", {"block_structure": list(asked)}
    elif scales.numel() == 1 and rows > 1 and zeros is None:
        strategy, scales = "tensor", scales.reshape(1)
    else:
        # Each row of a block that spans several gets a copy of its scale.
        scales = scales.repeat_interleave(block[0], 0)[:rows]
        zeros = None if zeros is None else zeros.repeat_interleave(block[0], 0)[:rows]
        if block[1] >= columns and asked != columns:
            strategy = "channel"
        elif block[1] == 1:
            raise ValueError("it has no scale for each input feature")
        else:
            _check_groups(block[1], columns, True)
            strategy, more = "group", {"group_size": block[1]}
    narrow = scales.to(packed.dtype)
    tensors = {"weight_scale": narrow if torch.equal(narrow.double(), scales) else scales.float()}
    arguments = _arguments(element, strategy, symmetric=zeros is None, **more)
    if not is_integer:
        return Written(FP8, arguments, tensors | {"weight": packed.codes().view(E4M3)})
    half = 2 ** (element.bits - 1)
    tensors["weight_packed"] = packed_rows(q + half, element.bits)
    tensors["weight_shape"] = torch.tensor(packed.shape, device="cpu")
    if zeros is not None:
        tensors["weight_zero_point"] = packed_rows(zeros.T + half, element.bits).T.contiguous()
    return Written(INTEGERS, arguments, tensors)


def _scales_of(packed: Packed) -> tuple[Tensor, Tensor | None, tuple[int, int]]:
    """The blocks' scales and zero points as float64 matrices, and the sides of a block."""
    fmt, (rows, columns) = packed.format, packed.shape
    if isinstance(fmt, Scaled):
        assert packed.scales is not None
        zeros = packed.zero_points
        height, width = fmt._block_shape(packed.shape, packed.axis)
        zeros = None if zeros is None else decode(zeros, fmt.element, torch.float64)
        return decode(packed.scales, fmt.scale, torch.float64), zeros, (height, width)
    scales = packed.data.new_ones(()) if packed.scale is None else packed.scale
    scales = scales.to(torch.promote_types(packed.source_dtype, torch.float32))
    given = [scales] if packed.zero_point is None else [scales, packed.zero_point]
    given = torch.broadcast_tensors(*(torch.atleast_2d(x.double()) for x in given))
    sides = [packed.block or 1 if packed.axis % 2 == dim else 1 for dim in range(2)]
    height = rows if given[0].shape[0] == 1 else sides[0]
    width = columns if given[0].shape[1] == 1 else sides[1]
    given = [x.expand(grid(packed.shape, (height, width))) for x in given]
    return given[0], None if packed.zero_point is None else given[1], (height, width)


def write_input(cast: Cast, columns: int, dtype: torch.dtype) -> tuple[dict[str, Any], Tensors]:
    """A group's "input_activations", and the layer's tensors. Any scale with state is resolved."""
    fmt = cast.fmt
    if cast.rounding != "nearest_even" or cast.overflow in ("ignore", "wrap", "nan"):
        raise ValueError("it rounds inputs only to nearest even, and saturates them")
    if getattr(fmt, "search", None) is not None:
        raise ValueError("it does not search for an input's scales")
    if (own := _own_scheme(fmt)) is not None:
        _check_groups(own[1]["group_size"], columns, True)
        if own[0] != NVFP4:
            return own[1] | {"dynamic": True}, {}
        if cast.tensor_scale is None:
            raise ValueError(
                "an NVFP4 input needs a fixed tensor scale. Calibrate "
                "Cast('nvfp4', tensor_scale=Static())"
            )
        whole = (1 / _one_number(cast.tensor_scale)).float()
        return own[1] | {"dynamic": "local"}, {"input_global_scale": whole}
    element = getattr(fmt, "element", fmt)
    if element not in (_E4M3, Fixed(8), Fixed(4)):
        raise ValueError(
            f"it has no scheme for inputs in {display_name(fmt)}. It holds nvfp4, mxfp4, "
            "mxfp6_e2m3, mxfp8, e4m3, int8 and int4"
        )
    if not isinstance(fmt, Scaled):
        scale = _one_number(1 if cast.scale is None else cast.scale)
        tensors = {"input_scale": scale.to(torch.promote_types(dtype, torch.float32))}
        if cast.zero_point is not None:
            tensors["input_zero_point"] = _one_number(cast.zero_point).to(torch.int8)
        return _arguments(fmt, "tensor", symmetric=cast.zero_point is None), tensors
    has_float_scale = fmt.scale in map(get_format, ("float32", "bfloat16", "float16"))
    rules = ("absmax", "symmetric", "minmax")
    if isinstance(fmt.block, tuple) or fmt.rule not in rules or not has_float_scale:
        raise ValueError(
            f"it has no scheme for inputs in {display_name(fmt)}. Their scales are floats, by the "
            "rule absmax, symmetric or minmax, for a tensor, a token or a group"
        )
    more: dict[str, Any] = {"dynamic": True, "symmetric": fmt.rule != "minmax"}
    if isinstance(fmt.block, int):
        _check_groups(fmt.block, columns, True)
        return _arguments(element, "group", group_size=fmt.block, **more), {}
    return _arguments(element, "tensor" if fmt.block == "tensor" else "token", **more), {}


def readers_rule(fmt: Format) -> str | None:
    """The rule by which compressed-tensors finds an input's scales, if it is not the format's."""
    if not isinstance(fmt, Scaled) or fmt._rule._has_tensor_scale:
        return None
    if _own_scheme(fmt) is not None:
        return None if fmt.rule == "even" else "even"
    return "symmetric" if isinstance(fmt.element, Fixed) and fmt.rule == "absmax" else None


def _one_number(value: Any) -> Tensor:
    x = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    if x.numel() != 1:
        raise ValueError("an input's fixed scale is one number for the whole tensor")
    return x.reshape(1)
