"""Runs `qfast verify`: reads the batches, has each judged, and reaches the verdict."""

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace

from qfast._cli.terminal import UsageError, checking_usage, note, printable
from qref._core.checks import quote
from qref._formats import check_int

from ..answers import Expected
from ..codes import Codes
from ..operation import checked_setting, flagged_settings
from .advice import Adviser, ends_in_flags, for_two_candidates
from .coverage import Repeats, Vectors
from .judge import Findings, compare, expected_for
from .layout import column_names
from .lines import BadLineError
from .numbers import NUMBER
from .report import counted, print_largest_error, print_mismatch, print_reading
from .table import Reading, Rows, Settings, Table, UnknownColumnsError
from .titles import is_like_a_port, names_flags


def main(arguments: Namespace) -> int:
    with checking_usage():
        run = _Run(arguments)
    try:
        run.read()
    except ValueError as error:
        raise UsageError(f"{arguments.file}, {error}") from None
    return run.conclude()


class _Run:
    def __init__(self, arguments: Namespace) -> None:
        name, against, layout = arguments.file, arguments.against, arguments.layout
        count, ulp = arguments.count, arguments.ulp
        self._wanted = None if count is None else checked_setting("count", count)
        self._ulp = None if ulp is None else check_int("--ulp", ulp, 0, 2**63)
        self._given_radix, self._radix = arguments.radix, arguments.radix or 16
        columns = None if arguments.columns is None else column_names(arguments.columns)
        if columns == []:
            raise ValueError("--columns needs names, such as x,answer")
        if columns and layout == "testfloat":
            raise ValueError("--layout testfloat and --columns both name the columns. Give one")
        if against is not None and _are_one_file(name, against):
            raise ValueError("--against takes the vectors, and FILE the device's answers to them")
        flagged = flagged_settings(vars(arguments))
        asks_for_flags = "flags" in flagged or "tininess" in flagged
        has_flags = layout == "testfloat" or any(map(names_flags, columns or ()))
        if asks_for_flags and columns and not has_flags:
            raise ValueError("--columns leaves out the flags, so drop --flags and --tininess")
        if asks_for_flags or has_flags:
            flagged["flags"] = True
        self._settings = Settings(flagged)
        self._vectors = None if against is None else Vectors(against, self._settings)
        self._table = Table(name, self._settings, Reading(columns, layout, against is not None))
        self._findings: list[Findings] = []
        self._repeats: dict[int, Repeats] = {}  # of the section that is being read
        self._faults: list[str | None] = []
        self._rows = self._unchecked = 0
        self._may_be_flags = True

    def read(self) -> None:
        try:
            self._layout = self._table.open()
        except UnknownColumnsError as error:
            advice = self._adviser().for_unknown_columns(error.sample, self._vectors is not None)
            raise ValueError(
                str(error) if "--columns" in str(error) else f"{error}. {advice}"
            ) from None
        if not self._layout.inputs and self._vectors is None:
            raise ValueError("--columns names no inputs, so give --against VECTORS")
        for rows in self._table.batches():
            self._check(rows)
        if self._rows == self._unchecked and not any(each.mismatches for each in self._findings):
            raise ValueError("nothing was checked: every result is a NaN that has no code")
        first, last = self._findings[0], self._findings[-1]
        title = self._layout.unknown.get(self._layout.candidates[-1].get("result", -1), "y")
        if not first.mismatches and 2 * last.mismatches > self._rows and not is_like_a_port(title):
            raise BadLineError(
                last.first[0].line,
                f"the column {quote(title)} is mostly wrong, if it is the device's answer. "
                + for_two_candidates(self._layout, may_be_flags=False),
            )
        if first.mismatches and not last.mismatches and self._layout.from_device:
            raise BadLineError(
                first.first[0].line,
                "two columns may be the device's answer, and only the last is right. "
                + for_two_candidates(self._layout, self._may_be_flags),
            )

    def _adviser(self) -> Adviser:
        return Adviser(self._settings.operation, self._given_radix, self._ulp)

    def _check(self, rows: Rows) -> None:
        operation, given = self._settings.operation, None
        self._rows += len(rows.lines)
        if self._vectors is not None and not self._layout.inputs:
            given = self._vectors.peek(len(rows.lines))[1]
            if not len(given):  # answers past the last vector, which the count will show
                return
            rows = rows.first(len(given))
        try:
            if given is None:
                given = rows.codes(self._layout.inputs, operation.columns, self._radix)
            right = expected_for(operation, given, rows.lines)
            self._take_rivals(rows, right)
            answers = [
                rows.codes(p, operation.outputs, self._radix) for p in self._layout.candidates
            ]
        except BadLineError as error:
            advice = self._adviser().for_unreadable(rows, self._layout, given)
            if advice is None and len(self._layout.candidates) > 1:
                advice = "To read only one of the last columns, give --columns"
            raise ValueError(f"{error}. {advice}" if advice else str(error)) from None
        self._judge(rows, given, right, answers)
        self._cover(rows, given)

    def _take_rivals(self, rows: Rows, right: Expected) -> None:
        """In `x,result,mine`, the device's column may be `mine`, if it holds results, or numbers
        as long as results."""
        layout, operation = self._layout, self._settings.operation
        for place in layout.rivals:
            kept = [i for i, cell in enumerate(rows.column(place)) if NUMBER.fullmatch(cell)]
            with suppress(BadLineError):
                got = rows.only(kept).codes({"result": place}, operation.outputs, self._radix)
                those = Expected(right.codes[kept], right.defined[kept])
                wrong = compare(operation, those, got, self._ulp).wrong_rows
                lengths = {len(cell) for cell in rows.column(layout.candidates[0]["result"])}
                # Any counter has two digits.
                alike = min(lengths) > 2 and set(map(len, rows.column(place))) == lengths
                if kept and (alike or 2 * wrong <= len(kept)):
                    candidates = [*layout.candidates, layout.candidates[0] | {"result": place}]
                    if len(candidates) > 2:
                        raise ValueError("three columns may be the answer, so give --columns")
                    candidates.sort(key=lambda places: places["result"])
                    layout = replace(layout, candidates=candidates)
        self._layout = replace(layout, rivals=[])

    def _judge(self, rows: Rows, given: Codes, right: Expected, answers: list[Codes]) -> None:
        operation, layout = self._settings.operation, self._layout
        comparisons = [compare(operation, right, got, self._ulp) for got in answers]
        wrong = [comparison.wrong_rows for comparison in comparisons]
        if any(wrong) and not any(each.mismatches for each in self._findings):
            self._may_be_flags = ends_in_flags(rows, layout)
            if advice := self._adviser().for_mismatches(rows, layout, given, wrong):
                first = min(int(c.wrong.any(axis=1).argmax()) for c in comparisons if c.wrong_rows)
                raise BadLineError(
                    rows.lines[first], f"this row is wrong, but the file may be misread. {advice}"
                )
        self._findings = self._findings or [Findings() for _ in answers]
        for findings, got, comparison in zip(self._findings, answers, comparisons, strict=True):
            findings.add(rows.lines, given, right.codes, got, list(operation.outputs), comparison)
        self._unchecked += int((~right.defined[:, 0]).sum())

    def _cover(self, rows: Rows, given: Codes) -> None:
        count = self._wanted or self._table.announced
        if self._vectors is not None:
            self._vectors.advance(rows.lines, given)
        elif count:
            if rows.section not in self._repeats:
                self._faults += filter(None, (each.fault() for each in self._repeats.values()))
                self._repeats = {rows.section: Repeats(self._settings.operation, count)}
            self._repeats[rows.section].add(rows.lines, given)

    def _fault_in_rows(self) -> str | None:
        rows, wanted, announced = self._rows, self._wanted, self._table.announced
        if self._vectors is not None and (fault := self._vectors.fault(rows, wanted)):
            return fault
        if wanted not in (None, rows):
            return f"there are {rows:,} rows, and --count asks for {wanted:,}"
        if wanted is None and rows < announced:
            return (
                f"the header announces {announced:,} rows, and only {rows:,} are here. To check "
                f"just those, give --count {rows}"
            )
        faults = [*self._faults, *(each.fault() for each in self._repeats.values())]
        if fault := next(filter(None, faults), None):
            return f"{fault}, so they do not make up the count. --against compares each row"
        return None

    def conclude(self) -> int:
        operation, layout, fault = self._settings.operation, self._layout, self._fault_in_rows()
        blamed = next((each for each in self._findings[::-1] if each.mismatches), Findings())
        for mismatch in blamed.first:
            print_mismatch(mismatch, operation)
        if self._table.texts:
            numbers = ", ".join(str(number) for number, _ in self._table.texts[:10])
            note(f"taken as titles: line{'s' * (len(self._table.texts) > 1)} {numbers}")
        print_reading(operation, layout, self._radix)
        if blamed.mismatches and len(layout.candidates) > 1 and layout.from_device:
            advice = for_two_candidates(layout, self._may_be_flags)
            print(f"The mismatches are those of the last column. {advice}.")
        if self._unchecked:
            rows = counted(self._unchecked, "row")
            print(f"Not checked: {rows} whose result is a NaN, which has no code.")
        if self._vectors is None and not (self._wanted or self._table.announced):
            print("Not checked: that every row is here. Give --against or --count for that.")
        elif self._vectors is not None and self._wanted and not fault:
            print(f"Not checked: any vectors after the first {self._wanted:,}, as --count asks.")
        if self._ulp is not None:
            print_largest_error(self._findings)
        checked = f"{self._rows - self._unchecked:,} vectors"
        within = f" beyond {self._ulp:,} ulp" if self._ulp else ""
        if fault:
            print(f"FAILED: {printable(fault)}.")
        if blamed.mismatches:
            whose = "" if layout.from_device else " Their column is titled as expected values."
            print(f"FAILED: {counted(blamed.mismatches, 'mismatch')}{within} in {checked}.{whose}")
        if fault or blamed.mismatches:
            return 1
        if layout.from_device:
            print(f"PASSED: no mismatch{within} in {checked}.")
        else:
            print(
                f"The expected values of {checked} are right, but no device was checked: the file "
                "has no column of answers. If it does, name the columns with --columns."
            )
        return 0


def _are_one_file(name: str, other: str) -> bool:
    with suppress(OSError):  # reading it will say what is wrong
        return name == other or os.path.samefile(name, other)
    return False
