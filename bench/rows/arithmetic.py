"""Correctly rounded arithmetic on values of the format, against torch's own operation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import qfast
from qfast.conformance.cases.suite import ARITY

from ..work import checks
from ..work.calls import Call, Work
from .row import Row, Versus

_SECTION, _ELEMENTS = "2^22 float32, arithmetic", 1 << 22
_FORMATS = ("float16", "fixed(16,8)", "posit16")
_ELEMENTARY = ("exp", "log", "tanh")
_IN_PYCHOP = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_IN_PYCHOP |= {op: op for op in ("sqrt", *_ELEMENTARY)}
_IN_APYTYPES = {"add": "__add__", "sub": "__sub__", "mul": "__mul__", "div": "__truediv__"}


def rows(quick: bool) -> Iterator[Row]:
    for fmt in _FORMATS[: 1 if quick else None]:
        for op in ("add", "exp") if quick else ARITY:
            versus = Versus(f"torch's {op}", _work(_torch, op, fmt), 5 if op in _ELEMENTARY else 2)
            yield _row(f"{op} in {fmt}", _work(_ours, op, fmt), versus)
    if quick:
        return
    for peer, bind, ops in (("apytypes", _apytypes, _IN_APYTYPES), ("pychop", _pychop, _IN_PYCHOP)):
        for op in ops:
            versus = Versus("qfast", _work(_ours, op, "float16"))
            yield _row(f"{peer} {op} in float16", _work(bind, op, "float16"), versus, peer)


def _row(name: str, work: Work, versus: Versus, peer: str | None = None) -> Row:
    return Row(_SECTION, name, work, _ELEMENTS, versus, peer=peer, streams=False)


def _work(bind: Callable[..., Callable[[], Any]], op: str, fmt: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        # pychop refuses a divisor of zero, and log's zero.
        x = qfast.quantize(x.abs() if op in ("sqrt", "log") else x, fmt)
        x = x.masked_fill_(x == 0, 1)
        operands = [x.roll(shift) for shift in range(ARITY[op])]
        return Call(bind(op, fmt, *operands), checks.computed(op, operands, fmt))

    return prepare


def _ours(op: str, fmt: str, *operands: Tensor) -> Callable[[], Any]:
    return partial(getattr(qfast, op), *operands, fmt)


def _torch(op: str, fmt: str, *operands: Tensor) -> Callable[[], Any]:
    if op == "fma":
        return partial(torch.addcmul, operands[2], *operands[:2])
    return partial(getattr(torch, op), *operands)


def _apytypes(op: str, fmt: str, *operands: Tensor) -> Callable[[], Any]:
    """On its own arrays, so that no conversion is timed."""
    from apytypes import APyFloatArray

    a, b = (APyFloatArray.from_array(x.numpy(), exp_bits=5, man_bits=10) for x in operands)
    return partial(getattr(a, _IN_APYTYPES[op]), b)


def _pychop(op: str, fmt: str, *operands: Tensor) -> Callable[[], Any]:
    import pychop

    return partial(getattr(pychop, _IN_PYCHOP[op]), *operands, pychop.Chop(5, 10))
