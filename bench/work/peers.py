"""Other libraries' ways to round a tensor. Each is checked against what it sets out to do."""

import importlib
from typing import Any

import torch
from torch import Tensor

import qfast

from . import checks
from .calls import Call, Work
from .rounding import square

# Each compiles at import, and their extensions share a name, so each gets a process of its own.
COMPILING = ("qtorch", "qtorch_plus")

_TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn"}


def torch_round_trip(fmt: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        narrow, wide = getattr(torch, _TYPES.get(fmt, fmt)), x.dtype
        return Call(lambda: x.to(narrow).to(wide), checks.rounded(x, fmt))

    return prepare


def ml_dtypes_round_trip(fmt: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        import ml_dtypes

        brain = x.dtype == torch.bfloat16
        array = x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if brain else x.numpy()
        narrow = getattr(ml_dtypes, _TYPES[fmt])
        return Call(lambda: array.astype(narrow).astype(array.dtype), checks.rounded(x, fmt))

    return prepare


def gfloat_round(fmt: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        import gfloat.formats

        info, array = getattr(gfloat.formats, f"format_info_ocp_{fmt}"), x.numpy()
        return Call(lambda: gfloat.round_ndarray(info, array, sat=True), checks.rounded(x, fmt))

    return prepare


def torchao_round_trip(fmt: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        from torchao.prototype.mx_formats.mx_tensor import MXTensor
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        matrix = square(x)

        def nvfp4() -> Tensor:
            tensor_scale = per_tensor_amax_to_scale(matrix.abs().max())
            return NVFP4Tensor.to_nvfp4(matrix, 16, tensor_scale).dequantize(x.dtype)

        if fmt == "nvfp4":
            return Call(nvfp4, checks.rounded(matrix, "nvfp4_torchao"))
        element = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}[fmt]
        return Call(
            lambda: MXTensor.to_mx(matrix, element, 32).dequantize(x.dtype),
            checks.rounded(matrix, fmt),
        )

    return prepare


def qpytorch(package: str, spec: str, rounding: str = "nearest") -> Work:
    fmt: Any = qfast.get_format(spec)
    if isinstance(fmt, qfast.Float):
        function, arguments, ties = "float", (fmt.exp_bits, fmt.man_bits), "nearest_away"
        # qtorch_plus has normal numbers in the lowest binade.
        lowest = f",bias={2 ** (fmt.exp_bits - 1)},subnormals=false" * (package == "qtorch_plus")
        spec = f"float({fmt.exp_bits},{fmt.man_bits},specials=none{lowest})"
    elif isinstance(fmt, qfast.Fixed):
        function, arguments, ties = "fixed_point", (fmt.width, fmt.frac_bits), "nearest_even"
    else:
        function, arguments, ties = "posit", (fmt.width, fmt.es), "nearest_even"

    def prepare(x: Tensor, out: Tensor) -> Call:
        quantize = getattr(importlib.import_module(f"{package}.quant"), f"{function}_quantize")
        check = checks.rounded(x, spec, ties if rounding == "nearest" else "either")
        # The sign of a zero is not among its aims.
        zero = 0.0 if function == "fixed_point" else -0.0
        return Call(lambda: quantize(x, *arguments, rounding=rounding), lambda y: check(y + zero))

    return prepare


def rivals(fmt: str, dtype: torch.dtype) -> dict[str, Work]:
    """Each package that has this format for this dtype."""
    found = {}
    if fmt in ("e4m3", "e5m2"):
        found["torch"] = torch_round_trip(fmt)
    if fmt in _TYPES:
        found["ml_dtypes"] = ml_dtypes_round_trip(fmt)
    if fmt in _TYPES and dtype in (torch.float32, torch.float64):
        found["gfloat"] = gfloat_round(fmt)
    if fmt in ("mxfp8", "mxfp4", "nvfp4") and dtype in (torch.float32, torch.bfloat16):
        found["torchao"] = torchao_round_trip(fmt)
    if dtype == torch.float32 and fmt in (*_TYPES, "fixed(8,4)"):
        found["qtorch"] = qpytorch("qtorch", fmt)
    if dtype == torch.float32 and fmt in (*_TYPES, "fixed(8,4)", "posit8"):
        found["qtorch_plus"] = qpytorch("qtorch_plus", fmt)
    return found
