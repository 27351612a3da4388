"""Streams rows of hex numbers, as simulators, editors and spreadsheets save them."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from qref._core.checks import quote

LONGEST_LINE = 10_000_000  # a header can hold two tables, of 4 million characters each
LONGEST_ROW = 500_000  # of a line, less its comments. The longest dot needs under a tenth of it

# A closed /* */, or else a comment that takes the rest of the line: its marker and its text.
_COMMENT = re.compile(r"/\*.*?\*/|(/\*|//|#|(?:^|(?<=\*/))\s*--)(.*)", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_NUMBER = re.compile(r"(?:0x|[0-9]*'h)?([0-9a-f][0-9a-f_]*)", re.IGNORECASE)
_COLUMN = re.compile(r"[a-c][0-9]*", re.IGNORECASE)  # the names of operands that are also hex
_UNKNOWN = re.compile(r"(?:0x|[0-9]*'h)?[0-9a-f_]*[xz][0-9a-fxz_]*", re.IGNORECASE)


class Line(NamedTuple):
    number: int
    cells: list[str]
    comment: str


class BadLineError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def lines(binary: IO[bytes]) -> Iterator[Line]:
    buffered = io.BufferedReader(binary)  # type: ignore[type-var]
    wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bytes that do not decode become U+FFFD: harmless in a comment, and refused in a number.
    text = io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8-sig", errors="replace")
    opened = 0  # the line where the block comment that is open began
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
        if "\0" in line:
            raise BadLineError(number, "this is not a text file")
        if len(line.removesuffix("\n")) > LONGEST_LINE:
            raise BadLineError(number, f"it has more than {LONGEST_LINE:,} characters")
        if opened:
            _, closed, line = line.partition("*/")
            opened = 0 if closed else opened
        # The pieces are data, then for each comment its marker, its text and the data after it.
        pieces = _COMMENT.split(line)
        marker, comment = pieces[-3:-1] if len(pieces) > 1 else (None, None)
        if marker == "/*":
            opened, comment = number, None
        data = " ".join(pieces[::3])
        # Spreadsheets quote cells, and pad rows with empty ones.
        data = data.replace('"', "").replace("\ufeff", "").strip(",; \t\n\f\v\xa0")
        if len(data) > LONGEST_ROW:
            raise BadLineError(number, f"it has more than {LONGEST_ROW:,} characters of data")
        yield Line(number, _SEPARATOR.split(data) if data else [], comment or "")
    if opened:
        raise BadLineError(opened, "this /* comment is never closed")


def is_title(cells: list[str], given: list[str]) -> bool:
    """Whether a row before the data is a title, and so can be skipped.

    A damaged row of numbers must not pass for one. `given` names the operands and any noise. A row
    of data has those columns, the answer, and perhaps an expected value.
    """
    first, *rest = (cell for cell in cells if cell)
    if set(given) <= {cell.lower() for cell in cells} and any(
        cell.isalpha() and not (_NUMBER.fullmatch(cell) or _UNKNOWN.fullmatch(cell))
        for cell in cells
    ):
        return True
    all_hex = all(map(_NUMBER.fullmatch, rest))
    if _COLUMN.fullmatch(first):
        return not (all_hex or any(word[0].isdigit() or _UNKNOWN.fullmatch(word) for word in rest))
    if first[0].isdigit() or _NUMBER.fullmatch(first) or (first[1:] and _UNKNOWN.fullmatch(first)):
        return False
    return not (all_hex and len(rest) in (len(given), len(given) + 1))


def number_in(cell: str, name: str, bits: int, line: int) -> int:
    match = _NUMBER.fullmatch(cell)
    if not match:
        cause = "is not a hex number"
        if not cell:
            raise BadLineError(line, f"{name} is empty")
        if _UNKNOWN.fullmatch(cell) and cell.lower() != "0x":
            cause = "has unknown bits, x or z"
        raise BadLineError(line, f"{name} is {quote(cell)}, which {cause}")
    value = int(match[1].replace("_", ""), 16)
    if value >> bits:
        raise BadLineError(line, f"{name} is {quote(cell)}, which does not fit in {bits} bits")
    return value
