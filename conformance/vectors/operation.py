"""What a file of vectors asks of a device: its settings, and the columns that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import qfast
import qref
from qref import Accumulator, Format, MatrixUnit, Scaled
from qref._core.text import split_pair
from qref._formats import (
    STOCHASTIC_MODES,
    check_choice,
    check_int,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_unscaled,
    display_name,
    operand_format,
)
from qref._formats.units.base import scale_block
from qref._rounding.flags import TININESS, check_has_flags

from ..expected.intervals import Floats
from .setting_text import text_of

_OPERANDS = {
    "convert": "x",
    **dict.fromkeys(("add", "sub", "mul", "div"), "ab"),
    "fma": "abc",
    "dot": "",
    **dict.fromkeys(("sqrt", "exp", "log", "tanh"), "x"),
}
_LONGEST = 1024  # products in a dot, or elements in a block
_FLAG_BITS = 8

SETTINGS = (
    *("format", "op", "rounding", "overflow", "input", "random_bits", "length"),
    *("addend", "accumulator", "flags", "tininess"),
)


def checked_setting(name: str, value: Any) -> Any:
    """From a flag or from a header. `input` is a format, or a pair of different ones."""
    match name:
        case "format":
            return qfast.get_format(value)
        case "input":
            formats = map(qfast.get_format, split_pair(value))
            pair = tuple(dict.fromkeys(map(operand_format, formats)))
            return pair if len(pair) == 2 else pair[0]
        case "addend":
            return check_unscaled(qfast.get_format(value), "an operand")
        case "accumulator":
            return qref.get_accumulator(value)
        case "op":
            return check_choice("operation", value, _OPERANDS)
        case "rounding":
            return check_rounding(value)
        case "overflow":
            return check_choice("overflow rule", value, qref.OVERFLOW_RULES)
        case "tininess":
            return check_choice("tininess", value, TININESS)
        case "flags":
            return check_choice("flags", str(value).lower(), ("true", "false")) == "true"
    number = int(value) if isinstance(value, str) and value.isdecimal() else value
    if name == "length":
        return check_int("length", number, 1, _LONGEST)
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
    input: Format | tuple[Format, Format]
    random_bits: int
    length: int
    addend: Format | None
    accumulator: Accumulator | MatrixUnit | None
    flags: bool
    tininess: str

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Operation":
        """From checked settings, which must include the format."""
        fmt, summing = settings["format"], settings.get("accumulator")
        op = settings.get("op", "convert")
        _check_applies(settings, fmt, op)
        overflow = check_overflow(settings.get("overflow", "standard"), fmt)
        if overflow == "ignore":
            raise ValueError("overflow=ignore gives results that have no code")
        source = settings.get("input", qref.get_format("float32") if op == "convert" else fmt)
        if summing is not None and not isinstance(summing, Accumulator):
            summing, source = _with_inputs(summing, settings.get("input"))
        length = settings.get("length")
        if isinstance(summing, MatrixUnit) and summing.is_block_scaled:
            length = length or summing.block
        else:
            for each in source if isinstance(source, tuple) else (source,):
                check_unscaled(each, "an operand")
        return Operation(
            fmt,
            op,
            settings.get("rounding", "nearest_even"),
            overflow,
            source,
            settings.get("random_bits", 32),
            _length(fmt, length),
            settings.get("addend"),
            summing,
            settings.get("flags", False),
            settings.get("tininess", "after"),
        )

    def settings(self) -> dict[str, str]:
        """Those that apply, as text."""
        unused = {
            "random_bits": not self.noises,
            "length": self.op != "dot" and not isinstance(self.format, Scaled),
            "addend": self.addend is None,
            "accumulator": self.accumulator is None,
            "flags": not self.flags,
            "tininess": not self.flags,
        }
        return {name: text_of(getattr(self, name)) for name in SETTINGS if not unused.get(name)}

    @property
    def stochastic(self) -> bool:
        return self.rounding in STOCHASTIC_MODES

    @cached_property
    def operand_formats(self) -> dict[str, Format]:
        a, b = self.input if isinstance(self.input, tuple) else (self.input, self.input)
        lanes = range(self.length)
        if isinstance(self.format, Scaled):
            whole = ["tensor_amax"] * self.format._rule._has_tensor_scale
            return dict.fromkeys([*(f"x{i}" for i in lanes), *whole], a)
        if self.op == "dot":
            a, b = (fmt.element if isinstance(fmt, Scaled) else fmt for fmt in (a, b))
            factors = {f"a{i}": a for i in lanes} | {f"b{i}": b for i in lanes}
            return (
                factors | self.scale_formats | ({} if self.addend is None else {"c": self.addend})
            )
        formats = (a, b, self.addend or a)
        return dict(zip(_OPERANDS[self.op], formats, strict=False))

    @cached_property
    def scale_formats(self) -> dict[str, Format]:
        """For a block-scaled unit: a column for each block of a, and then of b."""
        pair = self.input if isinstance(self.input, tuple) else (self.input, self.input)
        return {
            f"{name}_scale{i}": fmt.scale
            for name, fmt in zip("ab", pair, strict=True)
            if isinstance(fmt, Scaled)
            for i in range(-(-self.length // scale_block(fmt)))
        }

    def scales_in(self, operands: Floats) -> tuple[Floats, Floats]:
        """Those of a and of b, from rows of values. A unit ignores a scale's sign."""
        count = sum(name.startswith("a") for name in self.scale_formats)
        scales = np.abs(operands[:, 2 * self.length :][:, : len(self.scale_formats)])
        return scales[:, :count], scales[:, count:]

    @cached_property
    def operands(self) -> list[str]:
        return list(self.operand_formats)

    @cached_property
    def noises(self) -> list[str]:
        """One for each element of a block, or for each rounding that an accumulator makes."""
        if isinstance(self.format, Scaled):
            return [f"noise{i}" for i in range(self.length * self.stochastic)]
        names = ["noise"] * self.stochastic
        how, lanes = self.accumulator, range(self.length)
        if not (isinstance(how, Accumulator) and how.rounding in STOCHASTIC_MODES):
            return names
        # They are numbered as in `qref.matmul`.
        numbers = [0] * (self.addend is not None)
        numbers += [3 * k + 1 for k in lanes if how.product is not None]
        numbers += [2] if how.exact else [3 * k + 2 for k in lanes]
        if how.chunk is not None:
            numbers += [3 * k + 3 for k in lanes if (k + 1) % how.chunk == 0 or k == lanes[-1]]
        return [f"noise{number}" for number in sorted(numbers)] + names

    @cached_property
    def columns(self) -> dict[str, int]:
        """The name and the width of everything that a device is given."""
        widths = {name: fmt.bits for name, fmt in self.operand_formats.items()}
        return widths | dict.fromkeys(self.noises, self.random_bits)

    @cached_property
    def _output_formats(self) -> dict[str, Format]:
        if not isinstance(self.format, Scaled):
            return {"result": self.format}
        elements = {f"q{i}": self.format.element for i in range(self.length)}
        zero_point = (
            {"zero_point": self.format.element} if self.format._rule._has_zero_point else {}
        )
        return {"scale": self.format.scale} | zero_point | elements

    @cached_property
    def outputs(self) -> dict[str, int]:
        """The name and the width of everything that a device answers."""
        widths = {name: fmt.bits for name, fmt in self._output_formats.items()}
        return widths | ({"flags": _FLAG_BITS} if self.flags else {})

    @property
    def expected_titles(self) -> list[str]:
        return [f"expected_{name}".removesuffix("_result") for name in self.outputs]

    def format_of(self, column: str) -> Format | None:
        """None for noise and flags."""
        return self.operand_formats.get(column) or self._output_formats.get(column)


