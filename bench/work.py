"""Ways to round a tensor. Each takes the input and an output, and returns the call to time."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import qfast

Call = Callable[[], object]
Work = Callable[[Tensor, Tensor], Call]


def copy(x: Tensor, out: Tensor) -> Call:
    return lambda: out.copy_(x)


def clone(x: Tensor, out: Tensor) -> Call:
    return lambda: x.clone()


def ours(fmt: str, rounding: str = "nearest_even", *, allocates: bool = True) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        if allocates:
            return lambda: qfast.quantize(x, fmt, rounding)
        return lambda: qfast.quantize(x, fmt, rounding, out=out)

    return prepare


def torch_round_trip(x: Tensor, out: Tensor) -> Call:
    return lambda: x.to(torch.float8_e4m3fn).to(torch.float32)


def ml_dtypes_round_trip(x: Tensor, out: Tensor) -> Call:
    import ml_dtypes

    array = x.numpy()
    return lambda: array.astype(ml_dtypes.float8_e4m3fn).astype(array.dtype)


def gfloat_round(x: Tensor, out: Tensor) -> Call:
    import gfloat
    from gfloat.formats import format_info_ocp_e4m3

    array = x.numpy()
    return lambda: gfloat.round_ndarray(format_info_ocp_e4m3, array, sat=True)


def qpytorch(package: str, function: str, *arguments: Any, **options: Any) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        quantize = getattr(importlib.import_module(f"{package}.quant"), function)
        return lambda: quantize(x, *arguments, **options)

    return prepare
