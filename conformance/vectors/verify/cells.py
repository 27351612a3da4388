"""Splits a line's data into cells."""

import csv
import re
from collections.abc import Callable, Iterator

from .lines import BadLineError, Line

Splitter = Callable[[str], list[str]]

_SEPARATOR = re.compile(r"\s*+[,;]\s*+|\s++")
_LABEL = re.compile(r"(?<![^\s,;])([A-Za-z_][\w.]*+(?:\[[0-9:]++\])?)\s*+[=:]\s*+")
_LABELLED_CELL = re.compile(rf"(?=[^\s,;])(?:{_LABEL.pattern})?([^\s,;]*+)")
_ADDRESS = re.compile(r"@[0-9a-fA-F]{1,16}")
PADDING = ',;" \t\n\f\v\xa0'


def split(data: str) -> list[str]:
    """At any separator. Empty cells at the end are a spreadsheet's padding, and are dropped."""
    if "," not in data and ";" not in data and '"' not in data:
        return data.split()
    return _SEPARATOR.split(data.replace('"', "").rstrip(PADDING).lstrip())


def delimiter_of(data: str) -> str | None:
    return next((mark for mark in ";\t," if mark in data.strip(PADDING)), None)


def split_at(delimiter: str, data: str) -> list[str]:
    """As in CSV, where a cell may be empty or hold spaces."""
    if '"' in data:
        try:
            cells = next(csv.reader([data], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(str(error)) from None
    else:
        cells = data.split(delimiter)
    return [cell.strip() for cell in cells]


def splitter(delimiter: str | None, width: int) -> Splitter:
    """For rows under a title of `width` cells."""
    if delimiter is None:
        return split

    def split_row(data: str) -> list[str]:
        cells = split_at(delimiter, data)
        if len(cells) == width or (len(cells) > width and not any(cells[width:])):
            return cells[:width]
        # Tabs may only line the columns up, and rows may have another separator than the title.
        return split(data) if delimiter == "\t" or len(cells) == 1 else cells

    return split_row


def labelled(data: str) -> tuple[list[str], list[str]]:
    """The labels and the cells of a line such as `10 x=3f800000 y=38`. A label may be empty."""
    pairs = _LABELLED_CELL.findall(data.replace('"', ""))
    return [label for label, _ in pairs], [cell for _, cell in pairs]


def has_labels(data: str) -> bool:
    """One label alone may be no label, as in `a0 + b0 = c0`, unless it is joined to its sign."""
    found = list(_LABEL.finditer(data))
    return len(found) > 1 or any(match[0].startswith(f"{match[1]}=") for match in found)


def labelled_splitter(labels: list[str]) -> Splitter:
    def split_row(data: str) -> list[str]:
        found, cells = labelled(data)
        if found != labels:
            raise ValueError(f"its labels are not the first row's: {' '.join(labels).strip():.80}")
        return cells

    return split_row


def regrouped(source: Iterator[Line], width: Callable[[], int]) -> Iterator[Line]:
    """The words of a memory, as rows. Each row has the line of its first word."""
    words: list[str] = []
    start, address = 0, None
    for number, data, comment in source:
        if comment:
            yield number, "", comment
        for word in data.split():
            if word.startswith("@"):
                if not _ADDRESS.fullmatch(word) or address not in (None, int(word[1:], 16)):
                    raise BadLineError(number, f"the address {word:.20} is not the next one")
                address = int(word[1:], 16)
                continue
            address = (address or 0) + 1
            start = start if words else number
            words.append(word)
            if len(words) == width():
                ends_the_file = not data[-1].isspace() and data.endswith(word)
                yield start, " ".join(words) + ("" if ends_the_file else "\n"), ""
                words = []
    if words:
        raise BadLineError(start, f"the last row has {len(words)} of its {width()} words")
