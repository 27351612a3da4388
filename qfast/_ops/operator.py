"""torch.ops.qfast.quantize: the rounding as autograd, the compiler and tracers see it."""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qref._formats import STOCHASTIC_MODES, Format, Scaled, check_axis, check_seed

from .._backends.call import Extras
from .._backends.prepare import checked_plan, prepare, task_for
from .._plan.dtypes import get_format
from .._torch import transforms_active
from .affine import check_given, checked_extras, on_device, spread, sum_to_given
from .randomness import check_noise
from .sparse import SPARSE_LAYOUTS, check_sparse, round_sparse

_library = torch.library.Library("qfast", "DEF")

# The operator is pure: a stochastic mode takes its Philox key or its noise as a tensor.
# Stored graphs call it, so a new argument comes last and has a default.
_library.define(
    "quantize(Tensor x, str fmt, str rounding, str overflow, int random_bits, Tensor? key, "
    "SymInt offset, Tensor? noise, ScalarType dtype, int axis, Tensor? scale, Tensor? zero_point, "
    "int? block=None, Tensor? tensor_scale=None) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
quantize_op = torch.ops.qfast.quantize.default


class Arguments(NamedTuple):
    x: Tensor
    fmt: str
    rounding: str
    overflow: str
    random_bits: int
    key: Tensor | None
    offset: int
    noise: Tensor | None
    dtype: torch.dtype
    axis: int
    scale: Tensor | None
    zero_point: Tensor | None
    block: int | None = None
    tensor_scale: Tensor | None = None


_TENSORS = ("x", "key", "noise", "scale", "zero_point", "tensor_scale")
_SCALE = Arguments._fields.index("scale")


def check_axis_of(fmt: Format, shape: tuple[int, ...], axis: Any) -> None:
    if isinstance(fmt, Scaled):
        # Only the rank matters, so that a compiled graph's sizes stay symbolic.
        fmt._block_shape([1] * len(shape), axis)
    check_axis(axis)


def check_tensors(
    fmt: Format,
    x: Tensor,
    noise: Any,
    axis: Any,
    scale: Any,
    zero_point: Any,
    block: int | None = None,
    tensor_scale: Tensor | float | None = None,
) -> None:
    if x.is_nested or (x.layout != torch.strided and x.layout not in SPARSE_LAYOUTS):
        kind = "a nested tensor" if x.is_nested else x.layout
        raise TypeError(f"the input must be strided, sparse COO or sparse CSR, got {kind}")
    if x.layout != torch.strided:
        check_sparse(fmt, scale is not None or zero_point is not None)
    check_axis_of(fmt, x.shape, axis)
    check_given(fmt, x.shape, x.device, axis, scale, zero_point, block, tensor_scale)
    if noise is None:
        return
    if not isinstance(noise, Tensor) or noise.layout != torch.strided or noise.is_nested:
        raise TypeError(f"noise must be a strided tensor of integers, got {type(noise).__name__}")
    check_noise(noise, x.shape)
    if noise.device != x.device:
        raise ValueError(f"noise is on {noise.device}, but the input is on {x.device}")


def _options(a: Arguments) -> tuple[Any, ...]:
    task = task_for(a.scale, a.zero_point)
    return a.fmt, a.rounding, a.overflow, a.random_bits, a.x.dtype, a.dtype, task


def _check(a: Arguments, fmt: Format) -> None:
    check_tensors(fmt, a.x, a.noise, a.axis, a.scale, a.zero_point, a.block, a.tensor_scale)
    if a.rounding in STOCHASTIC_MODES and a.key is None and a.noise is None:
        raise ValueError(f"rounding={a.rounding!r} needs a key or noise")
    key = a.key
    if key is not None and (key.dtype, key.ndim, key.device) != (torch.int64, 0, a.x.device):
        raise ValueError(f"the key must be one int64 on {a.x.device}")


def _run(*arguments: Any) -> Tensor:
    a = Arguments(*arguments)
    call = prepare(*_options(a), a.x.device)  # type: ignore[call-arg]
    _check(a, call.options.fmt)
    check_seed(None, a.offset)
    given = (a.scale, a.zero_point, None, a.block, a.tensor_scale)
    extras = Extras(0 if a.key is None else a.key, a.offset, a.noise, a.axis, *given)
    if a.scale is not None or a.zero_point is not None or a.tensor_scale is not None:
        extras = checked_extras(call.options.fmt, a.x.dtype == torch.float64, extras)
    if a.x.layout == torch.strided:
        return call.round(a.x, a.dtype, extras)
    return round_sparse(call, a.x, a.dtype, extras)


def _fake(*arguments: Any) -> Tensor:
    a = Arguments(*arguments)
    _check(a, checked_plan(*_options(a))[0].fmt)
    return torch.empty_like(a.x, dtype=a.dtype)


def _vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int | None]:
    # The dispatcher leaves out the last arguments where they have their defaults.
    a, dims = Arguments(*arguments), dict(zip_longest(Arguments._fields, in_dims))

    def batch_first(name: str) -> Tensor:
        tensor, dim = getattr(a, name), dims[name]
        return (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        )

    counts_elements = a.rounding in STOCHASTIC_MODES and a.noise is None
    shared_scales = dims["scale"] is None and dims["zero_point"] is None
    has_blocks = a.block is not None or isinstance(get_format(a.fmt), Scaled)
    if shared_scales and not counts_elements and not has_blocks:
        noise = None if a.noise is None else batch_first("noise")
        return quantize_op(*a._replace(x=batch_first("x"), key=None, noise=noise)), 0
    if info.batch_size == 0:
        return batch_first("x").to(a.dtype, copy=True), 0
    # Each sample has blocks of its own, and counts its elements from zero, as it would alone.
    batched: dict[str, Any] = {
        name: batch_first(name) for name in _TENSORS if dims[name] is not None
    }
    samples = (
        {name: tensor[i] for name, tensor in batched.items()} for i in range(info.batch_size)
    )
    return torch.stack([quantize_op(*a._replace(**sample)) for sample in samples]), 0


