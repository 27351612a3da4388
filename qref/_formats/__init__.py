"""Format descriptions: parameters, limits, names and options. Nothing here rounds a number."""

from .base import MAX_LISTED_BITS, Format, power_of_two
from .checks import check_choice, check_int
from .fixed import Fixed
from .floating import Float
from .names import format_names
from .options import (
    OVERFLOW_RULES,
    ROUNDING_MODES,
    STOCHASTIC_MODES,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_seed,
    overflow_rules,
)
from .posit import Posit
from .text import get_format

# Pickles name the public module, so that the files of this package can move.
for _family in (Format, Float, Fixed, Posit):
    _family.__module__ = "qref"

__all__ = [
    "MAX_LISTED_BITS",
    "OVERFLOW_RULES",
    "ROUNDING_MODES",
    "STOCHASTIC_MODES",
    "Fixed",
    "Float",
    "Format",
    "Posit",
    "check_choice",
    "check_int",
    "check_overflow",
    "check_random_bits",
    "check_rounding",
    "check_seed",
    "format_names",
    "get_format",
    "overflow_rules",
    "power_of_two",
]
