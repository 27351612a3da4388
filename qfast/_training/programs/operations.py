"""The aten operators that qfast computes itself.

Each function takes the unit, the result's dtype, and the operator's arguments. It returns how it
rounded and the result, or None if this form of the call is left to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qfast._ops.arithmetic import functions as exact

from ..simulate.operands.convolution import Convolution
from ..simulate.operands.geometry import C
from .record import IN_STEPS, ONCE
from .unit import WIDE, Operand, Unit

Result = tuple[str, Tensor] | None
DType = torch.dtype


def _plain(operation: Any, unit: Unit, dtype: DType, *operands: Operand) -> Result:
    return ONCE, unit.apply(operation, dtype, *map(unit.operand, operands))


def _add(unit: Unit, dtype: DType, a: Operand, b: Operand, alpha: float = 1) -> Result:
    if alpha == 1:
        return _plain(exact.add, unit, dtype, a, b)
    return _plain(exact.fma, unit, dtype, alpha, b, a)


def _sub(unit: Unit, dtype: DType, a: Operand, b: Operand, alpha: float = 1) -> Result:
    if alpha == 1:
        return _plain(exact.sub, unit, dtype, a, b)
    return ONCE, unit.apply(exact.fma, dtype, -unit.number(alpha), *map(unit.operand, (b, a)))


def _rsub(unit: Unit, dtype: DType, a: Operand, b: Operand, alpha: float = 1) -> Result:
    return _sub(unit, dtype, b, a, alpha)


def _div(unit: Unit, dtype: DType, a: Operand, b: Operand, rounding_mode: Any = None) -> Result:
    return None if rounding_mode else _plain(exact.div, unit, dtype, a, b)


def with_whole_numbers(stem: str, unit: Unit, dtype: DType, *args: Any, **kwargs: Any) -> Result:
    """One of the four operations, whose operands are not rounded first if they are whole."""
    operands = [
        torch.tensor(x, dtype=WIDE, device="cpu") if type(x) in (int, float) and x % 1 == 0 else x
        for x in args[:2]
    ]
    return OPERATIONS[stem](unit, dtype, *operands, *args[2:], **kwargs)


def _reciprocal(unit: Unit, dtype: DType, x: Tensor) -> Result:
    return ONCE, unit.apply(exact.div, dtype, 1.0, unit.operand(x))


def _pow(unit: Unit, dtype: DType, x: Operand, exponent: Operand) -> Result:
    if not isinstance(x, Tensor) or isinstance(exponent, Tensor):
        return None
    if exponent == -1:
        return _reciprocal(unit, dtype, x)
    return _plain(exact.mul, unit, dtype, x, x) if exponent == 2 else None


def _addcmul(unit: Unit, dtype: DType, c: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Result:
    return _plain(exact.fma, unit, dtype, a, b, c) if value == 1 else None


def _terms(x: Tensor, dim: Sequence[int] | None, keepdim: bool) -> Tensor:
    """`x` with the summed dimensions merged into a last one, in row-major order."""
    if x.ndim == 0:
        return x[None]
    summed = sorted(range(x.ndim)[d] for d in dim or range(x.ndim))
    kept = [d for d in range(x.ndim) if d not in summed]
    shape = [x.shape[d] if d in kept else 1 for d in range(x.ndim) if keepdim or d in kept]
    return x.permute(*kept, *summed).reshape(*shape, math.prod(x.shape[d] for d in summed))


def _sum(
    unit: Unit, to: DType, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Result:
    return IN_STEPS, unit.round(unit.total(_terms(_as(x, dtype), dim, keepdim)), to)


def _mean(
    unit: Unit, to: DType, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Result:
    terms = _terms(_as(x, dtype), dim, keepdim)
    return IN_STEPS, unit.apply(exact.div, to, unit.total(terms), float(terms.shape[-1]))


def _as(x: Tensor, dtype: DType | None) -> Tensor:
    """`dtype` is the one that a sum was asked to convert its terms to."""
    return x.to(dtype or (x.dtype if x.is_floating_point() else WIDE))


def _nansum(unit: Unit, to: DType, x: Tensor, *args: Any, **kwargs: Any) -> Result:
    return _sum(unit, to, x.masked_fill(x.isnan(), 0), *args, **kwargs)


def _trace(unit: Unit, dtype: DType, x: Tensor) -> Result:
    return _sum(unit, dtype, x.diagonal())


def _product(unit: Unit, dtype: DType, a: Tensor, b: Tensor) -> Result:
    return IN_STEPS, unit.round(unit.product(a, b), dtype)


def _add_product(
    unit: Unit, dtype: DType, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Result:
    """`c` is added after the sum, so a linear layer has the same bits however torch splits it."""
    y = unit.round(unit.product(a, b), WIDE)
    if alpha != 1:
        y = unit.apply(exact.mul, WIDE, unit.number(alpha), y)
    if beta == 0:  # torch then ignores c, even if it is NaN
        return IN_STEPS, y.to(dtype)
    if beta == 1:
        return IN_STEPS, unit.apply(exact.add, dtype, y, c)
    return IN_STEPS, unit.apply(exact.fma, dtype, unit.number(beta), c, y)


def _addbmm(unit: Unit, dtype: DType, c: Tensor, a: Tensor, b: Tensor, **factors: float) -> Result:
    return _add_product(unit, dtype, c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _convolution(
    unit: Unit, dtype: DType, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Result:
    n = weight.ndim - 2
    options = tuple(
        each * n if isinstance(each, list) and len(each) == 1 else each for each in options
    )
    left, right, _, finish = Convolution(*options).lower(C, [x, weight])
    y = unit.round(finish(unit.product(left, right)), dtype if bias is None else WIDE)
    if bias is not None:
        y = unit.apply(exact.add, dtype, y, bias.view(-1, *[1] * n))
    return IN_STEPS, y


OPERATIONS: dict[str, Callable[..., Result]] = {
    **{
        name: partial(_plain, getattr(exact, name))
        for name in ("mul", "sqrt", "exp", "log", "tanh")
    },
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _product),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _add_product),
    "add": _add,
    "sub": _sub,
    "rsub": _rsub,
    "div": _div,
    "reciprocal": _reciprocal,
    "pow": _pow,
    "addcmul": _addcmul,
    "sum": _sum,
    "mean": _mean,
    "nansum": _nansum,
    "trace": _trace,
    "addbmm": _addbmm,
    "convolution": _convolution,
}
