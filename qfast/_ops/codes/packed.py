"""`pack` and `Packed`: a tensor in any format, in as few bits as that format needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from qfast._backends.call import Call, Extras
from qfast._backends.prepare import prepare
from qfast._plan.dtypes import (
    FormatSpec,
    dtype_name,
    get_format,
    kernel_dtype,
    signed_dtype,
    torch_dtype,
)
from qfast._plan.extent import has_zero
from qfast._plan.geometry import broadcasts_to, grid_shape
from qfast._plan.plan import Task
from qref._formats import (
    Format,
    Scaled,
    check_axis,
    check_choice,
    check_int,
    check_scaling,
    short_name,
)

from ..affine import check_block, check_given, checked_values
from .block_scales import BlockScales, codes_of_bfloat16, factors, kept_parts
from .elements import code_dtype, decode, plain_tensor, prepare_encoding, write_codes

# Version 2 added these parts, and version 3 several tensor scales. A state is written as the oldest
# version that holds it, which more can read.
STATE_VERSION = 3
_SINCE_VERSION_2 = ("zero_points", "block")

_WRITES_BYTES = Task(writes_codes=1)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}
_UNSIGNED = {signed: unsigned for unsigned, signed in _SIGNED.items()}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Packed:
    """What `pack` returns. `unpack()` gives what `quantize` would have.

    Codes lie in row-major order, `format.bits` bits each, with the lowest bit first.
    """

    format: Format
    shape: tuple[int, ...]
    axis: int
    dtype: torch.dtype  # of the unpacked tensor
    source_dtype: torch.dtype  # of the input, which set the precision of scaling
    data: Tensor  # the elements' codes, as uint8
    scales: Tensor | None = None  # a code of `format.scale` for each block, in the blocks' grid
    zero_points: Tensor | None = None  # under minmax, a code of the element for each block
    tensor_scale: Tensor | None = None  # under a two-level rule. It broadcasts to `scales`
    zero_blocks: Tensor | None = None  # marks blocks of zeros, if the element has no zero
    scale: Tensor | None = None  # as given
    zero_point: Tensor | None = None
    block: int | None = None

    def __post_init__(self) -> None:
        # The kernels trust these sizes, and a state may come from any file.
        fmt = self.format
        code_dtype(fmt)
        expected: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "data": (torch.uint8, (_stream_bytes(math.prod(self.shape), fmt),))
        }
        if isinstance(fmt, Scaled):
            grid = _grid(fmt, self.shape, self.axis)
            expected["scales"] = (code_dtype(fmt.scale), grid)
            if fmt._rule._has_zero_point:
                expected["zero_points"] = (code_dtype(fmt), grid)
            if fmt._rule._has_tensor_scale:
                own = tuple(getattr(self.tensor_scale, "shape", ()))
                several = len(own) == len(grid) and math.prod(own) > 1 and broadcasts_to(own, grid)
                expected["tensor_scale"] = (self._precision, own if several else ())
            if not has_zero(fmt.element):
                expected["zero_blocks"] = (torch.bool, grid)
        for name in ("data", "scales", "zero_points", "tensor_scale", "zero_blocks"):
            part = getattr(self, name)
            found = None if part is None else (plain_tensor(name, part).dtype, tuple(part.shape))
            if found != expected.get(name):
                raise ValueError(f"packed {name} should be {expected.get(name)}, but is {found}")
            if part is not None and part.device != self.data.device:
                raise ValueError(
                    f"packed {name} is on {part.device}, and data on {self.data.device}"
                )
        check_scaling(fmt, self.scale is not None, self.zero_point is not None)
        given = (self.scale, self.zero_point, self.block)
        check_given(fmt, self.shape, self.data.device, self.axis, *given)

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and zero points."""
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Tensor))

    def codes(self) -> Tensor:
        """The elements' codes, one unsigned integer each."""
        codes = self.data.new_empty(self.shape, dtype=code_dtype(self.format))
        self._call().unpack_bits(self.data.contiguous(), self.format.bits, codes)
        return codes

    def unpack(self, *, check: bool = True) -> Tensor:
        """With `check=False` a code outside the format gives NaN, and nothing is read back."""
        fmt, codes, wide = self.format, self.codes(), self._precision == torch.float64
        call = self._call()
        if check:
            self._check_tensor_scale()
        scale, zero_point = checked_values(fmt, wide, self.scale, self.zero_point, check)
        if isinstance(fmt, Scaled) and self.scales is not None:
            blocks = BlockScales(self.scales, self.tensor_scale, self.zero_blocks)
            scale = factors(fmt, blocks, self._precision, call.plan.working, check)
            if self.zero_points is not None:
                zero_point = decode(self.zero_points, fmt.element, check=check)
        values = torch.empty_like(codes, dtype=self.dtype)
        extras = Extras(axis=self.axis, scale=scale, zero_point=zero_point, block=self.block)
        accepted = call.run(codes, values, extras, fresh=True)
        if check and not accepted:
            raise ValueError(f"packed data holds a code outside {short_name(fmt)}")
        return values

    def to(self, device: torch.device | str | int) -> "Packed":
        """The same codes and scales on another device."""
        tensors = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        # A single number on the CPU serves every device, and may be in a dtype that one lacks.
        moved: dict[str, Any] = {
            name: part.to(device)
            for name, part in tensors.items()
            if part.ndim or not part.is_cpu or name not in ("scale", "zero_point")
        }
        return replace(self, **moved)

    def _call(self) -> Call:
        given = self.scale is not None or self.zero_point is not None
        task = Task(given, self.zero_point is not None, code_dtype(self.format).itemsize)
        options = (self.format, "nearest_even", "standard", 32)
        return prepare(*options, self.source_dtype, self.dtype, task, self.data.device)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, which `torch.load` opens with `weights_only=True`."""
        is_new = any(getattr(self, name) is not None for name in _SINCE_VERSION_2)
        has_several = self.tensor_scale is not None and self.tensor_scale.ndim > 0
        plain = {
            "version": 3 if has_several else 2 if is_new else 1,
            "format": str(self.format),
            "shape": list(self.shape),
            "axis": self.axis,
            "dtype": dtype_name(self.dtype),
            "source_dtype": dtype_name(self.source_dtype),
            **({} if self.block is None else {"block": self.block}),
        }
        return plain | {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Packed":
        if not isinstance(state, Mapping):
            raise TypeError(f"a packed state is a dict, got {type(state).__name__}")
        required = ("version", "format", "shape", "axis", "dtype", "source_dtype", "data")
        if state.get("version", STATE_VERSION) not in (1, 2, STATE_VERSION):
            raise ValueError(
                f"this packed state has version {state['version']!r}, and this qfast reads up to "
                f"version {STATE_VERSION}. Upgrade qfast"
            )
        if missing := [key for key in required if key not in state]:
            raise ValueError(f"a packed state lacks {', '.join(missing)}")
        for key in state:
            check_choice(
                "packed state key", key, ["version", *(field.name for field in fields(cls))]
            )
        if not isinstance(state["shape"], list | tuple):
            raise TypeError("a packed state's shape must be a list")
        packed = cls(
            format=get_format(state["format"]),
            shape=tuple(check_int("a packed size", size, 0, 2**63 - 1) for size in state["shape"]),
            axis=check_axis(state["axis"]),
            dtype=_torch_dtype(state["dtype"]),
            source_dtype=_torch_dtype(state["source_dtype"]),
            block=check_block(state.get("block")),
            **{
                key: plain_tensor(key, part)
                for key, part in state.items()
                if key not in (*required[:-1], "block")
            },
        )
        packed._check_tensor_scale()
        return packed

    def _check_tensor_scale(self) -> None:
        fmt, scale = self.format, self.tensor_scale
        if not isinstance(fmt, Scaled) or scale is None or scale.is_meta or 0 in self.shape:
            return
        # By its bits, since it may be subnormal where the processor takes that for zero.
        bits = scale.cpu().view(signed_dtype(scale.itemsize))
        bad = (bits <= 0) | (bits >= kernel_dtype("dtype", scale.dtype).infinity)
        if not bad.any():
            return
        # This rule gives 0 to a tensor of zeros, or of nearly zeros, whose elements then saturate.
        if not bits[bad].any() and fmt.rule == "two_level_torchao":
            elements = decode(self.codes().cpu(), fmt.element, torch.float64, check=False)
            between = (elements > fmt.min) & (elements < fmt.max) & (elements != 0)
            between &= for_each_element(bad, fmt._block_shape(self.shape, self.axis), self.shape)
            if not (has_zero(fmt.element) and between.any()):
                return
        first = float(scale.cpu()[bad][0])
        raise ValueError(f"packed tensor_scale must be positive and finite, got {first}")

    @property
    def _precision(self) -> torch.dtype:
        return torch.float64 if self.source_dtype == torch.float64 else torch.float32

    def __getstate__(self) -> dict[str, Any]:
        # `pickle.loads` cannot restore a tensor of uint16 or uint32.
        return _with_codes_as(_SIGNED, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_with_codes_as(_UNSIGNED, state))

    def __repr__(self) -> str:
        return f"Packed({short_name(self.format)}, shape={self.shape}, {self.nbytes} bytes)"


# Pickles name the public module, so that this file can move.
Packed.__module__ = "qfast"

_NO_PARTS = dict.fromkeys(field.name for field in fields(Packed))


def pack(
    x: Tensor | NDArray[Any],
    fmt: FormatSpec,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    axis: int = -1,
    scale: Any = None,
    zero_point: Any = None,
    block: int | None = None,
    tensor_scale: Any = None,
    random_bits: int = 32,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    offset: int = 0,
    noise: Tensor | NDArray[Any] | None = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
) -> Packed:
    """Round as `quantize` does, and keep dense codes and scales. Each has 32 bits at most.

    A result that has no code raises ValueError, as in `encode`. So does a block that is NaN, if the
    scale format has no NaN. With `check=False` either gets code 0, and nothing is read back from a
    device.
    """
    fmt, tensor = get_format(fmt), plain_tensor("the input", x)
    dtype = _torch_dtype(tensor.dtype if dtype is None else dtype)
    options, sources = (fmt, rounding, overflow, random_bits), (generator, seed, offset, noise)
    unseeded = generator is None and seed is None and type(offset) is int and offset == 0
    nothing_given = scale is None and zero_point is None and block is None and tensor_scale is None
    plain = unseeded and noise is None and nothing_given
    parts = _in_one_pass(tensor, options, axis) if plain else None
    if parts is None:
        if isinstance(fmt, Scaled):
            code_dtype(fmt.scale)
        given = (scale, zero_point, block, tensor_scale)
        call, extras = prepare_encoding(tensor, *options, sources, axis, given, check)
        parts = _in_steps(call, tensor, extras, check)
    # The constructor's checks are for parts from elsewhere, and cost more than a small tensor does.
    packed = object.__new__(Packed)
    vars(packed).update(
        _NO_PARTS,
        format=fmt,
        shape=tuple(tensor.shape),
        axis=check_axis(axis),
        dtype=dtype,
        source_dtype=tensor.dtype,
        **parts,
    )
    return packed


# These two return the parts of a `Packed`.


def _in_one_pass(x: Tensor, options: tuple[Any, str, str, int], axis: int) -> dict[str, Any] | None:
    """None unless whole blocks lie along the last axis, and the backend has a loop for them."""
    fmt = options[0]
    if not (type(axis) is int and x.is_cpu and x.is_contiguous()):
        return None
    if (sizes := _sizes_in_one_pass(fmt, x.shape, axis)) is None:
        return None
    stream_bytes, grid, scale_codes = sizes
    call = prepare(*options, x.dtype, torch.float64, _WRITES_BYTES, x.device)
    parts = {
        "data": x.new_empty(stream_bytes, dtype=torch.uint8),
        "scales": x.new_empty(grid, dtype=torch.uint8),
    }
    if fmt._rule._has_tensor_scale:
        parts["tensor_scale"] = x.new_empty((), dtype=torch.float32)
    return parts if call.pack_blocks(x, fmt.block, scale_codes, (*parts.values(),)) else None


@lru_cache(maxsize=256)
def _sizes_in_one_pass(
    fmt: Format, shape: tuple[int, ...], axis: int
) -> tuple[int, tuple[int, ...], NDArray[Any]] | None:
    if not (isinstance(fmt, Scaled) and isinstance(fmt.block, int) and shape and all(shape)):
        return None
    if (
        max(fmt.bits, fmt.scale.bits) > 8
        or fmt._rule._has_zero_point
        or fmt.search is not None
        or axis not in (-1, len(shape) - 1)
        or shape[-1] % fmt.block
    ):
        return None
    return (
        _stream_bytes(math.prod(shape), fmt),
        _grid(fmt, shape, axis),
        codes_of_bfloat16(fmt.scale),
    )


def _in_steps(call: Call, x: Tensor, extras: Extras, check: bool) -> dict[str, Any]:
    fmt = call.options.fmt
    codes, blocks = codes_and_scales(call, x, extras, check)
    data = x.new_empty(_stream_bytes(codes.numel(), fmt), dtype=torch.uint8)
    call.pack_bits(codes, fmt.bits, data)
    parts: dict[str, Any] = {"scale": extras.scale, "zero_point": extras.zero_point}
    parts |= {} if blocks is None else blocks._asdict()
    copies = {name: part.clone() for name, part in parts.items() if part is not None}
    return copies | {"data": data, "block": extras.block}


def codes_and_scales(
    call: Call, x: Tensor, extras: Extras, check: bool
) -> tuple[Tensor, BlockScales | None]:
    """A code for each element, and the scales of a `Scaled` format's blocks."""
    fmt = call.options.fmt
    grid = _grid(fmt, x.shape, extras.axis) if isinstance(fmt, Scaled) else ()
    arrays = 3 if isinstance(fmt, Scaled) and fmt._rule._has_zero_point else 2
    found = x.new_zeros(arrays * math.prod(grid) + 1, dtype=torch.int64)
    codes = x.new_empty(x.shape, dtype=code_dtype(fmt))
    write_codes(call, x, codes, extras._replace(block_scales=found), check)
    if not isinstance(fmt, Scaled):
        return codes, None
    return codes, kept_parts(fmt, found, grid, torch.promote_types(x.dtype, torch.float32), check)


def for_each_element(grid: Tensor, lengths: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Repeats each block's entry for its elements. `grid` broadcasts to the grid of blocks."""
    for d, size in enumerate(grid.shape):
        if size > 1 and lengths[d] > 1:
            grid = grid.unsqueeze(d + 1).expand(
                *grid.shape[: d + 1], lengths[d], *grid.shape[d + 1 :]
            )
            grid = grid.flatten(d, d + 1).narrow(d, 0, shape[d])
    return grid.expand(*shape) if shape else grid


def _with_codes_as(dtypes: dict[torch.dtype, torch.dtype], parts: dict[str, Any]) -> dict[str, Any]:
    codes = {name: parts[name] for name in ("scales", "zero_points") if parts.get(name) is not None}
    return parts | {name: c.view(dtypes.get(c.dtype, c.dtype)) for name, c in codes.items()}


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch_dtype(kernel_dtype("dtype", dtype))


def _stream_bytes(count: int, fmt: Format) -> int:
    return -(-count * fmt.bits // 8)


def _grid(fmt: Scaled, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return grid_shape(shape, fmt._block_shape(shape, axis))
