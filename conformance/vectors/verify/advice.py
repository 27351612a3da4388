"""Finds the option that would read a file. It only advises: no verdict rests on it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from ..codes import Codes
from ..operation import Operation
from .judge import compare, expected_for
from .layout import BY_ORDER, Layout, abridged, from_order
from .numbers import NUMBER, RADIX_NAMES
from .table import Rows

_TESTFLOAT = "If the last column is TestFloat's flags, give --layout testfloat"
_WORDS = "If they are the words of each row in turn, as from $writememh, give --layout memh"
_ALONE = "If these are the answers alone, give --against VECTORS"
_TIME = re.compile(r"\[?([0-9]{1,20}(?:\.[0-9]+)?)[a-z]?s?[\]:]*")
_MOST_SKIPPED = 4


@dataclass(frozen=True)
class Adviser:
    operation: Operation
    radix: int | None  # None if it was not given
    ulp: int | None

    def for_unknown_columns(self, rows: Rows, has_vectors: bool) -> str:
        operation, width = self.operation, rows.width
        names = [*operation.columns, *operation.outputs]
        if advice := self.for_unreadable(rows, None, None):
            return advice
        if operation.flags and width == len(names) - 1:
            return (
                "To check it without flags, drop any --flags or --tininess, and give --columns "
                + abridged(names[:-1])
            )
        general = f"Give --columns with {abridged(names)} in the file's order, and _ for any other"
        if width == 1 and not has_vectors:
            return f"{_ALONE}. {_WORDS}"
        if width == len(operation.outputs) and not has_vectors:
            return f"{_ALONE}. {general}"
        return general

    def for_unreadable(self, rows: Rows, layout: Layout | None, given: Codes | None) -> str | None:
        """`given` has the inputs, if the file lacks them."""
        readings = self._other_readings(rows, layout, given)
        return min(readings, key=lambda reading: reading[0], default=(0, None))[1]

    def for_mismatches(
        self, rows: Rows, layout: Layout, given: Codes, mismatches: list[int]
    ) -> str | None:
        """Advice only if the file seems to be misread, and not the device to be wrong.

        `mismatches` counts the wrong rows of each candidate for the answer.
        """
        if ends_in_flags(rows, layout) and min(map(len, rows.column(-2))) >= 4:
            return _TESTFLOAT
        # One right candidate shows that the inputs were read rightly, unless they look like none.
        digits = -(-next(iter(self.operation.columns.values())) // 4)
        wrong = min(mismatches) if digits in map(len, rows.column(0)) else mismatches[-1]
        readings = self._other_readings(rows, layout, given) if wrong else ()
        fewest, advice = min(readings, key=lambda reading: reading[0], default=(wrong, None))
        return advice if 2 * fewest < wrong else None

    def _other_readings(
        self, rows: Rows, layout: Layout | None, given: Codes | None
    ) -> Iterator[tuple[int, str]]:
        """Each other way in which the rows can be read, after how many are wrong that way."""
        layouts, first = [layout] if layout else [], rows.first(1).cells
        if layout and layout.width == 1 and layout.source == BY_ORDER:
            yield from self._as_words(rows)
        if layout is None or (layout.source == BY_ORDER and layout.inputs):
            for skipped in range(1, min(rows.width, _MOST_SKIPPED + 1)):
                if not _is_time_or_text(rows.column(skipped - 1)):
                    break
                with suppress(ValueError):
                    layouts.append(from_order(first, self.operation, False, skipped))
        for other, radix in product(layouts, [self.radix] if self.radix else [16, 2, 10]):
            claims, options = [], []
            if other is not layout:
                claims.append(f"the columns are {(names := abridged(other.names()))}")
                options.append(f"--columns {names}")
            if radix != (self.radix or 16):
                claims.append(f"the numbers are {RADIX_NAMES[radix]}")
                options.append(f"--radix {radix}")
            if claims and (wrong := self._wrong_rows(rows, other, radix, given)) is not None:
                yield wrong, f"If {' and '.join(claims)}, give {' '.join(options)}"

    def _as_words(self, rows: Rows) -> Iterator[tuple[int, str]]:
        width = len(self.operation.columns) + len(self.operation.outputs)
        joined = Rows(rows.lines[::width], rows.cells, width).first(len(rows.cells) // width)
        if joined.lines:
            layout = from_order(joined.first(1).cells, self.operation, False)
            if (wrong := self._wrong_rows(joined, layout, self.radix or 16, None)) is not None:
                yield wrong * width, _WORDS

    def _wrong_rows(
        self, rows: Rows, layout: Layout, radix: int, given: Codes | None
    ) -> int | None:
        operation = self.operation
        try:
            if layout.inputs or given is None:
                given = rows.codes(layout.inputs, operation.columns, radix)
            answers = [rows.codes(places, operation.outputs, radix) for places in layout.candidates]
            right = expected_for(operation, given, rows.lines)
        except ValueError:
            return None
        return compare(operation, right, answers[-1], self.ulp).wrong_rows


def ends_in_flags(rows: Rows, layout: Layout) -> bool:
    """Whether an untitled last column could be TestFloat's two digits of flags."""
    return (
        layout.source == BY_ORDER
        and [list(places) for places in layout.candidates] == [["result"]] * 2
        and all(re.fullmatch("[01][0-9a-fA-F]", cell) for cell in rows.column(-1))
    )


def for_two_candidates(layout: Layout, may_be_flags: bool) -> str:
    either = " or ".join(f"--columns {abridged(layout.names(i))}" for i in (0, 1))
    return f"Give {either}" + f". {_TESTFLOAT}" * may_be_flags


def _is_time_or_text(cells: list[str]) -> bool:
    if not any(map(NUMBER.fullmatch, cells)) and len(set(cells)) == 1:
        return True
    times = [float(match[1]) for cell in cells if (match := _TIME.fullmatch(cell))]
    return len(times) == len(cells) and times == sorted(times)
