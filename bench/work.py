"""Ways to round a tensor. Each takes the input and an output, and returns the call to time."""

import importlib
import math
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


def square(x: Tensor) -> Tensor:
    return x.view(math.isqrt(x.numel()), -1)


def ours(
    fmt: str, rounding: str = "nearest_even", *, allocates: bool = True, **options: Any
) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        if isinstance(qfast.get_format(fmt), qfast.Scaled):
            x, out = square(x), square(out)
        if options or not allocates:
            given = options if allocates else options | {"out": out}
            return lambda: qfast.quantize(x, fmt, rounding, **given)
        return lambda: qfast.quantize(x, fmt, rounding)

    return prepare


def on_backend(name: str, work: Work) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        return qfast.use_backend(name)(work(x, out))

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


def codes(function: str, fmt: str) -> Work:
    """`encode`, `decode`, `pack` or `unpack`."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        if function == "unpack":
            return qfast.pack(x, fmt).unpack
        data = qfast.encode(x, fmt) if function == "decode" else x
        return lambda: getattr(qfast, function)(data, fmt)

    return prepare


def torchao_mxfp4(x: Tensor, out: Tensor) -> Call:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    matrix = square(x)
    return lambda: MXTensor.to_mx(matrix, torch.float4_e2m1fn_x2, 32).dequantize(x.dtype)


def torchao_nvfp4(x: Tensor, out: Tensor) -> Call:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    matrix = square(x)

    def round_trip() -> Tensor:
        tensor_scale = per_tensor_amax_to_scale(matrix.abs().max())
        return NVFP4Tensor.to_nvfp4(matrix, 16, tensor_scale).dequantize(x.dtype)

    return round_trip


def qpytorch(package: str, function: str, *arguments: Any, **options: Any) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        quantize = getattr(importlib.import_module(f"{package}.quant"), function)
        return lambda: quantize(x, *arguments, **options)

    return prepare
