"""The rounding functions and the module."""

from .quant_function import (
    act_format_quantize,
    block_quantize,
    configurable_table_quantize,
    configurable_table_quantize_geomean,
    configurable_table_quantize_rounding_hint,
    fixed_point_quantize,
    float_quantize,
    new_format_quantize,
    posit_quantize,
    posit_sigmoid,
    posit_tanh,
    posit_tanh_enhanced,
    quantizer,
)
from .quant_module import Quantizer

__all__ = [
    "Quantizer",
    "act_format_quantize",
    "block_quantize",
    "configurable_table_quantize",
    "configurable_table_quantize_geomean",
    "configurable_table_quantize_rounding_hint",
    "fixed_point_quantize",
    "float_quantize",
    "new_format_quantize",
    "posit_quantize",
    "posit_sigmoid",
    "posit_tanh",
    "posit_tanh_enhanced",
    "quantizer",
]
