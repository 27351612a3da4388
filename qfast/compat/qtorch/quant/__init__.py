"""The rounding functions and the module."""

from .quant_function import block_quantize, fixed_point_quantize, float_quantize, quantizer
from .quant_module import Quantizer

__all__ = ["Quantizer", "block_quantize", "fixed_point_quantize", "float_quantize", "quantizer"]
