"""`qfast verify`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from qfast._cli.terminal import UsageError, checking_usage, note
from qref import Format

from .header import parse_header
from .operation import Operation, checked_setting, decoded, flagged_settings
from .reader import BadLineError, Line, is_title, lines, number_in

_SHOWN = 10
_ANSWER_TITLES = ("answer", "got", "actual", "result", "output")


@dataclass
class _Totals:
    rows: int = 0
    mismatches: int = 0
    uncoded: int = 0  # rows whose result is a NaN that the format has no code for


def main(arguments: Namespace) -> int:
    with checking_usage():
        table = _Table(flagged_settings(vars(arguments)))
        wanted = None if arguments.count is None else checked_setting("count", arguments.count)
    name, totals = arguments.file, _Totals()
    try:
        for line, given, answer in table.rows(_lines_of(name)):
            _check(table.operation(), line, given, answer, totals)
    except ValueError as error:
        raise UsageError(f"{name}, {error}") from None
    if not totals.rows:
        raise UsageError(f"{name} holds no vectors")
    if totals.rows == totals.uncoded:
        raise UsageError(f"nothing was checked: every result in {name} is a NaN that has no code")
    return _conclude(table, totals, wanted)


def _lines_of(name: str) -> Iterator[Line]:
    """A generator, so that a failure to print a mismatch is not taken for a failure to read."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            yield from lines(file)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None


class _Table:
    """Finds the operation and the columns' order, from flags and the lines before the data."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self._settings, self._flagged = flags, set(flags)
        self._operation: Operation | None = None
        self._title: list[str] = []
        self._places: list[int] = []  # the column of each operand, of any noise, and of the answer
        self._width = 0
        self.announced: int | None = None
        self.titles: list[int] = []

    def operation(self) -> Operation:
        if self._operation is None:
            if "format" not in self._settings:
                raise ValueError("no header comes before the data, so give --format")
            self._operation = Operation.of(self._settings)
        return self._operation

    def rows(self, source: Iterator[Line]) -> Iterator[tuple[int, list[int], int]]:
        for number, cells, comment in source:
            try:
                if settings := parse_header(comment):
                    self._take_header(settings)
                if not cells or self._is_title(number, cells):
                    continue
                operation = self.operation()
                self._places = self._places or self._find_places(len(cells))
            except (ValueError, TypeError) as error:
                raise BadLineError(number, str(error)) from None
            if len(cells) != self._width:
                raise BadLineError(
                    number, f"it has {len(cells)} columns, where the first row has {self._width}"
                )
            columns = operation.columns | {"the answer": operation.format.bits}
            *given, answer = (
                number_in(cells[place], name, bits, number)
                for place, (name, bits) in zip(self._places, columns.items(), strict=True)
            )
            yield number, given, answer

    def _take_header(self, settings: dict[str, Any]) -> None:
        self.announced = (self.announced or 0) + settings.pop("count", 0)
        in_force = vars(self._operation) if self._operation else self._settings
        for name, value in settings.items():
            if in_force.get(name, value) != value:
                other = (
                    f"--{name.replace('_', '-')}" if name in self._flagged else "what came before"
                )
                raise ValueError(f"the header has {name}={value}, but {other} has {in_force[name]}")
        self._settings |= settings

    def _is_title(self, number: int, cells: list[str]) -> bool:
        words = [cell.lower() for cell in cells]
        if self._places:
            return words == self._title  # repeated, where files were joined
        given = list(Operation.of(self._settings).columns) if "format" in self._settings else ["x"]
        if not is_title(cells, given):
            return False
        self._title = words
        self.titles.append(number)
        return True

    def _find_places(self, width: int) -> list[int]:
        """Columns are found by the title row if it names every input, and otherwise by order."""
        names, title, self._width = list(self.operation().columns), self._title, width
        titled = len(title) == width and all(title.count(name) == 1 for name in names)
        named = [word for word in title if word in _ANSWER_TITLES]
        if titled and len(named) == 1:
            return [*map(title.index, names + named)]
        if width not in (len(names) + 1, len(names) + 2):
            raise ValueError(
                f"it has {width} column{'s' * (width != 1)}, but this {self.operation().op} needs "
                f"{', '.join(names)} and the answer. An expected value may come before the answer. "
                "Other columns need a title row that names these"
            )
        if len(title) == len(names) + 2 == width + 1:
            raise ValueError(f"it has {width} columns, where the title row has {len(title)}")
        if not titled:
            return [*range(len(names)), width - 1]
        others = [place for place, word in enumerate(title) if word not in names]
        answers = [place for place in others if title[place] != "expected"] or others
        return [*map(title.index, names), answers[-1]]


def _check(operation: Operation, line: int, given: list[int], answer: int, totals: _Totals) -> None:
    try:
        expected = operation.result(given)
    except ValueError as error:  # an operand that is not a code of its format
        raise BadLineError(line, str(error)) from None
    totals.rows += 1
    fmt = operation.format
    if expected is None:
        totals.uncoded += 1
    elif answer != expected and not _value(answer, fmt) == _value(expected, fmt) == "nan":
        totals.mismatches += 1
        if totals.mismatches <= _SHOWN:
            print(f"MISMATCH: line {line}")
            for name, code in zip(operation.operands, given, strict=False):
                print(f"  {name:10}{code:#x} ({_value(code, operation.input)})")
            if operation.stochastic:
                print(f"  noise     {given[-1]:#x}")
            print(f"  expected  {expected:#x} ({_value(expected, fmt)})")
            print(f"  got       {answer:#x} ({_value(answer, fmt)})\n")


def _value(code: int, fmt: Format) -> str:
    try:
        return repr(decoded(code, fmt))
    except ValueError:
        return "not a code of the format"


def _conclude(table: _Table, totals: _Totals, wanted: int | None) -> int:
    print(*(f"{name}={value[:120]}" for name, value in table.operation().settings().items()))
    if table.titles:
        note(f"taken as titles: lines {', '.join(map(str, table.titles[:10]))}")
    if totals.uncoded:
        print(f"Not checked: {totals.uncoded:,} rows whose result is a NaN, which has no code.")
    if wanted is None and totals.rows < (table.announced or 0):
        print(
            f"Warning: the header announces {table.announced:,} rows, and only {totals.rows:,} "
            "are here. --count makes that a failure."
        )
    checked = f"{totals.rows - totals.uncoded:,} vectors"
    if totals.mismatches:
        print(
            f"FAILED: {totals.mismatches:,} mismatch{'es' * (totals.mismatches > 1)} in {checked}."
        )
    elif wanted not in (None, totals.rows):
        print(f"FAILED: there are {totals.rows:,} rows, and --count asks for {wanted:,}.")
    else:
        print(f"PASSED: no mismatch in {checked}.")
        return 0
    return 1
