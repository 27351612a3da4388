"""The definition of every format and rounding, in exact arithmetic."""

from ._arithmetic import add, div, dot, fma, mul, sub
from ._decode import decode
from ._encode import encode
from ._formats import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    Accumulator,
    Fixed,
    Float,
    Format,
    Posit,
    Scaled,
    Table,
    TensorCore,
    format_names,
    get_format,
    tensor_core,
)
from ._irrational import exp, log, sqrt, tanh
from ._matmul import matmul
from ._quantize import quantize

__all__ = [
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "Accumulator",
    "Fixed",
    "Float",
    "Format",
    "Posit",
    "Scaled",
    "Table",
    "TensorCore",
    "add",
    "decode",
    "div",
    "dot",
    "encode",
    "exp",
    "fma",
    "format_names",
    "get_format",
    "log",
    "matmul",
    "mul",
    "quantize",
    "sqrt",
    "sub",
    "tanh",
    "tensor_core",
]
