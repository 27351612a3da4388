"""torch.ops.qfast.matmul, which is how autograd and the compiler see a product."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_args

import torch
from torch import Tensor

from qfast._plan.dtypes import kernel_dtype
from qfast._torch import evaluated_while_tracing, transforms_active
from qref._formats import (
    FORGETTERS,
    STOCHASTIC_MODES,
    Accumulator,
    AnyAccumulator,
    Format,
    MatrixUnit,
    TensorCore,
    get_accumulator,
    with_inputs,
)

from ..randomness import key_tensor
from ..tracing import exporting_to_onnx
from .run import run
from .shapes import as_matrices, checked_shapes

_library = torch.library.Library("qfast", "FRAGMENT")
_library.define(
    "matmul(Tensor a, Tensor b, Tensor? c, str accumulator, Tensor? key, "
    "ScalarType dtype, bool check) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_matmul_op = torch.ops.qfast.matmul.default
_KINDS = get_args(AnyAccumulator)


def run_described(
    a: Tensor,
    b: Tensor,
    described: tuple[str, bool],
    dtype: torch.dtype,
    c: Tensor | None = None,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    check: bool = False,
) -> Tensor:
    if exporting_to_onnx():
        raise ValueError("ONNX cannot express an accumulator")
    text, stochastic = described
    key = key_tensor(generator, seed, a.device) if stochastic else None
    transformed = not torch.compiler.is_compiling() and transforms_active()
    return (_Product.apply if transformed else _matmul_op)(a, b, c, text, key, dtype, check)


def describe(accumulator: AnyAccumulator, *input_names: str) -> tuple[str, bool]:
    """Its text for the operator, and whether it is stochastic."""
    return evaluated_on(_describe, accumulator, *input_names)


def evaluated_on(function: Callable[..., Any], how: AnyAccumulator, *names: str) -> Any:
    """Calls `function` now, even while compiling. torch 2.10 then takes only plain arguments."""
    if not (torch.compiler.is_dynamo_compiling() and isinstance(how, _KINDS)):
        return function(how, *names)
    options = [(name, _plain(getattr(how, name))) for name in type(how).__match_args__]
    return _evaluated(function, type(how), tuple(options), *names)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([str(each) for each in value])
    return str(value) if isinstance(value, Format) else value


@evaluated_while_tracing
def _evaluated(function: Callable[..., Any], kind: type, options: Any, *names: str) -> Any:
    return function(kind(**dict(options)), *names)


def _describe(accumulator: AnyAccumulator, *input_names: str) -> tuple[str, bool]:
    return described_as(with_inputs(accumulator, (input_names[0], input_names[1])))


@lru_cache(maxsize=256)
def described_as(how: Accumulator | MatrixUnit) -> tuple[str, bool]:
    return str(how), how.rounding in STOCHASTIC_MODES


@lru_cache(maxsize=256)
def parse(text: str) -> Accumulator | MatrixUnit:
    if not text.startswith("{"):
        return with_inputs(get_accumulator(text), ("", ""))
    options = json.loads(text)  # from a program that version 0.1.0 exported
    return (TensorCore if "block" in options else Accumulator)(**options)


FORGETTERS.extend([parse.cache_clear, described_as.cache_clear])


def check_tensors(a: Tensor, b: Tensor, c: Tensor | None, dtype: torch.dtype) -> Any:
    for name, x in (("a", a), ("b", b), ("c", a if c is None else c)):
        kernel_dtype(f"{name}'s dtype", x.dtype)
        if x.layout != torch.strided:
            raise TypeError(f"{name} must be a strided tensor, got {x.layout}")
        if x.device != a.device:
            raise ValueError(f"{name} is on {x.device}, but a is on {a.device}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    kernel_dtype("dtype", dtype)
    return checked_shapes(a, b, c)


def _run(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    text: str,
    key: Tensor | None,
    dtype: torch.dtype,
    check: bool,
) -> Tensor:
    how, shapes = parse(text), check_tensors(a, b, c, dtype)
    if isinstance(how, MatrixUnit) and how.is_block_scaled:
        raise ValueError(f"{how} needs the operands' block scales")
    if how.rounding in STOCHASTIC_MODES and (
        key is None or (key.dtype, key.ndim, key.device) != (torch.int64, 0, a.device)
    ):
        raise ValueError(f"rounding={how.rounding!r} needs a key: one int64 on {a.device}")
    start = None if c is None else c.detach()
    return run(a.detach(), b.detach(), start, how, shapes, 0 if key is None else key, dtype, check)


def _fake(
    a: Tensor, b: Tensor, c: Tensor | None, text: str, key: Any, dtype: torch.dtype, check: bool
) -> Tensor:
    return a.new_empty(check_tensors(a, b, c, dtype).result, dtype=dtype)


def _vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    """Each sample counts its elements from zero, as it would alone."""
    pairs = list(zip(arguments, in_dims, strict=False)) + [
        (x, None) for x in arguments[len(in_dims) :]
    ]
    samples = (
        [x if dim is None else x.select(dim, i) for x, dim in pairs] for i in range(info.batch_size)
    )
    return torch.stack([_matmul_op(*sample) for sample in samples]), 0


class _Product(torch.autograd.Function):
    """The derivatives are those of a @ b + c. torch.func needs to meet this class itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _matmul_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, c = inputs[:3]
        ctx.save_for_backward(a, b)
        ctx.c_shape = None if c is None else c.shape

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), needed = ctx.saved_tensors, ctx.needs_input_grad
        dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), gradients[0].dtype)
        left, right = as_matrices(a.to(dtype), b.to(dtype))
        shapes = checked_shapes(a, b, None)
        g = gradients[0].to(dtype).reshape(*shapes.batch, shapes.rows, shapes.columns)
        return (
            (g @ right.mT).sum_to_size(left.shape).reshape(a.shape) if needed[0] else None,
            (left.mT @ g).sum_to_size(right.shape).reshape(b.shape) if needed[1] else None,
            gradients[0].sum_to_size(ctx.c_shape)
            if ctx.c_shape is not None and needed[2]
            else None,
            *[None] * 4,
        )


_library.impl("matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake(_matmul_op, _fake, lib=_library)
torch.library.register_vmap(_matmul_op, _vmap, lib=_library)
torch.library.register_autograd(
    _matmul_op, _Product.backward, setup_context=_Product.setup_context, lib=_library
)
