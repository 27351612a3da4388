"""Low-precision arithmetic for PyTorch: the bits of `qref`, at the speed of a memory copy."""

from qref._formats import (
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
    tensor_core,
)

from . import nn, optim
from ._backends import FallbackWarning, backends, use_backend
from ._cast import Cast
from ._codes import decode, encode
from ._dtypes import get_format
from ._matmul.operator import matmul
from ._observe.observation import Observation, observe
from ._packed import Packed, pack
from ._quantize import quantize
from ._simulate.policy import Policy
from ._simulate.simulation import Simulation, remove_simulation, simulate
from ._simulate.weights import round_weights

__version__ = "0.1.0"

__all__ = [
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "Accumulator",
    "Cast",
    "FallbackWarning",
    "Fixed",
    "Float",
    "Format",
    "Observation",
    "Packed",
    "Policy",
    "Posit",
    "Scaled",
    "Simulation",
    "Table",
    "TensorCore",
    "backends",
    "decode",
    "encode",
    "format_names",
    "get_format",
    "matmul",
    "nn",
    "observe",
    "optim",
    "pack",
    "quantize",
    "remove_simulation",
    "round_weights",
    "simulate",
    "tensor_core",
    "use_backend",
]
