"""The one setting of the drop-ins. It lives in the environment, so that workers inherit it."""

import os

from qref._formats import check_choice

_VARIABLE = "QFAST_FIXED_POINT_TIES"
_RULES = ("even", "away")


def set_fixed_point_ties(rule: str) -> None:
    """Round fixed-point ties to "even", as QPyTorch does on a CPU, or "away", as on a GPU."""
    os.environ[_VARIABLE] = check_choice("tie rule", rule, _RULES)


def fixed_point_mode() -> str:
    return f"nearest_{check_choice(_VARIABLE, os.environ.get(_VARIABLE, 'even'), _RULES)}"
