"""Other libraries' ways to round a tensor. Each is checked against what it sets out to do."""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

import qfast

from . import checks, compiling
from .calls import Call, Work
from .rounding import square

# Each compiles at import, and their extensions share a name, so each gets a process of its own.
COMPILING = ("qtorch", "qtorch_plus")

_TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn"}


class Rival(NamedTuple):
    package: str
    work: Work
    graphs: int = 0  # that `torch.compile` makes of it

    @property
    def name(self) -> str:
        return self.package + ("", " compiled", " compiled in two steps")[self.graphs]


def torch_round_trip(fmt: str, graphs: int = 0) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        narrow, wide = getattr(torch, _TYPES.get(fmt, fmt)), x.dtype
        check = checks.wholly_rounded(x, fmt)
        if not graphs:  # small calls are divided by this, so it makes no call that it need not
            return Call(lambda: x.to(narrow).to(wide), check)
        steps = (lambda x: x.to(narrow), lambda y: y.to(wide))
        return Call(compiling.round_trip(x, *steps, graphs), check)

    return prepare


def ml_dtypes_round_trip(fmt: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        import ml_dtypes

        brain = x.dtype == torch.bfloat16
        array = x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if brain else x.numpy()
        narrow = getattr(ml_dtypes, _TYPES[fmt])
        check = checks.wholly_rounded(x, fmt)
        return Call(lambda: array.astype(narrow).astype(array.dtype), check)

    return prepare


def gfloat_round(fmt: str, graphs: int = 0) -> Work:
    """Of a NumPy array, or if it is compiled, of the tensor."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        import gfloat.formats

        info = getattr(gfloat.formats, f"format_info_ocp_{fmt}")
        steps = (lambda x: gfloat.round_ndarray(info, x, sat=True), lambda y: y)
        run = compiling.round_trip(x if graphs else x.numpy(), *steps, graphs)
        return Call(run, checks.wholly_rounded(x, fmt))

    return prepare


def torchao_round_trip(fmt: str, graphs: int = 0) -> Work:
    def nvfp4(x: Tensor, out: Tensor) -> Call:
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        def narrow(x: Tensor) -> Any:
            return NVFP4Tensor.to_nvfp4(x, 16, per_tensor_amax_to_scale(x.abs().max()))

        matrix, wide = square(x), x.dtype
        run = compiling.round_trip(matrix, narrow, lambda y: y.dequantize(wide), graphs)
        return Call(run, checks.wholly_rounded(matrix, "nvfp4_torchao"))

    def mx(x: Tensor, out: Tensor) -> Call:
        from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

        element = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}[fmt]
        matrix, wide = square(x), x.dtype

        def narrow(x: Tensor) -> tuple[Tensor, Tensor]:
            scales, codes = to_mx(x, element, 32)
            return codes, scales.view(torch.uint8)

        def widen(parts: tuple[Tensor, Tensor]) -> Any:
            return to_dtype(*parts, element, 32, wide)

        run = compiling.round_trip(matrix, narrow, widen, graphs, has_e8m0=True)
        return Call(run, checks.wholly_rounded(matrix, fmt))

    return nvfp4 if fmt == "nvfp4" else mx


def compressed_tensors_round_trip(spec: str) -> Work:
    """For signed integers in groups, with float32 scales."""
    fmt: Any = qfast.get_format(spec)

    def prepare(x: Tensor, out: Tensor) -> Call:
        from compressed_tensors.quantization import QuantizationArgs, fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams

        matrix, symmetric = square(x), fmt.rule == "symmetric"
        how = QuantizationArgs(num_bits=fmt.bits, symmetric=symmetric, group_size=fmt.block)

        def run() -> Any:
            groups = matrix.unflatten(1, (-1, fmt.block))
            found = calculate_qparams(groups.amin(2), groups.amax(2), how)
            return fake_quantize(matrix, *found, how)

        # The sign of a zero is not among its aims.
        return Call(run, lambda y: checks.wholly_rounded(matrix, spec)(y + 0.0))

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


def rivals(fmt: str, dtype: torch.dtype, compiled: bool) -> list[Rival]:
    """Each package that has this format for this dtype, and if `compiled`, each that compiles."""
    found, ways = [], range(3 if compiled else 1)
    if fmt in ("e4m3", "e5m2"):
        found += [Rival("torch", torch_round_trip(fmt, graphs), graphs) for graphs in ways]
    if fmt in _TYPES:
        found.append(Rival("ml_dtypes", ml_dtypes_round_trip(fmt)))
    if fmt in _TYPES and dtype in (torch.float32, torch.float64):
        found += [Rival("gfloat", gfloat_round(fmt, graphs), graphs) for graphs in ways[:2]]
    if fmt in ("mxfp8", "mxfp4", "nvfp4") and dtype in (torch.float32, torch.bfloat16):
        found += [Rival("torchao", torchao_round_trip(fmt, graphs), graphs) for graphs in ways]
    if dtype == torch.float32 and fmt in (*_TYPES, "fixed(8,4)"):
        found.append(Rival("qtorch", qpytorch("qtorch", fmt)))
    if dtype == torch.float32 and fmt in (*_TYPES, "fixed(8,4)", "posit8"):
        found.append(Rival("qtorch_plus", qpytorch("qtorch_plus", fmt)))
    return found
