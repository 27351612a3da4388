"""Calls someone else's a @ b + c, by the hosts that run a quantizer.

A host passes two arrays. Here the first holds a, b and c end to end, and the second their sizes.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qref._formats import check_choice

from ..subjects.hosts.calling import Function, described, load, split_spec
from ..subjects.hosts.library import MARKS, ROOM, find_symbol, is_library
from ..subjects.hosts.process import SubjectProcess
from ..subjects.hosts.thread import SubjectThread
from ..subjects.judge import Host, checked_timeout
from ..subjects.subject import SubjectError, check_device
from ..subjects.terms import Terms
from .operands import Matrix, Operands

Ask = Callable[[Operands], Matrix]


@contextmanager
def asking(subject: str | Function, array: str, device: str, timeout: float) -> Iterator[Ask]:
    """Yields what calls the subject, and raises `SubjectError` if it gives no usable answer."""
    timeout = checked_timeout(timeout)
    terms = Terms(array=check_choice("kind of array", array, ("torch", "numpy")))
    if not (isinstance(subject, str) or callable(subject)):
        raise TypeError(f"a subject is a function or 'module:function', got {subject!r}")
    is_c = isinstance(subject, str) and is_library(split_spec(subject)[0])
    if is_c and array != "torch":
        raise ValueError("a C subject takes pointers, and no NumPy array. Leave out `array`")
    check_device(device)
    if (is_c or array == "numpy") and torch.device(device).type != "cpu":
        raise ValueError(f"only a torch tensor can be put on {device}. Leave out the device")
    host = (
        SubjectProcess(subject, terms, device, timeout, load_product)
        if isinstance(subject, str)
        else SubjectThread(partial(_call, subject), terms, device, timeout)
    )
    with closing(host):
        yield partial(_ask, host)


def _ask(host: Host, operands: Operands) -> Matrix:
    flat = np.concatenate([x.ravel() for x in operands])
    try:
        reply = host(torch.from_numpy(flat), torch.tensor(operands.shape))
        if "float" not in reply.dtype:
            raise SubjectError(f"returned {reply.dtype}, not floats.")
        with np.errstate(all="ignore"):
            result = reply.result.astype(np.float32)
        if not np.array_equal(result, reply.result, equal_nan=True):
            raise SubjectError("returned float64 numbers that float32 does not hold. Round them.")
    except SubjectError as error:
        m, k, n = operands.shape
        raise SubjectError(f"{error} It was given a of {m} x {k} and b of {k} x {n}.") from None
    return result


def load_product(spec: str) -> Function:
    source, name = split_spec(spec)
    return partial(_call, _c_product(source, name) if is_library(source) else load(spec))


def _call(function: Function, flat: Any, sizes: Any) -> Any:
    m, k, n = sizes.tolist()
    parts = flat[: m * k].reshape(m, k), flat[m * k : -m * n].reshape(k, n), flat[-m * n :]
    # Copies, since a kernel may need each matrix to be aligned.
    a, b, c = (x.clone() if isinstance(x, Tensor) else x.copy() for x in parts)
    try:
        result = function(a, b, c.reshape(m, n))
    except SubjectError:
        raise
    except BaseException as error:
        uncalled = isinstance(error, TypeError) and "argument" in str(error)
        hint = " A subject takes (a, b, c)." * uncalled
        raise SubjectError(f"raised {described(error, __file__)}.{hint}") from None
    if not isinstance(result, Tensor | np.ndarray):
        raise SubjectError(f"returned a {type(result).__name__}, not a tensor or an array.")
    if tuple(result.shape) != (m, n):
        raise SubjectError(f"returned the shape {tuple(result.shape)}, not {(m, n)}.")
    return result


def _c_product(path: str, symbol: str) -> Function:
    """void symbol(const float *a, const float *b, const float *c, float *d, size_t m, size_t n,
    size_t k)"""
    function = find_symbol(path, symbol)
    function.argtypes, function.restype = [ctypes.c_void_p] * 4 + [ctypes.c_size_t] * 3, None

    def subject(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        d = torch.empty(c.numel() + ROOM, dtype=torch.int32)
        d.numpy().fill(MARKS[0])  # a signalling NaN, which no operand holds
        function(*(x.data_ptr() for x in (a, b, c, d)), *c.shape, a.shape[1])
        marked = d.numpy() == MARKS[0]
        if not marked[c.numel() :].all():
            raise SubjectError("wrote past the end of d.")
        if marked[: c.numel()].any():
            row, column = divmod(int(marked.argmax()), c.shape[1])
            raise SubjectError(f"left outputs unwritten. The first is d[{row}][{column}].")
        return d[: c.numel()].view(torch.float32).reshape(c.shape)

    return subject
