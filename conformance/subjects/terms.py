"""The terms on which a subject is judged: how it is called, and what it may get wrong."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from qref import Format, Scaled
from qref._formats import check_choice, check_int, display_name

KINDS = (
    "NaN",
    "sign of zero",
    "scale",
    "overflow",
    "ties",
    "rounded twice",
    "subnormals",
    "direction",
    "other",
)

_WIDEST_CODE = 32


@dataclass(frozen=True)
class Terms:
    input: str = "float32"
    returns: str = "values"
    array: str = "torch"
    ignore: tuple[str, ...] = ()
    ulp: int = 0

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.input)
        return dtype

    @property
    def is_strict(self) -> bool:
        return not (self.ignore or self.ulp)

    def flags(self) -> list[str]:
        """As `qfast conformance` takes them, less the defaults."""
        words = [word for kind in self.ignore for word in ("--ignore", kind)]
        for name in ("input", "returns", "array", "ulp"):
            if getattr(self, name) != getattr(Terms, name):
                words += [f"--{name}", str(getattr(self, name))]
        return words


def checked_terms(
    fmt: Format,
    rounding: str,
    input: Any = "float32",
    returns: str = "values",
    array: str = "torch",
    ignore: str | Iterable[str] = (),
    ulp: int = 0,
) -> Terms:
    dtype = str(input).removeprefix("torch.") if isinstance(input, torch.dtype) else input
    terms = Terms(
        check_choice("input dtype", dtype, ("float32", "bfloat16", "float16")),
        check_choice("kind of result", returns, ("values", "codes", "codes,scales")),
        check_choice("kind of array", array, ("torch", "numpy")),
        _checked_kinds(ignore, fmt, rounding),
        check_int("ulp", ulp, 0, 2**32),
    )
    if (terms.array, terms.input) == ("numpy", "bfloat16") and not importlib.util.find_spec(
        "ml_dtypes"
    ):
        raise ValueError("NumPy gets its bfloat16 from ml_dtypes: pip install ml_dtypes")
    if returns != "values":
        _check_codes(returns, fmt)
    return terms


def _check_codes(returns: str, fmt: Format) -> None:
    name, scaled = display_name(fmt), isinstance(fmt, Scaled)
    if scaled != (returns == "codes,scales"):
        having, right = ("has", "codes,scales") if scaled else ("has no", "codes")
        raise ValueError(f"{name} {having} scales, so its subject returns {right!r} or 'values'")
    if max(fmt.bits, fmt.scale.bits if isinstance(fmt, Scaled) else 0) > _WIDEST_CODE:
        raise ValueError(f"{name} has codes of over {_WIDEST_CODE} bits, so judge its values")


def _checked_kinds(ignore: Any, fmt: Format, rounding: str) -> tuple[str, ...]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list of kinds of mismatch, got {ignore!r:.60}")
    given = [ignore] if isinstance(ignore, str) else ignore
    kinds = {check_choice("kind of mismatch", kind, KINDS) for kind in given}
    name, refused = display_name(fmt), {}
    if not rounding.startswith("nearest"):
        refused = dict.fromkeys(("ties", "rounded twice"), f"{rounding} has no such mismatch")
    if not isinstance(fmt, Scaled):
        refused["scale"] = f"{name} has no scales"
    else:
        refused["other"] = f"in {name} it could hide a wrong scale"
        if not fmt._rule._is_exact:
            refused["scale"] = f"under rule={fmt.rule}, elements cannot be judged apart from it"
    for kind, reason in refused.items():
        if kind in kinds:
            raise ValueError(f"{kind!r} cannot be ignored, since {reason}. Leave it out")
    return tuple(kind for kind in KINDS if kind in kinds)
