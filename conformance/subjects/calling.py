"""Finding a subject's function, and making one call of it."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from qfast._cli.terminal import printable

from .subject import SubjectError

Function = Callable[..., Any]

_LONGEST_MESSAGE = 300


def split_spec(spec: str) -> tuple[str, str]:
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise ValueError(f"a subject is written module:function or file.py:function, got {spec!r}")
    return source, name


def load(spec: str) -> Function:
    source, name = split_spec(spec)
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
        raise SubjectError(f"loading it raised {_described(error)}") from None
    if not callable(function):
        raise SubjectError(f"it is a {type(function).__name__}, and cannot be called")
    return function


def invoke(function: Function, x: Tensor, noise: Tensor | None, device: str) -> Tensor:
    """Calls the subject, which may overwrite `x` and `noise`. Gives CPU float32 or float64."""
    shape, arguments = x.shape, [t.to(device) for t in (x, noise) if t is not None]
    try:
        result = function(*arguments)
        if isinstance(result, Tensor) and not (result.is_complex() or result.dtype == torch.bool):
            wide = result.dtype == torch.float64 or not result.is_floating_point()
            result = result.detach().cpu().to_dense()
            result = result.to(torch.float64 if wide else torch.float32).contiguous()
    except BaseException as error:
        hint = (
            " A stochastic mode's subject takes (x, noise)."
            if noise is not None and isinstance(error, TypeError)
            else ""
        )
        raise SubjectError(f"raised {_described(error)}.{hint}") from None
    if not isinstance(result, Tensor):
        raise SubjectError(f"returned a {type(result).__name__}, not a tensor.")
    if not result.is_floating_point():
        raise SubjectError(f"returned a tensor of {result.dtype}, not of real numbers.")
    if result.shape != shape:
        raise SubjectError(
            f"returned the shape {tuple(result.shape)} for an input of shape {tuple(shape)}."
        )
    return result


def _described(error: BaseException) -> str:
    """One line that is safe to print, with the place in the subject's code that raised."""
    text = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE].rstrip(".:")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if (
        frame.filename == __file__
        or frame.filename.startswith("<frozen")
        or "importlib" in frame.filename
    ):
        return printable(text)
    return printable(f"{text} ({os.path.basename(frame.filename)}, line {frame.lineno})")
