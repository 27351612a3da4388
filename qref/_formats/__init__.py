"""Format descriptions: parameters, limits, names and options. Nothing here rounds a number."""

from .._core.checks import check_choice, check_int
from .._core.format import MAX_LISTED_BITS, Format, power_of_two
from .._core.text import get_format
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.posit import Posit
from .._families.table import Table
from .accumulators import Accumulator, TensorCore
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
from .scaled import POWER_OF_TWO_RULES, RULES, TWO_LEVEL_RULES, Scaled
from .tensor_cores import GPUS, AnyAccumulator, check_accumulator, tensor_core, with_inputs

# Pickles name the public module, so that the files of this package can move.
for _family in (Format, Float, Fixed, Posit, Table, Scaled, Accumulator, TensorCore):
    _family.__module__ = "qref"

__all__ = [
    "GPUS",
    "MAX_LISTED_BITS",
    "OVERFLOW_RULES",
    "POWER_OF_TWO_RULES",
    "ROUNDING_MODES",
    "RULES",
    "STOCHASTIC_MODES",
    "TWO_LEVEL_RULES",
    "Accumulator",
    "AnyAccumulator",
    "Fixed",
    "Float",
    "Format",
    "Posit",
    "Scaled",
    "Table",
    "TensorCore",
    "check_accumulator",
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
    "tensor_core",
    "with_inputs",
]
