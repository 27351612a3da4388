"""`quantizer`, as a module."""

import torch
from torch import Tensor

from ..number import Number
from .quant_function import quantizer

__all__ = ["Quantizer"]


class Quantizer(torch.nn.Module):
    def __init__(
        self,
        forward_number: Number | None = None,
        backward_number: Number | None = None,
        forward_rounding: str = "stochastic",
        backward_rounding: str = "stochastic",
    ) -> None:
        super().__init__()
        self.quantize = quantizer(
            forward_number, backward_number, forward_rounding, backward_rounding
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.quantize(x)
