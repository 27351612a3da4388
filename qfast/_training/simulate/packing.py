"""Packs a weight in its parameter's own shape, however its products lay it out and divide it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._backends.prepare import prepare
from qfast._ops.affine import as_tensor, spread
from qfast._ops.codes.elements import MAX_CODE_BITS
from qfast._ops.codes.packed import Packed, for_each_element, pack
from qfast._plan.dtypes import signed_dtype
from qfast._plan.geometry import grid_shape
from qref._formats import Scaled, short_name

from ..casts.cast import GIVEN, Cast
from ..text_table import printable
from .operands.layout import arrange
from .operands.whole import Part
from .uses import Use, Weight

_GIVEN = ("scale", "zero_point")
_BY_BLOCK = ("scales", "zero_points", "zero_blocks")


class Piece(NamedTuple):
    """One use of a weight, packed in any layout. Given scales are left to the use's cast."""

    use: Use
    packed: Packed
    restore: Callable[[Tensor], Tensor]  # from that layout to the shape of `use.part`


def rounded_uses(weight: Weight) -> tuple[Cast, list[Use]]:
    """Its first cast, and each part once. Raises ValueError if no `Packed` can hold them."""
    name, cast = printable(weight.name), weight.uses[0].cast
    for use in weight.uses:
        if _kind(use.cast) != _kind(cast):
            raise ValueError(
                f"{weight.uses[0].where} and {use.where} round parts of {name} differently, so it "
                "has no one format. Give them the same policy"
            )
    assert cast is not None
    if cast.fmt is None:
        raise ValueError(
            f"the cast of {name} is a function, which has no codes and no scales. Give it a format"
        )
    for fmt in (cast.fmt, getattr(cast.fmt, "scale", cast.fmt)):
        if fmt.bits > MAX_CODE_BITS:
            raise ValueError(
                f"{name} cannot be packed: {short_name(fmt)} has {fmt.bits} bits, and codes have "
                f"{MAX_CODE_BITS} at most"
            )
    return cast, list({use.part: use for use in weight.uses}.values())


def _kind(cast: Cast | None) -> object:
    """All but the values of its scales, in which the parts of one `Packed` may differ."""
    if cast is None or cast.fmt is None:
        return cast
    return cast._fixed_options(), [getattr(cast, name) is None for name in GIVEN]


def pack_weight(weight: Weight) -> Packed:
    """What `round_weights` would write, packed."""
    cast, uses = rounded_uses(weight)

    def piece(use: Use) -> Piece:
        x = use.part.of(weight.parameter)
        arranged = arrange(use.cast or cast, x, use.dims)
        try:
            packed = pack(arranged.tensor, **arranged.cast._arguments())
        except ValueError as error:
            raise ValueError(f"{printable(weight.name)}: {error}") from None
        return Piece(use, packed, lambda y: arranged.restore(y, x))

    return join(weight.parameter, cast, map(piece, uses))


def given_for_each(cast: Cast, x: Tensor) -> dict[str, Tensor]:
    """The cast's own scale and zero point for each element of its operand `x`."""
    given = {name: as_tensor(name, getattr(cast, name), x.device) for name in _GIVEN}
    return {
        name: spread(each.detach().to(x.device), x.shape, cast.axis, cast.block).expand(x.shape)
        for name, each in given.items()
        if each is not None
    }


def join(parameter: Tensor, cast: Cast, pieces: Iterable[Piece]) -> Packed:
    """Spreads each piece's codes and scales over a tensor like the parameter, and then takes the
    largest blocks of the parameter that lie within the pieces' own."""
    whole, fmt, count = _Spread(parameter), cast.fmt, 0
    for number, (use, packed, restore) in enumerate(pieces):
        whole.put("codes", use.part, packed.codes(), restore)
        if isinstance(packed.format, Scaled) and packed.scales is not None:
            lengths = packed.format._block_shape(packed.shape, packed.axis)
            grids = {name: getattr(packed, name) for name in _BY_BLOCK}
            grids["block"] = _numbered(packed.scales.shape, parameter) + count
            count += packed.scales.numel()
            for name, grid in grids.items():
                if grid is not None:
                    whole.put(
                        name, use.part, for_each_element(grid, lengths, packed.shape), restore
                    )
        if packed.tensor_scale is not None:
            whole.put("tensor_scale", use.part, packed.tensor_scale)
            own = 0 if cast.tensor_scale is not None and use.cast == cast else number
            whole.put("piece", use.part, _numbered((), parameter) + own)
        for name, each in given_for_each(use.cast or cast, use.part.of(parameter)).items():
            whole.put(name, use.part, each)

    shape, axis = tuple(parameter.shape), _summed_axis(parameter, use)
    parts: dict[str, Any] = {}
    if isinstance(fmt, Scaled):
        fmt, axis = _largest_blocks(fmt, shape, axis, _runs(whole.get("block")))
        lengths = fmt._block_shape(shape, axis)
        parts = {name: _firsts(whole.get(name), lengths) for name in _BY_BLOCK if name in whole}
        if "tensor_scale" in whole:
            runs = zip(_runs(whole.get("piece")), shape, lengths, strict=True)
            steps = [size if run == size else length for run, size, length in runs]
            parts["tensor_scale"] = _or_one_number(_firsts(whole.get("tensor_scale"), steps))
    elif given := [name for name in _GIVEN if name in whole]:
        axis, parts = _given_parts(cast, {name: whole.get(name) for name in given}, axis)
        precision = torch.promote_types(parameter.dtype, torch.float32)
        parts["scale"] = parts.get("scale", torch.ones(())).to(precision)
    return from_codes(
        whole.get("codes"),
        format=fmt,
        axis=axis,
        dtype=parameter.dtype,
        source_dtype=packed.source_dtype,
        **parts,
    )


