"""Low-precision arithmetic for PyTorch: the bits of `qref`, at the speed of a memory copy."""

from qref._formats import OVERFLOW_RULES, ROUNDING_MODES, Fixed, Float, Format, Posit, format_names

from ._backends import backends, use_backend
from ._dtypes import get_format
from ._quantize import quantize

__version__ = "0.1.0"

__all__ = [
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "Fixed",
    "Float",
    "Format",
    "Posit",
    "backends",
    "format_names",
    "get_format",
    "quantize",
    "use_backend",
]