def _check_applies(settings: Mapping[str, Any], fmt: Format, op: str) -> None:
    """Refuses a setting that would have no effect."""
    scaled, summing = isinstance(fmt, Scaled), settings.get("accumulator")
    if scaled and op != "convert":
        raise ValueError(f"a scaled format is the result of convert, not of {op}")
    for name, ops in (("length", ["dot"]), ("accumulator", ["dot"]), ("addend", ["fma", "dot"])):
        if name in settings and op not in ops and not (scaled and name == "length"):
            article = "a" if name == "length" else "an"
            raise ValueError(f"{article} {name} is for {' and '.join(ops)}, not for {op}")
    if isinstance(settings.get("input"), tuple):
        if _OPERANDS[op] == "x":
            raise ValueError(f"{op} has one operand, so give one input format")
        if op == "fma" and "addend" not in settings:
            raise ValueError("with two input formats, fma needs --addend for the format of c")
    if settings.get("flags"):
        check_has_flags(fmt)
        if summing is not None:
            raise ValueError("flags are those of one rounding, and an accumulator makes many")
    elif "tininess" in settings:
        raise ValueError("tininess changes only the flags, so it needs --flags")
    if summing is None:
        return
    if getattr(summing, "overflow", None) == "ignore":
        raise ValueError("an accumulator with overflow=ignore gives sums that have no code")
    rounding = settings.get("rounding", "nearest_even")
    if getattr(summing, "fmt", None) == fmt and rounding not in ("nearest_even", summing.rounding):
        raise ValueError(
            f"the sum is already a {display_name(fmt)}, so rounding={rounding} would do nothing. "
            f"For the additions, write accumulator({text_of(fmt)},{rounding})"
        )


def _with_inputs(core: Any, source: Any) -> tuple[MatrixUnit, Any]:
    """A tensor core and the operands take their formats from each other."""
    if getattr(core, "inputs", None) is None:
        if source is None:
            raise ValueError("this tensor core needs its input formats: give --input")
        core = core._taking(source)
    own = core.inputs if core.inputs[0] != core.inputs[1] else core.inputs[0]
    if source not in (None, own):
        raise ValueError(f"the tensor core takes {text_of(own)}, not {text_of(source)}")
    return core, own


def _length(fmt: Format, given: int | None) -> int:
    """A row holds one block, with a tile in row-major order."""
    if not isinstance(fmt, Scaled):
        return given or 4
    if isinstance(fmt.block, str):
        return given or 32
    whole = math.prod(fmt.block) if isinstance(fmt.block, tuple) else fmt.block
    if (given or whole) > min(whole, _LONGEST):
        raise ValueError(
            f"a row holds one block of {display_name(fmt)}, so give a --length of at most "
            f"{min(whole, _LONGEST)}"
        )
    return given or whole
