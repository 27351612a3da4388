"""A file as a table: its header and titles, and then its rows in batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from qref._core.checks import quote

from ..codes import Codes
from ..header import parse_header
from ..operation import Operation
from ..setting_text import text_of
from . import layout as layouts
from .cells import PADDING, Splitter, has_labels, labelled, labelled_splitter, regrouped, split
from .layout import Layout, Places
from .lines import LONGEST_ROW, BadLineError, Line, lines_of
from .numbers import NUMBER, codes_in
from .titles import columns, has_numbers, is_telling, is_text, resembles, title_for

_BATCH_CHARACTERS = 1 << 17
_MOST_TEXT_LINES = 1000
_COMMENTS_KEPT = 20
_SAMPLE_LINES = 64


class UnknownColumnsError(BadLineError):
    """`sample` has the first rows, from which to work out advice."""

    def __init__(self, cause: str, sample: "Rows") -> None:
        super().__init__(sample.lines[0], cause)
        self.sample = sample


class Rows(NamedTuple):
    lines: list[int]
    cells: list[str]  # row after row. With a list for each, garbage collection took half the time
    width: int
    section: int = 0  # the headers that came before, of which joined files have several

    def column(self, place: int) -> list[str]:
        return self.cells[place % self.width :: self.width]

    def only(self, kept: list[int]) -> "Rows":
        cells = [cell for i in kept for cell in self.cells[i * self.width : (i + 1) * self.width]]
        return self._replace(lines=[self.lines[i] for i in kept], cells=cells)

    def first(self, count: int) -> "Rows":
        return self._replace(lines=self.lines[:count], cells=self.cells[: count * self.width])

    def codes(self, places: Places, widths: dict[str, int], radix: int) -> Codes:
        read = []
        for name, place in places.items():
            called = "the answer" if name == "result" else name
            read.append(codes_in(self.column(place), called, widths[name], radix, self.lines))
        return np.stack(read, axis=1)


@dataclass(frozen=True)
class Reading:
    """What the options say about a file."""

    columns: list[str] | None = None
    layout: str | None = None
    inputs_elsewhere: bool = False  # so it may hold answers alone
    inputs_only: bool = False  # nothing else is read from it


class Settings:
    """Gathers the operation from flags and headers, which must agree."""

    def __init__(self, flagged: dict[str, Any]) -> None:
        self._values = dict(flagged)
        self._sources = {name: f"--{name.replace('_', '-')}" for name in flagged}

    @property
    def has_format(self) -> bool:
        return "format" in self._values

    def so_far(self) -> Operation:
        if not self.has_format:
            raise ValueError("no header comes before the data, so give --format")
        return Operation.of(self._values)

    @cached_property
    def operation(self) -> Operation:
        """No header may change it once it has been used."""
        return self.so_far()

    def take(self, header: dict[str, Any], source: str) -> None:
        used = vars(self).get("operation")
        in_force = (vars(used) if used else {}) | self._values
        for name, value in header.items():
            if in_force.get(name, value) != value:
                other = self._sources.get(name, "what came before")
                raise ValueError(
                    f"the header has {name}={text_of(value):.120}, but "
                    f"{other} has {text_of(in_force[name]):.120}"
                )
            self._sources.setdefault(name, source)
        self._values |= header


class Table:
    def __init__(self, name: str, settings: Settings, reading: Reading) -> None:
        self.name, self._settings, self._reading = name, settings, reading
        self.announced = 0  # rows, by all the headers
        self.texts: list[tuple[int, str]] = []  # the lines before the first row
        self._comments: list[tuple[int, str]] = []  # the last of those that are comments
        self._hidden_row = 0  # a line that would be a row, but for a leading #
        self._sections = 0
        self._title = ""
        self._split: Splitter = split
        self._source = lines_of(name, "# " if reading.layout == "modelsim" else "")
        if reading.layout == "memh":
            self._source = regrouped(self._source, lambda: self._memory_width)

    @cached_property
    def _memory_width(self) -> int:
        operation = self._settings.operation
        return len(self._reading.columns or [*operation.columns, *operation.outputs])

    def open(self) -> Layout:
        """Reads as far as the first row, and finds which column is which."""
        first = self._first_row()
        ahead = [first, *islice(self._source, _SAMPLE_LINES)]
        self._source = chain(ahead, self._source)
        number, self._row, _ = first
        try:
            self._settings.operation  # noqa: B018
        except ValueError as error:
            raise BadLineError(number, str(error)) from None
        try:
            self.layout = self._find_layout()
        except ValueError as error:
            rows = [(number, split(data)) for number, data, _ in ahead if data.strip(PADDING)]
            sample = Rows([], [], len(rows[0][1]))
            for number, cells in rows:
                if len(cells) == sample.width:
                    sample.lines.append(number)
                    sample.cells.extend(cells)
            raise UnknownColumnsError(str(error), sample) from None
        self._check_texts()
        return self.layout

    def batches(self) -> Iterator[Rows]:
        split_row, width, title = self._split, self.layout.width, self._title
        rows, size, shortest = Rows([], [], width, self._sections), 0, None
        for number, data, comment in self._source:
            try:
                if comment:
                    self._take_late_comment(comment, alone=not data.strip(PADDING))
                if not data.strip(PADDING) or (title and data.lower() == title):
                    continue  # the title comes again where files were joined
                cells = split_row(data)
                if len(cells) != width:
                    raise ValueError(self._wrong_width(len(cells), data))
                if not data.endswith("\n") and not comment and not data[-1].isspace():
                    _check_whole(cells[-1], rows.column(-1), shortest)
            except (ValueError, TypeError) as error:
                if rows.lines:
                    yield rows  # an earlier line's fault comes first
                raise BadLineError(number, str(error)) from None
            if size > _BATCH_CHARACTERS or rows.section != self._sections:
                if rows.lines:
                    shortest = min(map(len, rows.column(-1)))
                    yield rows
                rows, size = Rows([], [], width, self._sections), 0
            rows.lines.append(number)
            rows.cells.extend(cells)
            size += len(data)
        if rows.lines:
            yield rows

    def _first_row(self) -> Line:
        for number, data, comment in self._source:
            try:
                blank = not data.strip(PADDING)
                if comment and not self._take_header(comment) and blank:
                    self._keep_comment(number, comment)
                if blank:
                    continue
                if not self._is_text(data):
                    return number, data, ""
            except (ValueError, TypeError) as error:
                raise BadLineError(number, str(error)) from None
            self.texts.append((number, data))
            if len(self.texts) > _MOST_TEXT_LINES:
                raise ValueError(self._no_rows(f" in its first {_MOST_TEXT_LINES:,} lines of text"))
        raise ValueError(self._no_rows(""))

    def _no_rows(self, where: str) -> str:
        cause = f"it holds no vectors{where}"
        if self._hidden_row:
            return (
                f"{cause}. Line {self._hidden_row} starts with #, as a comment does. For "
                "ModelSim's transcript, give --layout modelsim"
            )
        rowlike = [text for text in self.texts if has_numbers(labelled(text[1])[1], 1)]
        if rowlike and not self._reading.inputs_only:
            number, data = rowlike[-1]
            return (
                f"{cause}. If line {number}, {quote(data.strip())}, is a row, name its columns "
                "with --columns, with _ for one to skip"
            )
        return cause

    def _keep_comment(self, number: int, comment: str) -> None:
        if len(comment) > LONGEST_ROW:
            return
        text = _text_of(comment)
        self._comments = [*self._comments[-_COMMENTS_KEPT:], (number, text)]
        if comment.startswith("# ") and not self._hidden_row:
            cells = labelled(text)[1]
            if has_numbers(cells, 2) or (cells and all(map(NUMBER.fullmatch, cells))):
                self._hidden_row = number

    def _take_header(self, comment: str) -> bool:
        header = parse_header(_text_of(comment))
        if header is not None:
            self._sections += 1
            self.announced += header.pop("count", 0)
            self._settings.take(
                header, self.name if self._reading.inputs_only else "what came before"
            )
        return header is not None

    def _take_late_comment(self, comment: str, alone: bool) -> None:
        if self._take_header(comment) or not alone or self._reading.columns:
            return
        if len(comment) <= LONGEST_ROW and not self._reading.inputs_only:
            text, operation = _text_of(comment), self._settings.operation
            try:
                found = title_for(self._row, text, operation, is_comment=True)
            except ValueError:  # it has more words than the rows have columns, so it is a remark
                return
            if found and self._from_title(found[0]).names() != self.layout.names():
                raise ValueError(
                    "this comment gives the columns other titles than they had. Verify each part "
                    "of the file alone, or give --columns"
                )

    def _is_text(self, data: str) -> bool:
        if self._reading.layout == "memh":
            return False
        if not self._settings.has_format:
            return is_text(split(data), ["x"], 8)
        operation, names = self._settings.so_far(), self._reading.columns
        inputs = list(operation.columns)
        if has_labels(data):
            labels, cells = labelled(data)
            if names and len(names) == len(cells) and any(map(NUMBER.fullmatch, cells)):
                return False
            numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
            enough = numbers > len(inputs) * (not self._reading.inputs_elsewhere)
            named = set(inputs) <= {label.lower() for label in labels}
            return not (named or (enough and is_telling(labels, operation)))
        cells = split(data)
        if names and len(names) == len(cells):
            layout = layouts.from_names(names, operation)
            cells = [cells[place] for place in (layout.inputs | layout.candidates[0]).values()]
        return is_text(cells, inputs, -(-operation.columns[inputs[0]] // 4))

    def _find_layout(self) -> Layout:
        operation, reading = self._settings.operation, self._reading
        try:
            title = self._find_title()
        except ValueError:
            if not reading.columns:
                raise
            title = None
        cells = self._split(self._row)
        if reading.inputs_only:
            return layouts.of_inputs(title, len(cells), operation)
        if reading.columns:
            return layouts.from_names(reading.columns, operation)
        if reading.layout == "testfloat":
            # The layout does not make a file of expected values a device's.
            if title and not (titled := self._from_title(title)).from_device:
                return titled
            names = [*operation.columns, *operation.outputs]
            return layouts.from_names(names, operation, "--layout testfloat")
        if title:
            return self._from_title(title)
        return layouts.from_order(cells, operation, reading.inputs_elsewhere)

    def _from_title(self, title: list[str]) -> Layout:
        return layouts.from_title(title, self._settings.operation, self._reading.inputs_elsewhere)

    def _find_title(self) -> list[str] | None:
        """The last that tells something, or else the last. Also sets how rows are split."""
        operation = self._settings.operation
        if has_labels(self._row):
            labels = labelled(self._row)[0]
            self._split = labelled_splitter(labels)
            return labels
        chosen = None
        for number, text in sorted(self.texts + self._comments, reverse=True):
            is_comment = (number, text) not in self.texts
            try:
                found = title_for(self._row, text, operation, is_comment=is_comment)
            except ValueError:
                if chosen is None:
                    raise
                continue
            if found and ((telling := is_telling(found[0], operation)) or chosen is None):
                chosen, self._split = found
                self._title = "" if is_comment else text.lower()
                if telling:
                    break
        if not self._title and self.texts:
            self._title = self.texts[-1][1].lower()
        return chosen

    def _check_texts(self) -> None:
        """Now that a row has been seen, a damaged one is easier to tell from a title."""
        row, labels = self._split(self._row), set(labelled(self._row)[0]) - {""}
        operation = self._settings.operation
        names = operation.columns | operation.outputs
        for number, data in self.texts:
            cells = split(data)
            if (labels and len(labels.intersection(labelled(data)[0])) > 1) or (
                len(cells) == len(row) and resembles(cells, row, names)
            ):
                raise BadLineError(
                    number,
                    f"{quote(data.strip())} looks like a damaged row. Mend it, or if it "
                    "is a remark, start it with //",
                )

    def _wrong_width(self, found: int, data: str) -> str:
        source, width = self.layout.source, self.layout.width
        if not any(map(NUMBER.fullmatch, split(data))):
            return f"{quote(data.strip())} is not a row. If it is a remark, start it with //"
        other = {layouts.BY_ORDER: "the first row", "the title": "the title row"}.get(
            source, source
        )
        return f"it has {columns(found)}, where {other} has {width}"


def _text_of(comment: str) -> str:
    return comment[1:] if comment.startswith("#") else comment[2:]


def _check_whole(last: str, above: list[str], shortest: int | None) -> None:
    """`05` that is cut to `0` is still a number, and may be the right one."""
    if len(last) < min(map(len, above), default=shortest or 0):
        raise ValueError(
            f"the file ends at {quote(last)}, which is shorter than the numbers above it, so it "
            "may have been cut off. If it is whole, end the line"
        )
