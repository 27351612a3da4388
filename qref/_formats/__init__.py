"""Format descriptions: parameters, limits, names and options. Nothing here rounds a number."""

from .accumulators import Accumulator, TensorCore
from .tensor_cores import GPUS, Summing, check_summing, tensor_core, with_inputs
from .base import MAX_LISTED_BITS, Format, power_of_two
from .checks import check_choice, check_int
from .fixed import Fixed
from .floating import Float
from .names import display_name, format_names, short_name
from .options import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    STOCHASTIC_MODES,
    check_axis,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_scaling,
    check_seed,
    check_unscaled,
    overflow_rules,
)
from .posit import Posit
from .scaled import POWER_OF_TWO_RULES, RULES, TWO_LEVEL_RULES, Scaled
from .table import Table
from .text import get_format

# Pickles name the public module, so that the files of this package can move.
for _family in (Format, Float, Fixed, Posit, Table, Scaled, Accumulator, TensorCore):
    _family.__module__ = "qref"

__all__ = [
    "MAX_LISTED_BITS",
    "OVERFLOW_RULES",
    "POWER_OF_TWO_RULES",
    "ROUNDING_MODES",
    "RULES",
    "STOCHASTIC_MODES",
    "TWO_LEVEL_RULES",
    "Accumulator", "GPUS", "Summing", "TensorCore", "check_summing", "tensor_core", "with_inputs",
    "Fixed",
    "Float",
    "Format",
    "Posit",
    "Scaled",
    "Table",
    "check_axis",
    "check_choice",
    "check_int",
    "check_overflow",
    "check_random_bits",
    "check_rounding",
    "check_scaling",
    "check_seed",
    "check_unscaled",
    "display_name",
    "format_names",
    "get_format",
    "overflow_rules",
    "power_of_two",
    "short_name",
]
