"""The same as QPyTorch's."""

from ...qtorch.quant.quant_module import Quantizer

__all__ = ["Quantizer"]
