"""Matrix products. Each takes the elements of a square matrix, and multiplies by its transpose."""

from typing import Any

import torch
from torch import Tensor

import qfast

from . import checks
from .calls import Call, Work
from .rounding import square


def _operands(x: Tensor) -> tuple[Tensor, Tensor]:
    a = square(x).half().float()
    return a, a.T.contiguous()


def torch_mm(x: Tensor, out: Tensor) -> Call:
    a, b = _operands(x)
    return Call(lambda: torch.mm(a, b))


def ours(accumulator: Any, inputs: str = "float16") -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        a, b = (qfast.quantize(operand, inputs) for operand in _operands(x))
        return Call(lambda: qfast.matmul(a, b, accumulator), checks.multiplied(a, b, accumulator))

    return prepare


def mmasim_h100(x: Tensor, out: Tensor) -> Call:
    """It simulates one instruction at a time."""
    from mmasim.nv_ptx import WGMMA

    a, b = (operand.half() for operand in _operands(x))
    instruction = WGMMA("Hopper", "m64n128k16.f32.f16.f16")

    def tile(rows: Tensor, columns: Tensor) -> Tensor:
        total = torch.zeros(64, 128)
        for left, right in zip(rows.split(16, 1), columns.split(16), strict=True):
            total = instruction(left, right, total)
        return total

    def product() -> Tensor:
        tiles = [[tile(rows, columns) for columns in b.split(128, 1)] for rows in a.split(64)]
        return torch.cat([torch.cat(row, 1) for row in tiles])

    return Call(product, checks.multiplied(a, b, qfast.tensor_core("h100", "float16")))
