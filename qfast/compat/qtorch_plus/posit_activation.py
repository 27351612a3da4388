"""tanh as a few operations on a posit's bits approximate it."""

import torch
from torch import Tensor

from .._derivatives import like_tanh
from .quant import posit_tanh, posit_tanh_enhanced

__all__ = ["PositTanhModule", "PositTanhModuleEnhanced", "RefTanhModule"]


class PositTanhFunction:
    @staticmethod
    def apply(input: Tensor) -> Tensor:
        return like_tanh(lambda x: posit_tanh(x, 16), input)


class PositTanhFunctionEnhanced:
    @staticmethod
    def apply(input: Tensor) -> Tensor:
        return like_tanh(lambda x: posit_tanh_enhanced(x, 16), input)


class PositTanhModule(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return PositTanhFunction.apply(input)


class PositTanhModuleEnhanced(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return PositTanhFunctionEnhanced.apply(input)


class RefTanhModule(torch.nn.Tanh):
    """The true tanh, for comparison."""
