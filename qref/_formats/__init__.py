"""Format descriptions: parameters, limits, names and options. Nothing here imports a rounding."""

from .._core.checks import check_choice, check_int
from .._core.format import MAX_LISTED_BITS, Format, short_name
from .._core.listed import ListedFormat, Listing
from .._core.names import format_names, is_added_by_a_user, mentions_a_users_name, name_of
from .._core.redefinition import FORGETTERS
from .._core.rule import RULES, Rule
from .._core.text import get_format, split_pair
from .._families.codebook import Codebook
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.posit import Posit
from .._families.table import Table
from .accumulators import Accumulator
from .dispatch import Tuned, Unscaled, family_of
from .names import display_name, format_text, register_format
from .operands import Operand, with_inputs, with_operands
from .options import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    STOCHASTIC_MODES,
    check_axis,
    check_given_block,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_scaling,
    check_seed,
    check_tensor_scale,
    check_unscaled,
    overflow_rules,
)
from .scaled import Scaled, error_bits
from .tensor_cores import AnyAccumulator, AnyInputs, check_accumulator, get_accumulator, tensor_core
from .units.aligned import TensorCore
from .units.base import MatrixUnit, operand_format
from .units.exact import ExactCore
from .units.floored import FlooredCore
from .units.fused import FusedCore
from .units.grouped import GroupedCore
from .units.interleaved import InterleavedCore
from .units.pairwise import PairwiseCore
from .units.presets import GPUS, presets

# isort: split
# After the catalogue, so that their names are listed after its names.
from .._families.takum import Takum

__all__ = [
    "FORGETTERS",
    "GPUS",
    "MAX_LISTED_BITS",
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "RULES",
    "STOCHASTIC_MODES",
    "Accumulator",
    "AnyAccumulator",
    "AnyInputs",
    "Codebook",
    "ExactCore",
    "Fixed",
    "Float",
    "FlooredCore",
    "Format",
    "FusedCore",
    "GroupedCore",
    "InterleavedCore",
    "ListedFormat",
    "Listing",
    "MatrixUnit",
    "Operand",
    "PairwiseCore",
    "Posit",
    "Rule",
    "Scaled",
    "Table",
    "Takum",
    "TensorCore",
    "Tuned",
    "Unscaled",
    "check_accumulator",
    "check_axis",
    "check_choice",
    "check_given_block",
    "check_int",
    "check_overflow",
    "check_random_bits",
    "check_rounding",
    "check_scaling",
    "check_seed",
    "check_tensor_scale",
    "check_unscaled",
    "display_name",
    "error_bits",
    "family_of",
    "format_names",
    "format_text",
    "get_accumulator",
    "get_format",
    "is_added_by_a_user",
    "mentions_a_users_name",
    "name_of",
    "operand_format",
    "overflow_rules",
    "presets",
    "register_format",
    "short_name",
    "split_pair",
    "tensor_core",
    "with_inputs",
    "with_operands",
]
