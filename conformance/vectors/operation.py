"""What a file of vectors asks for, and qref's answer to each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import qfast
import qref
from qref import Format
from qref._formats import (
    STOCHASTIC_MODES,
    check_choice,
    check_int,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_unscaled,
    name_of,
)

_OPERANDS = {
    "convert": "x",
    **dict.fromkeys(("add", "sub", "mul", "div"), "ab"),
    "fma": "abc",
    "dot": "",
    **dict.fromkeys(("sqrt", "exp", "log", "tanh"), "x"),
}
_LONGEST_DOT = 1024

SETTINGS = ("format", "op", "rounding", "overflow", "input", "random_bits", "length")


def checked_setting(name: str, value: Any) -> Any:
    """From a flag or from a header."""
    if name in ("format", "input"):
        return check_unscaled(qfast.get_format(value), "a file of vectors")
    if name == "op":
        return check_choice("operation", value, _OPERANDS)
    if name == "rounding":
        return check_rounding(value)
    if name == "overflow":
        return check_choice("overflow rule", value, qref.OVERFLOW_RULES)
    number = int(value) if isinstance(value, str) and value.isdecimal() else value
    if name == "length":
        return check_int("length", number, 1, _LONGEST_DOT)
    return check_random_bits(number) if name == "random_bits" else check_int(name, number, 1, 2**63)


def flagged_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: checked_setting(name, flags[name]) for name in SETTINGS if flags[name] is not None
    }


@dataclass(frozen=True)
class Operation:
    format: Format  # of the result
    op: str
    rounding: str
    overflow: str
    input: Format
    random_bits: int
    length: int

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Operation":
        """From checked settings, which must include the format."""
        fmt, op = settings["format"], settings.get("op", "convert")
        overflow = check_overflow(settings.get("overflow", "standard"), fmt)
        if overflow == "ignore":
            raise ValueError("overflow=ignore gives results that have no code")
        if "length" in settings and op != "dot":
            raise ValueError(f"a length is for dot, not for {op}")
        return Operation(
            fmt,
            op,
            settings.get("rounding", "nearest_even"),
            overflow,
            settings.get("input", qref.get_format("float32") if op == "convert" else fmt),
            settings.get("random_bits", 32),
            settings.get("length", 4),
        )

    def settings(self) -> dict[str, str]:
        """Those that apply, as text."""
        unused = {"random_bits": not self.stochastic, "length": self.op != "dot"}
        return {name: _text(getattr(self, name)) for name in SETTINGS if not unused.get(name)}

    @property
    def stochastic(self) -> bool:
        return self.rounding in STOCHASTIC_MODES

    @cached_property
    def operands(self) -> list[str]:
        if self.op == "dot":
            return [f"{side}{i}" for side in "ab" for i in range(self.length)]
        return list(_OPERANDS[self.op])

    @cached_property
    def columns(self) -> dict[str, int]:
        """The name and the width of everything that a device is given."""
        noise = {"noise": self.random_bits} if self.stochastic else {}
        return dict.fromkeys(self.operands, self.input.bits) | noise

    def result(self, given: Sequence[int]) -> int | None:
        """The code of the result, for a row of `columns`. None if it is a NaN that has no code."""
        values: list[Any] = [decoded(code, self.input) for code in given[: len(self.operands)]]
        if self.op == "dot":
            values = [values[: self.length], values[self.length :]]
        function = getattr(qref, "quantize" if self.op == "convert" else self.op)
        noise = {"noise": given[-1], "random_bits": self.random_bits} if self.stochastic else {}
        value = function(*values, self.format, self.rounding, overflow=self.overflow, **noise)
        if value != value and not self.format.has_nan:
            return None
        return _encoded(value.hex(), self.format)


def _text(setting: object) -> str:
    if not isinstance(setting, Format):
        return str(setting)
    return name_of(setting, built_in=True) or str(setting)  # a reader may lack the user's names


@lru_cache(maxsize=1 << 16)
def decoded(code: int, fmt: Format) -> float:
    return qref.decode(code, fmt)


@lru_cache(maxsize=1 << 16)
def _encoded(value: str, fmt: Format) -> int:
    return qref.encode(float.fromhex(value), fmt)