def from_codes(codes: Tensor, **fields: Any) -> Packed:
    bits = fields["format"].bits
    data = codes.new_empty(-(-codes.numel() * bits // 8), dtype=torch.uint8)
    options = ("float32", "nearest_even", "standard", 32)
    call = prepare(*options, torch.float32, torch.float32, None, data.device)
    call.pack_bits(codes.contiguous(), bits, data)
    return Packed(shape=tuple(codes.shape), data=data, **fields)


class _Spread:
    """Named tensors that lie in memory as the parameter does, so that a `Part` applies to them."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._tensors: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str) -> Tensor:
        return self._tensors[name]

    def put(
        self, name: str, part: Part, x: Tensor, restore: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        if name not in self._tensors:
            self._tensors[name] = laid_out_as(self._parameter, x.dtype)
        part.of(as_bits(self._tensors[name])).copy_(restore(as_bits(x)))


def laid_out_as(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor with the parameter's strides, even where those leave gaps."""
    return parameter.detach().new_empty_strided(parameter.shape, parameter.stride(), dtype=dtype)


def as_bits(x: Tensor) -> Tensor:
    """Since torch has few operators for uint16 and uint32."""
    return x.view(signed_dtype(x.itemsize)) if x.dtype in (torch.uint16, torch.uint32) else x


def _numbered(shape: Sequence[int], parameter: Tensor) -> Tensor:
    dtype = torch.int32 if parameter.numel() < 2**30 else torch.int64
    return torch.arange(math.prod(shape), dtype=dtype, device=parameter.device).view(tuple(shape))


def _summed_axis(parameter: Tensor, use: Use) -> int:
    """The parameter's dimension, from the end, along which the use's blocks run."""
    assert use.dims is not None
    summed = use.dims.unsplit()
    if not summed:
        return -1
    if (use.part.sizes, use.part.strides) == (parameter.shape, parameter.stride()):
        return summed[-1] - parameter.ndim
    step = use.part.strides[summed[-1]]
    inside = [d for d, size in enumerate(parameter.shape) if size > 1]
    inside = [d for d in inside if parameter.stride(d) <= step]
    return max(inside, key=parameter.stride) - parameter.ndim if inside else -1


def _runs(x: Tensor) -> list[int]:
    """The sides of the largest blocks in which `x` is constant."""
    sides = []
    for d, size in enumerate(x.shape):
        changes = (x.narrow(d, 1, size - 1) != x.narrow(d, 0, size - 1)).view(torch.uint8)
        others = [each for each in range(x.ndim) if each != d]
        changes = changes.amax(others) if others else changes
        sides.append(math.gcd(*(changes.nonzero()[:, 0] + 1).tolist()) or size)
    return sides


def _firsts(x: Tensor, lengths: Sequence[int]) -> Tensor:
    firsts = as_bits(x)[tuple(slice(None, None, length) for length in lengths)]
    return firsts.clone(memory_format=torch.contiguous_format).view(x.dtype)


def _or_one_number(x: Tensor) -> Tensor:
    return x.reshape(()) if x.numel() == 1 else x


def _largest_blocks(
    fmt: Scaled, shape: tuple[int, ...], axis: int, runs: list[int]
) -> tuple[Scaled, int]:
    """Of the formats and axes that do as well as any, the one most like those given."""
    own = "axis" if fmt.block == "channel" else fmt.block
    if isinstance(own, tuple) and axis == -2:
        own = (own[1], own[0])
    choices: list[tuple[Any, int]] = [(own, axis), (runs[axis], axis), (tuple(runs[-2:]), axis)]
    choices += [("channel", d) for d in range(-len(shape), 0)]
    fitting = []
    for block, along in choices:
        if isinstance(block, tuple) and len(shape) < 2:
            continue
        choice = fmt if block == fmt.block else replace(fmt, block=block)
        lengths = choice._block_shape(shape, along)
        sides = zip(runs, shape, lengths, strict=True)
        if all(run == size or run % length == 0 for run, size, length in sides):
            fitting.append((math.prod(grid_shape(shape, lengths)), choice, along))
    return min(fitting, key=lambda each: each[0])[1:]


def _given_parts(cast: Cast, given: dict[str, Tensor], axis: int) -> tuple[int, dict[str, Any]]:
    """The axis, and the given scale, zero point and block, for the parameter's shape."""
    shape = next(iter(given.values())).shape
    runs = {name: _runs(x) for name, x in given.items()}
    block = None
    for d in (axis, *range(-len(shape), 0)) if cast.block is not None else ():
        steps = [each[d] for each in runs.values() if each[d] < shape[d]]
        if steps and (common := math.gcd(*steps, cast.block or 0)) > 1:
            axis, block = d, common
            break
    parts: dict[str, Any] = {"block": block}
    for name, x in given.items():
        lengths = [size if run == size else 1 for run, size in zip(runs[name], shape, strict=True)]
        lengths[axis] = max(lengths[axis], block or 1)
        parts[name] = _or_one_number(_firsts(x, lengths))
    return axis, parts
