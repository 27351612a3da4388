"""Prints mismatches and the verdict."""

import numpy as np

from qref import Format
from qref._core.checks import quote

from ...cases.inputs import in_use
from ..codes import values_of
from ..operation import Operation
from .judge import Findings, Mismatch
from .layout import Layout, abridged
from .numbers import RADIX_NAMES

_FLAG_NAMES = ("inexact", "underflow", "overflow", "division by zero", "invalid")
_MOST_LISTED = 8  # inputs, or wrong outputs, of one row


def print_mismatch(mismatch: Mismatch, operation: Operation) -> None:
    print(f"MISMATCH: line {mismatch.line}")
    given = dict(zip(operation.columns, mismatch.given, strict=True))
    if len(given) > _MOST_LISTED:
        print(f"  {abridged(list(given))}:", *(f"{code:#x}" for code in given.values()))
    else:
        for name, code in given.items():
            print(f"  {name:9} {_shown(code, operation.format_of(name))}")
    for name, (right, got) in list(mismatch.outputs.items())[:_MOST_LISTED]:
        fmt = operation.format_of(name)
        if name == "result":
            print(f"  expected  {_shown(right, fmt)}\n  got       {_shown(got, fmt)}")
        elif name == "flags":
            print(f"  flags     expected {_flags(right)}, got {_flags(got)}")
        else:
            element = f"x{name[1:]}"
            cause = ""
            if element in given:
                cause = f", for {_shown(given[element], operation.format_of(element))}"
            print(f"  {name:9} expected {_shown(right, fmt)}, got {_shown(got, fmt)}{cause}")
    if len(mismatch.outputs) > _MOST_LISTED:
        print(f"  and {len(mismatch.outputs) - _MOST_LISTED} more")
    print()


def _shown(code: int, fmt: Format | None) -> str:
    if fmt is None:
        return f"{code:#x}"
    codes = np.array([code], np.uint64)
    value = float(values_of(codes, fmt)[0]) if in_use(codes, fmt)[0] else "not a code of the format"
    return f"{code:#x} ({value})"


def _flags(code: int) -> str:
    names = [*_FLAG_NAMES, "bit 5", "bit 6", "bit 7"]
    raised = [name for bit, name in enumerate(names) if code >> bit & 1]
    return f"{code:#04x} ({', '.join(raised) or 'none'})"


def print_reading(operation: Operation, layout: Layout, radix: int) -> None:
    print(*(f"{name}={value[:120]}" for name, value in operation.settings().items()))
    ways = " or ".join(abridged(layout.names(i)) for i in range(len(layout.candidates)))
    print(f"Columns, by {layout.source}: {ways}, in {RADIX_NAMES[radix]}.")
    read = {place for outputs in layout.candidates for place in outputs.values()}
    if skipped := [quote(title) for place, title in layout.unknown.items() if place not in read]:
        print(
            f"Not checked: {', '.join(skipped[:_MOST_LISTED])}. For another answer, give --columns."
        )
    if layout.unread_flags:
        print("Not checked: the column of flags. Give --flags if they are in TestFloat's order.")
    elif operation.flags and "flags" not in layout.candidates[0]:
        print("Not checked: the flags, which --columns leaves out.")


def print_largest_error(findings: list[Findings]) -> None:
    steps, line = max(each.largest for each in findings)
    print(f"Largest error: {steps:,} ulp" + f", at line {line}" * (steps > 0) + ".")
    if unbounded := max(each.unbounded for each in findings):
        print(
            f"Not within any ulp: {counted(unbounded, 'row')} where the answer or the expected "
            "value is a NaN, an infinity or not a code."
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{('es' if noun.endswith('ch') else 's') * (count != 1)}"
