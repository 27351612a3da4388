"""`matmul`, and torch.ops.qfast.matmul, which is how autograd and the compiler see it."""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache
from typing import Any, get_args

import torch
from torch import Tensor

from qfast._plan.dtypes import dtype_name, kernel_dtype
from qfast._torch import evaluated_while_tracing, transforms_active
from qref._formats import (
    FORGETTERS,
    STOCHASTIC_MODES,
    Accumulator,
    AnyAccumulator,
    Format,
    TensorCore,
    with_inputs,
)

from ..randomness import check_sources, key_tensor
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


def matmul(
    a: Tensor,
    b: Tensor,
    accumulator: AnyAccumulator,
    *,
    c: Tensor | None = None,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
) -> Tensor:
    """a @ b + c, summed as `accumulator` does, with the bits that `qref.matmul` gives.

    It broadcasts as `torch.matmul` does, and has that product's gradients.

    Args:
        accumulator: an `Accumulator`, a `TensorCore`, or what `tensor_core` returns.
        c: is rounded to the accumulator's format, and starts the sum. It broadcasts to the result.
        generator, seed: for a stochastic mode, as in `quantize`.
        dtype: the result's, by default the wider of a's and b's. It stores as in `quantize`.
        check: a tensor core refuses an operand that is not a value of its input format, and an
            `Accumulator` a float64 outside 2^-450 to 2^450. With False, nothing is read back from a
            device: the first is rounded to nearest, and the second counts as NaN.
    """
    for name, x in (("a", a), ("b", b), ("c", a if c is None else c)):
        if not isinstance(x, Tensor) or x.is_nested or x.is_sparse:
            raise TypeError(f"{name} must be a strided tensor, got {type(x).__name__}")
    described = describe(accumulator, dtype_name(a.dtype), dtype_name(b.dtype))
    dtype = torch.promote_types(a.dtype, b.dtype) if dtype is None else dtype
    if generator is not None or seed is not None:
        seed, _ = check_sources(generator, seed, 0, None, a.device)
    if not torch.compiler.is_compiling():
        _check(a, b, c, dtype)
    return run_described(a, b, described, dtype, c, generator, seed, check)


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
    how = with_inputs(accumulator, (input_names[0], input_names[1]))
    return _text(how), how.rounding in STOCHASTIC_MODES


@lru_cache(maxsize=256)
def _text(how: Accumulator | TensorCore) -> str:
    return json.dumps({field.name: getattr(how, field.name) for field in fields(how)}, default=str)


@lru_cache(maxsize=256)
def _parse(text: str) -> Accumulator | TensorCore:
    options = json.loads(text)
    return (TensorCore if "block" in options else Accumulator)(**options)


FORGETTERS.append(_parse.cache_clear)


def _check(a: Tensor, b: Tensor, c: Tensor | None, dtype: torch.dtype) -> Any:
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
    how, shapes = _parse(text), _check(a, b, c, dtype)
    if how.rounding in STOCHASTIC_MODES and (
        key is None or (key.dtype, key.ndim, key.device) != (torch.int64, 0, a.device)
    ):
        raise ValueError(f"rounding={how.rounding!r} needs a key: one int64 on {a.device}")
    start = None if c is None else c.detach()
    return run(a.detach(), b.detach(), start, how, shapes, 0 if key is None else key, dtype, check)


def _fake(
    a: Tensor, b: Tensor, c: Tensor | None, text: str, key: Any, dtype: torch.dtype, check: bool
) -> Tensor:
    return a.new_empty(_check(a, b, c, dtype).result, dtype=dtype)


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
