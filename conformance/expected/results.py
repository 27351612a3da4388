"""What a run found."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qref import Format
from qref._formats import display_name

from .intervals import Floats
from .reference import Integers, same_bits

KEPT_MISMATCHES = 3

# What a stored tally holds for its readers, and a `Tally` works out from its cells.
_TOTALS = ("cases", "mismatches", "unchecked", "largest_ulp")


def largest(errors: Iterable[int | None]) -> int | None:
    """None stands for an error that was not measured."""
    return max((error for error in errors if error is not None), default=None)


@dataclass(frozen=True)
class Comparison:
    """qref's answers beside someone else's, for the same operands."""

    fmt: Format
    operands: tuple[Floats, ...]
    expected: Floats
    got: Floats
    operation: str = "quantize"
    rounding: str = "nearest_even"
    overflow: str = "standard"
    detail: str = ""
    noise: Integers | None = None
    random_bits: int = 32
    unit: Any = None  # of a matrix product

    @property
    def x(self) -> Floats:
        return self.operands[0]

    def differs(self) -> NDArray[np.bool_]:
        return ~same_bits(self.expected, self.got)


@dataclass(frozen=True)
class Mismatch:
    """Numbers are as `float.hex` writes them, since JSON has no NaN or infinity."""

    operation: str
    overflow: str
    detail: str
    operands: list[str]
    noise: int | None
    expected: str
    got: str
    kind: str | None = None  # of a subject's
    block: list[str] | None = None  # all the inputs that shared its scale
    replay: str | None = None  # a command that finds it again

    @staticmethod
    def at(c: Comparison, i: int, kind: str | None = None) -> "Mismatch":
        operands = [float(operand[i]).hex() for operand in c.operands]
        noise = None if c.noise is None else int(c.noise[i])
        expected, got = float(c.expected[i]).hex(), float(c.got[i]).hex()
        return Mismatch(c.operation, c.overflow, c.detail, operands, noise, expected, got, kind)


@dataclass
class Cell:
    """One format in one mode. `cases` counts the inputs that were checked, and no others."""

    format: str
    name: str
    rounding: str
    cases: int = 0
    mismatches: int = 0
    known: int = 0
    first: list[Mismatch] = field(default_factory=list)
    unchecked: int = 0
    largest_ulp: int | None = None  # measured only where an error is allowed

    def add(self, other: "Cell") -> None:
        self.cases += other.cases
        self.mismatches += other.mismatches
        self.known += other.known
        self.unchecked += other.unchecked
        self.largest_ulp = largest((self.largest_ulp, other.largest_ulp))
        self.first = (self.first + other.first)[: max(KEPT_MISMATCHES, len(other.first))]


@dataclass
class Tally:
    """Everything that was asked of one oracle, backend or subject."""

    role: Literal["oracle", "backend", "subject", "audit"]
    name: str
    note: str = ""  # its version, or where it ran
    unavailable: str | None = None  # why it did not run
    device: str = "cpu"
    cells: dict[tuple[str, str], Cell] = field(default_factory=dict)
    known: Counter[str] = field(default_factory=Counter)  # known differences, by reason
    errors: list[str] = field(default_factory=list)  # why a subject gave no answer
    unchecked_reasons: Counter[str] = field(default_factory=Counter)

    @property
    def cases(self) -> int:
        return sum(cell.cases for cell in self.cells.values())

    @property
    def failed(self) -> int:
        return sum(cell.mismatches for cell in self.cells.values())

    @property
    def unchecked(self) -> int:
        return sum(cell.unchecked for cell in self.cells.values())

    @property
    def largest_ulp(self) -> int | None:
        return largest(cell.largest_ulp for cell in self.cells.values())

    @property
    def mismatches(self) -> list[Mismatch]:
        return [mismatch for cell in self.cells.values() for mismatch in cell.first]

    def cell(self, fmt: Format, rounding: str) -> Cell:
        key = (str(fmt), rounding)
        if key not in self.cells:
            self.cells[key] = Cell(key[0], display_name(fmt), rounding)
        return self.cells[key]

    def add(self, other: "Tally") -> None:
        for key, cell in other.cells.items():
            self.cells.setdefault(key, Cell(cell.format, cell.name, cell.rounding)).add(cell)
        self.known += other.known
        self.unchecked_reasons += other.unchecked_reasons
        for error in other.errors:
            self.record_error(error)

    def record(self, comparison: Comparison, wrong: NDArray[np.bool_]) -> None:
        cell, count = self.cell(comparison.fmt, comparison.rounding), int(np.count_nonzero(wrong))
        cell.cases += len(wrong)
        cell.mismatches += count
        if count and len(cell.first) < KEPT_MISMATCHES:
            cell.first.append(Mismatch.at(comparison, int(wrong.argmax())))

    def leave_unchecked(self, cell: Cell, reason: str, count: int) -> None:
        cell.unchecked += count
        self.unchecked_reasons += Counter({reason: count})

    def record_error(self, error: str) -> None:
        self.errors = list(dict.fromkeys([*self.errors, error]))[:KEPT_MISMATCHES]

    def as_dict(self) -> dict[str, Any]:
        """An entry of a report's `checks`, or of a journal."""
        totals = (self.cases, self.failed, self.unchecked, self.largest_ulp)
        return vars(self) | {
            "known": dict(self.known),
            "unchecked_reasons": dict(self.unchecked_reasons),
            "cells": [asdict(cell) for cell in self.cells.values()],
            **dict(zip(_TOTALS, totals, strict=True)),
        }

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Tally":
        """The inverse of `as_dict`. A key that an older report lacks takes its default."""
        cells = {
            (cell["format"], cell["rounding"]): Cell(
                **cell | {"first": [Mismatch(**mismatch) for mismatch in cell["first"]]}
            )
            for cell in stored["cells"]
        }
        tally = Tally(**{name: part for name, part in stored.items() if name not in _TOTALS})
        reasons = Counter(tally.unchecked_reasons)
        return replace(tally, known=Counter(tally.known), unchecked_reasons=reasons, cells=cells)
