"""Low-precision arithmetic for PyTorch: the bits of `qref`, at the speed of a memory copy."""

from qref._formats import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    Fixed,
    Float,
    Format,
    Posit,
    Scaled,
    Table,
    format_names,
)

from ._backends import FallbackWarning, backends, use_backend
from ._codes import decode, encode
from ._dtypes import get_format
from ._packed import Packed, pack
from ._quantize import quantize

__version__ = "0.1.0"

__all__ = [
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "FallbackWarning",
    "Fixed",
    "Float",
    "Format",
    "Packed",
    "Posit",
    "Scaled",
    "Table",
    "backends",
    "decode",
    "encode",
    "format_names",
    "get_format",
    "pack",
    "quantize",
    "use_backend",
]
