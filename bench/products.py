"""Matrix products. Each takes the elements of one square matrix, and multiplies it by its transpose."""

from typing import Any

import torch
from torch import Tensor

import qfast

from .work import Call, Work, square


def _operands(x: Tensor) -> tuple[Tensor, Tensor]:
    a = square(x).half().float()
    return a, a.T.contiguous()


def torch_mm(x: Tensor, out: Tensor) -> Call:
    a, b = _operands(x)
    return lambda: torch.mm(a, b)


def ours(accumulator: Any, inputs: str = "float16") -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        a, b = (qfast.quantize(operand, inputs) for operand in _operands(x))
        return lambda: qfast.matmul(a, b, accumulator)

    return prepare
