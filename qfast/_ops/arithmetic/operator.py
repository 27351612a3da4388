"""torch.ops.qfast.arithmetic: an operation as autograd, the compiler and tracers see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._backends.call import Extras
from qfast._backends.prepare import checked_plan
from qfast._plan.arithmetic.constants import Operation, arithmetic_for
from qref._formats import STOCHASTIC_MODES, check_choice, check_seed

from .run import Rule, checked_operands, compute, empty_result

_library = torch.library.Library("qfast", "FRAGMENT")
_library.define(
    "arithmetic(Tensor a, Tensor? b, Tensor? c, str operation, str fmt, str rounding, "
    "str overflow, int random_bits, ScalarType dtype, Tensor? key, SymInt offset, Tensor? noise) "
    "-> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
arithmetic_op = torch.ops.qfast.arithmetic.default


class Arguments(NamedTuple):
    a: Tensor
    b: Tensor | None
    c: Tensor | None
    operation: str
    fmt: str
    rounding: str
    overflow: str
    random_bits: int
    dtype: torch.dtype
    key: Tensor | None
    offset: int
    noise: Tensor | None

    @property
    def operands(self) -> list[Tensor]:
        return [x for x in (self.a, self.b, self.c) if x is not None]


def _checked(a: Arguments) -> tuple[Rule, Sequence[int], torch.device]:
    operation = Operation[check_choice("operation", a.operation, tuple(Operation.__members__))]
    if len(a.operands) != operation.arity:
        raise ValueError(f"{a.operation} takes {operation.arity} operands")
    shape, device = checked_operands(a.operands, a.noise)
    if a.rounding in STOCHASTIC_MODES and a.noise is None:
        key = a.key
        if key is None or (key.dtype, key.ndim, key.device) != (torch.int64, 0, device):
            raise ValueError(f"rounding={a.rounding!r} needs noise or a key: one int64 on {device}")
    return Rule(operation, a.fmt, a.rounding, a.overflow, a.random_bits, a.dtype), shape, device


def _run(*arguments: Any) -> Tensor:
    a = Arguments(*arguments)
    rule, shape, device = _checked(a)
    check_seed(None, a.offset)
    extras = Extras(0 if a.key is None else a.key, a.offset, a.noise)
    return compute(rule.prepared(device), a.operands, shape, extras)


def _fake(*arguments: Any) -> Tensor:
    a = Arguments(*arguments)
    rule, shape, device = _checked(a)
    arithmetic_for(rule.operation, checked_plan(*rule[1:5], torch.float64, a.dtype, None)[0])
    return empty_result(a.operands, shape, a.dtype, device)


def _vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    a, dims = Arguments(*arguments), Arguments._make(in_dims)._asdict()
    batched = {
        name: getattr(a, name).movedim(d, 0) for name, d in dims.items() if isinstance(d, int)
    }
    if a.rounding in STOCHASTIC_MODES and a.noise is None and info.batch_size:
        # Each sample counts its elements from zero, as it would alone.
        samples = ({name: x[i] for name, x in batched.items()} for i in range(info.batch_size))
        return torch.stack([arithmetic_op(*a._replace(**sample)) for sample in samples]), 0

    names = [name for name in ("a", "b", "c", "noise") if getattr(a, name) is not None]
    shapes = [batched[n].shape[1:] if n in batched else getattr(a, n).shape for n in names]
    shape = torch.broadcast_shapes(*shapes)
    spread: dict[str, Any] = {}
    for name, own in zip(names, shapes, strict=True):
        x = getattr(a, name)
        if name in batched:
            x = batched[name].view(info.batch_size, *[1] * (len(shape) - len(own)), *own)
        if name in batched or own or name == "noise" or all(n not in batched for n in "abc"):
            spread[name] = x.expand(info.batch_size, *shape)
    key = batched["key"].new_zeros(()) if "key" in batched else a.key
    return arithmetic_op(*a._replace(key=key, **spread)), 0


def _times_derivative(operation: str, operands: list[Tensor], which: int, g: Tensor) -> Tensor:
    """Of the exact operation at the operands, by one of them, in their widest dtype."""
    dtype = g.dtype
    for operand in operands:
        dtype = torch.promote_types(dtype, operand.dtype) if operand.ndim else dtype
    # A 0-d operand does not widen the others, so a device with no float64 can take a number.
    g, (x, *others) = g.to(dtype), (x.to(dtype) if x.ndim else x for x in operands)
    match operation:
        case "mul" | "fma" if which < 2:
            return g * (x if which else others[0])
        case "div":
            return -g * (x / others[0] / others[0]) if which else g / others[0]
        case "sqrt":
            return g / (2 * x.sqrt())
        case "exp":
            return g * x.exp()
        case "log":
            return g / x
        case "tanh":
            return g * (1 - x.tanh().square())
    return -g if operation == "sub" and which else g


class Differentiable(torch.autograd.Function):
    """The rounding is straight-through. torch.func needs to meet this class itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return arithmetic_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a = Arguments(*inputs)
        ctx.operation, ctx.dtype, ctx.shape = a.operation, a.dtype, output.shape
        ctx.shapes = [x.shape for x in a.operands]
        # A sum keeps no operand, so that one may be overwritten, as torch's own allows.
        kept = [] if a.operation in ("add", "sub") else a.operands[:2]
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        g, results = gradients[0], [None] * len(ctx.needs_input_grad)
        return tuple(
            _times_derivative(ctx.operation, [*ctx.saved_tensors] or [g], i, g).sum_to_size(shape)
            if ctx.needs_input_grad[i]
            else None
            for i, shape in enumerate(ctx.shapes)
        ) + tuple(results[len(ctx.shapes) :])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        given = [(i, t) for i, t in enumerate(tangents[: len(ctx.shapes)]) if t is not None]
        # torch gives zeros for an operand with no tangent, whose derivative may be infinite.
        first, *rest = (
            _times_derivative(ctx.operation, [*ctx.saved_tensors] or [t], i, t).where(t != 0, 0)
            for i, t in given
        )
        return sum(rest, first).expand(ctx.shape).to(ctx.dtype, copy=True)


_library.impl("arithmetic", _run, "CompositeExplicitAutograd")
torch.library.register_fake(arithmetic_op, _fake, lib=_library)
torch.library.register_vmap(arithmetic_op, _vmap, lib=_library)
torch.library.register_autograd(
    arithmetic_op, Differentiable.backward, setup_context=Differentiable.setup_context, lib=_library
)