def _scale_derivative(ctx: Any) -> Tensor:
    """Of learned step size quantization: q - x / scale inside the range, and q outside it."""
    a = ctx.arguments._replace(**dict(zip(_TENSORS, ctx.saved_tensors, strict=True)))
    precision = torch.promote_types(a.x.dtype, torch.float32)
    # With its divisor on the CPU, another device would multiply by the reciprocal.
    scale = spread(a.scale.to(precision), a.x.shape, a.axis, a.block)
    quotient = a.x.to(precision) / on_device(scale, a.x.device)
    q = quantize_op(
        *a._replace(x=quotient.detach(), dtype=precision, scale=quotient.new_ones(()).detach())
    )
    fmt = get_format(a.fmt)
    position = quotient
    if a.zero_point is not None:
        position = quotient + spread(a.zero_point, a.x.shape, a.axis, a.block)
    inside = (position > fmt.min) & (position < fmt.max) | (a.overflow == "ignore")
    return torch.where(inside, q - quotient, q)


class StraightThrough(torch.autograd.Function):
    """The derivative is 1, backward and forward. torch.func needs to meet this class itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return quantize_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a = Arguments(*inputs)
        tensors = [getattr(a, name) for name in _TENSORS]
        absent: dict[str, Any] = dict.fromkeys(_TENSORS)
        ctx.arguments = a._replace(**absent)
        if a.scale is not None:
            ctx.scale_shape = a.scale.shape
            ctx.save_for_forward(*tensors)
            # vmap expects the same tensors to be saved for both directions.
            if a.scale.requires_grad or transforms_active():
                ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd itself casts each gradient to its input's dtype.
        results: list[Tensor | None] = [gradients[0]] + [None] * (len(ctx.needs_input_grad) - 1)
        if ctx.needs_input_grad[_SCALE]:
            each, a = gradients[0] * _scale_derivative(ctx), ctx.arguments
            results[_SCALE] = sum_to_given(each, ctx.scale_shape, a.axis, a.block)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        tangent, a = tangents[0], ctx.arguments
        if tangents[_SCALE] is not None:
            derivative = _scale_derivative(ctx)
            step = spread(tangents[_SCALE], derivative.shape, a.axis, a.block)
            tangent = tangent + (step * derivative).where(step != 0, 0)
        return tangent.to(a.dtype, copy=True)


_library.impl("quantize", _run, "CompositeExplicitAutograd")
torch.library.register_fake(quantize_op, _fake, lib=_library)
torch.library.register_vmap(quantize_op, _vmap, lib=_library)
torch.library.register_autograd(
    quantize_op, StraightThrough.backward, setup_context=StraightThrough.setup_context, lib=_library
)
