"""Finding a subject's function, and making one call of it."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfast._cli.terminal import printable

from ..subject import SubjectError
from ..terms import Terms
from .library import c_function, is_library

Function = Callable[..., Any]

_LONGEST_MESSAGE = 300


class Reply(NamedTuple):
    """What a call returned, on the CPU. Values are float32 or float64, and codes are integers."""

    result: NDArray[Any]
    dtype: str  # the one that the subject gave the result in
    scales: NDArray[Any] | None = None
    third: NDArray[Any] | None = None  # a tensor scale or zero points, as the format has


def split_spec(spec: str) -> tuple[str, str]:
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise ValueError(
            "a subject is written module:function, file.py:function or library.so:symbol, "
            f"got {spec!r}"
        )
    return source, name


def load(spec: str) -> Function:
    source, name = split_spec(spec)
    if is_library(source):
        return c_function(source, name)
    is_file = source.endswith(".py")
    sys.path.insert(0, os.path.abspath(os.path.dirname(source) if is_file else "."))
    try:
        found = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
        first, *rest = name.split(".")
        if not is_file and first not in found:  # the module may make its attributes on demand
            found = {first: getattr(sys.modules[source], first)}
        if first not in found:
            raise AttributeError(f"{source} has no attribute {first!r}")
        function = reduce(getattr, rest, found[first])
    except BaseException as error:
        raise SubjectError(f"loading it raised {described(error)}") from None
    if not callable(function):
        raise SubjectError(f"it is a {type(function).__name__}, and cannot be called")
    return function


def invoke(function: Function, x: Tensor, noise: Tensor | None, terms: Terms, device: str) -> Reply:
    """Calls the subject, which may overwrite `x` and `noise`."""
    shape, size = tuple(x.shape), x.numel()
    arguments = [
        _as_numpy(tensor) if terms.array == "numpy" else tensor.to(device)
        for tensor in (x, noise)
        if tensor is not None
    ]
    try:
        reply = _reply(function(*arguments), terms.returns)
    except SubjectError:
        raise
    except BaseException as error:
        hint = (
            " A stochastic mode's subject takes (x, noise)."
            if noise is not None and isinstance(error, TypeError)
            else ""
        )
        raise SubjectError(f"raised {described(error)}.{hint}") from None
    for part in (reply.result, reply.scales, reply.third):
        if part is not None and part.size > size:
            raise SubjectError(f"returned the shape {part.shape} for an input of shape {shape}.")
    return reply


def _as_numpy(tensor: Tensor) -> NDArray[Any]:
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    return tensor.view(torch.int16).numpy().view(importlib.import_module("ml_dtypes").bfloat16)


def _reply(returned: Any, returns: str) -> Reply:
    several = isinstance(returned, tuple | list)
    if returns != "codes,scales":
        if several:
            raise SubjectError(
                f"returned a {type(returned).__name__}, not a tensor or an array. For codes and "
                "scales, give --returns codes,scales or returns='codes,scales'."
            )
        result = _array(returned)
        return Reply(_values(result) if returns == "values" else _bits(result), _dtype(result))
    if not (several and len(returned) in (2, 3)):
        what = f"{len(returned)} things" if several else f"a {type(returned).__name__}"
        raise SubjectError(
            f"returned {what}, not (codes, scales), (codes, scales, tensor scale) or "
            "(codes, scales, zero points)."
        )
    codes, scales, third = (*returned, None)[:3]
    codes, scales = _array(codes), _array(scales)
    if third is not None:
        third = _array(np.array(float(third)) if isinstance(third, int | float) else third)
        third = _values(third) if "float" in _dtype(third) else _bits(third)
    # A wide float holds a scale's value. An 8-bit float or an integer holds its code.
    holds_values = "float" in _dtype(scales) and scales.itemsize > 1
    scales = _values(scales) if holds_values else _bits(scales)
    return Reply(_bits(codes), _dtype(codes), scales, third)


def _array(returned: Any) -> Tensor | NDArray[Any]:
    if not isinstance(returned, Tensor | np.ndarray | np.generic):
        raise SubjectError(f"returned a {type(returned).__name__}, not a tensor or an array.")
    if not any(word in _dtype(returned) for word in ("float", "int")):
        raise SubjectError(f"returned {returned.dtype}, not real numbers.")
    if isinstance(returned, Tensor):
        return returned.detach().cpu().to_dense().resolve_neg().contiguous()
    native = returned.dtype if returned.dtype.isnative else returned.dtype.newbyteorder("=")
    return np.asarray(returned, native, order="C")


def _dtype(array: Any) -> str:
    return str(array.dtype.name if isinstance(array.dtype, np.dtype) else array.dtype).removeprefix(
        "torch."
    )


def _values(array: Tensor | NDArray[Any]) -> NDArray[Any]:
    name = "float32" if "float" in _dtype(array) and array.itemsize <= 4 else "float64"
    if isinstance(array, Tensor):
        return array.to(getattr(torch, name)).numpy()
    return array.astype(name, copy=False)


def _bits(array: Tensor | NDArray[Any]) -> NDArray[Any]:
    signed = _dtype(array) in ("int8", "int16", "int32", "int64")
    name = f"{'int' if signed else 'uint'}{8 * array.itemsize}"
    if isinstance(array, Tensor):
        return array.view(getattr(torch, name)).numpy()
    return array.view(name)


def described(error: BaseException, caller: str = __file__) -> str:
    """One line that is safe to print, with the place in the subject's code that raised."""
    text = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE].rstrip(".:")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if (
        frame.filename == caller
        or frame.filename.startswith("<frozen")
        or "importlib" in frame.filename
    ):
        return printable(text)
    return printable(f"{text} ({os.path.basename(frame.filename)}, line {frame.lineno})")
