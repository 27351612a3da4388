"""The definition of every format and rounding, in exact arithmetic."""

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
from ._matrix.matmul import matmul
from ._operations.arithmetic import add, div, dot, fma, mul, sub
from ._operations.decode import decode
from ._operations.encode import encode
from ._operations.irrational import exp, log, sqrt, tanh
from ._operations.quantize import quantize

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
