"""What is judged against qref."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import qfast

from ..cases.suite import ARITY, Case
from ..expected.intervals import Floats
from .terms import Terms

MOST_ELEMENTS = 1 << 20  # in one call
_TILE = 16  # dot products that share one matrix product


class SubjectError(Exception):
    """Someone else's function gave no usable answer."""


class Results(NamedTuple):
    """The outcome of a call: flat for an unscaled format, and otherwise a block in each row."""

    numbers: NDArray[np.floating[Any]]  # the values, or if it returns codes, what those stand for
    dtype: torch.dtype = torch.float32  # where it had to store values
    codes: NDArray[Any] | None = None
    invalid: NDArray[np.bool_] | None = None  # which of those are no codes of the format
    scales: Floats | None = None  # a column, negative for one that is no code
    tensor_scale: float | None = None
    zero_points: Floats | None = None  # a column, minus infinity for one that is no code

    def rows(self, which: Any) -> "Results":
        parts: Any = (part[which] if isinstance(part, np.ndarray) else part for part in self)
        return Results(*parts)


class Subject(NamedTuple):
    name: str
    answer: Callable[
        [Case], torch.Tensor | Results | None
    ]  # None for a case that it cannot be asked
    note: str = ""  # shown after its name
    device: str = "cpu"
    role: Literal["backend", "subject"] = "backend"
    terms: Terms = Terms()

    def results(self, case: Case, shape: tuple[int, ...]) -> Results:
        """For a case that any subject can be asked. `shape` is that of its blocks, in rows."""
        answer = self.answer(case)
        assert answer is not None
        return answer if isinstance(answer, Results) else Results(answer.numpy().reshape(shape))


def backend_subject(name: str, device: str | None = None) -> Subject:
    device = device or ("cuda" if name == "cuda" else "cpu")
    note = "" if device == "cpu" else f"on {device_name(device)}"
    return Subject(name, partial(_answer, name, device), note, device)


def check_device(device: str) -> None:
    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:  # each kind of device has an error of its own
        raise ValueError(f"--device {device} is not usable: {str(error).splitlines()[0]}") from None


def device_name(device: str) -> str:
    return torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else device


@cache
def _has_float64(device: str) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def _answer(backend: str, device: str, case: Case) -> torch.Tensor | None:
    if case.dots is not None:
        with qfast.use_backend(backend):
            return case.dots.by_qfast(device, math.gcd(len(case.x), _TILE)).cpu()
    arguments: dict[str, Any] = {"x": case.x} | case.options()
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    dtypes = [case.dtype, *(tensor.dtype for tensor in tensors.values())]
    if torch.float64 in dtypes and not _has_float64(device):
        return None
    arguments |= {name: tensor.to(device) for name, tensor in tensors.items()}
    with qfast.use_backend(backend):
        return _call(case, **arguments).cpu()


def _call(q: Case, x: torch.Tensor, **options: Any) -> torch.Tensor:
    if q.via == "matmul":
        return qfast.matmul(x, dtype=q.dtype, **options)
    if q.via in ARITY:
        operands = (each.to(x.device) for each in q.operands())
        return getattr(qfast, q.via)(*operands, q.fmt, q.rounding, dtype=q.dtype, **options)
    if q.via == "encode":
        return qfast.encode(x, q.fmt, q.rounding, **options)
    options |= {"axis": q.axis, "dtype": q.dtype}
    if q.via == "quantize":
        # Poisoned, so that an element that is never written cannot pass.
        out = q.out if x.is_cpu and q.out is not None else torch.empty_like(x, dtype=q.dtype)
        return qfast.quantize(x, q.fmt, q.rounding, out=out.fill_(0.2734375), **options)
    if q.via == "decode":
        return qfast.decode(x, q.fmt, q.dtype)
    packed = qfast.pack(x, q.fmt, q.rounding, **options)
    if q.via == "pack":
        return packed.unpack()
    codes = packed.codes() if q.via == "codes" else getattr(packed, q.via)
    if codes is None or not isinstance(q.fmt, qfast.Scaled):
        raise ValueError(f"{q.fmt} has no {q.via}")
    fmt = q.fmt.scale if q.via == "scales" else q.fmt.element
    return qfast.decode(codes.cpu(), fmt, torch.float64)
