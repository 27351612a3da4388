"""The definition of every format and rounding, in exact arithmetic."""

from . import _released
from ._core.discovery import import_all as _import_all
from ._formats import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    Accumulator,
    Codebook,
    Fixed,
    Float,
    Format,
    ListedFormat,
    MatrixUnit,
    Posit,
    Scaled,
    Table,
    Takum,
    TensorCore,
    format_names,
    get_accumulator,
    get_format,
    register_format,
    tensor_core,
)
from ._matrix.matmul import matmul
from ._operations.arithmetic import add, div, dot, fma, mul, sub
from ._operations.decode import decode
from ._operations.encode import encode
from ._operations.irrational import exp, log, sqrt, tanh
from ._operations.pack import Packed, pack
from ._operations.quantize import quantize
from ._rounding.flags import Flags
from ._scale_rules.base import ScaleRule

__all__ = [
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "Accumulator",
    "Codebook",
    "Fixed",
    "Flags",
    "Float",
    "Format",
    "ListedFormat",
    "MatrixUnit",
    "Packed",
    "Posit",
    "ScaleRule",
    "Scaled",
    "Table",
    "Takum",
    "TensorCore",
    "add",
    "decode",
    "div",
    "dot",
    "encode",
    "exp",
    "fma",
    "format_names",
    "get_accumulator",
    "get_format",
    "log",
    "matmul",
    "mul",
    "pack",
    "quantize",
    "register_format",
    "sqrt",
    "sub",
    "tanh",
    "tensor_core",
]

# Pickles name this module, so that private files can move.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
_released.alias_modules()

# Each file in these folders registers the family, the rule or the unit that it defines.
_import_all("qref._families")
_import_all("qref._scale_rules")
_import_all("qref._formats.units")
