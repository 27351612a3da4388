"""Low-precision arithmetic for PyTorch: the bits of `qref`, at the speed of a memory copy."""

from qref._formats import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    Accumulator,
    Codebook,
    Fixed,
    Float,
    Format,
    MatrixUnit,
    Posit,
    Scaled,
    Table,
    Takum,
    TensorCore,
    format_names,
    get_accumulator,
    register_format,
    tensor_core,
)

from . import _released, nn, optim
from ._backends.choice import FallbackWarning, backends, use_backend
from ._ops.arithmetic.functions import add, div, exp, fma, log, mul, sqrt, sub, tanh
from ._ops.codes.elements import decode, encode
from ._ops.codes.packed import Packed, pack
from ._ops.matmul.product import matmul
from ._ops.quantize import quantize
from ._plan.dtypes import get_format
from ._training.casts.cast import Cast
from ._training.casts.stateful import Delayed, Learned, Static
from ._training.files.load import load_weights
from ._training.files.policies import load_policies, save_policies
from ._training.files.save import save_model
from ._training.gptq.run import gptq
from ._training.observe.observation import Observation, observe
from ._training.programs.context import Arithmetic, arithmetic
from ._training.search.bits import bits_per_weight
from ._training.search.choice import search
from ._training.simulate.policies.policy import Policy
from ._training.simulate.simulation import Simulation, calibrate, remove_simulation, simulate
from ._training.simulate.weights import round_weights
from ._version import __version__ as __version__

_released.alias_modules()

__all__ = [
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "Accumulator",
    "Arithmetic",
    "Cast",
    "Codebook",
    "Delayed",
    "FallbackWarning",
    "Fixed",
    "Float",
    "Format",
    "Learned",
    "MatrixUnit",
    "Observation",
    "Packed",
    "Policy",
    "Posit",
    "Scaled",
    "Simulation",
    "Static",
    "Table",
    "Takum",
    "TensorCore",
    "add",
    "arithmetic",
    "backends",
    "bits_per_weight",
    "calibrate",
    "decode",
    "div",
    "encode",
    "exp",
    "fma",
    "format_names",
    "get_accumulator",
    "get_format",
    "gptq",
    "load_policies",
    "load_weights",
    "log",
    "matmul",
    "mul",
    "nn",
    "observe",
    "optim",
    "pack",
    "quantize",
    "register_format",
    "remove_simulation",
    "round_weights",
    "save_model",
    "save_policies",
    "search",
    "simulate",
    "sqrt",
    "sub",
    "tanh",
    "tensor_core",
    "use_backend",
]
