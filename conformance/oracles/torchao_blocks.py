"""torchao: the MX floats under all four rules, and its own NVFP4."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import qref
from qref import Scaled

from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .common import compare_blocks

_ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}


def _mx(element: Any, rule: str, x: Any) -> torch.Tensor:
    packed = MXTensor.to_mx(torch.from_numpy(x), element, 32, ScaleCalculationMode(rule))
    return packed.dequantize(torch.float32)


def _nvfp4(x: Any) -> torch.Tensor:
    tensor = torch.from_numpy(x)
    tensor_scale = per_tensor_amax_to_scale(tensor.abs().max())
    return NVFP4Tensor.to_nvfp4(tensor, 16, tensor_scale).dequantize(torch.float32)


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    # A block that is not finite is left out: it has no one rule for those.
    if suite.fmt == qref.get_format("nvfp4_torchao") and isinstance(suite.fmt, Scaled):
        yield from compare_blocks(suite.fmt, selection, torch.float32, _nvfp4, finite=True)
    for name, element in _ELEMENTS.items():
        for fmt in (Scaled(name, 32, rule=rule) for rule in ("floor", "ceil", "even", "rceil")):
            if fmt == suite.fmt:
                ask = partial(_mx, element, fmt.rule)
                yield from compare_blocks(fmt, selection, torch.float32, ask, finite=True)
