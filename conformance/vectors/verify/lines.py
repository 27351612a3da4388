"""Streams the lines of a file, and parts their data from comments and simulators' messages."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO

from qfast._cli.terminal import UsageError

LONGEST_LINE = 10_000_000  # a header can hold two tables, of 4 million characters each
LONGEST_ROW = 500_000  # of a line, less its comments. The longest dot needs under a tenth of it

# The line's number, its data, and the comment that ends it, with its marker. Data keeps its line
# end, which shows that it was not cut short. It is a plain tuple because there is one for each row.
Line = tuple[int, str, str]

# What a spreadsheet puts in a cell that it cannot compute or show. None of these starts a comment.
CELL_ERROR = r"(?:#(?i:n/[a-z]|nv|getting_data)|#[¡¿]?[A-Z][\w/]{1,20}[!?])(?![^\s,;\"])"
_TOO_NARROW = r"(?<!#)#{2,}+(?=[,;]\"?[0-9a-fA-F])"

_PLAIN = re.compile(r"[0-9a-fA-Fx,; \t]*\n")
# A cell's error; a closed /* */; or a comment that takes the rest of the line, with its marker.
_COMMENT = re.compile(
    rf"({CELL_ERROR}|{_TOO_NARROW})|/\*.*?\*/|((?:/\*|//|#|(?:^|(?<=\*/))\s*+--(?![,;])).*)",
    re.DOTALL,
)
# What Icarus, Verilator, ModelSim, VCS and Xcelium say in a run that went well.
_MESSAGE = re.compile(
    r"""\s*+(?:
        (?:-\ |\*\*\ Note:\ |Simulation\ complete\ via\ )?
          (?:\S++\s++(?:Verilog\ )?)?\$(?:finish|stop)\b
        | (?:VCD|FST|LXT2?)\ info:
        | -\ (?:Verilator:|V\ e\ r\ i\ l\ a\ t|S\ i\ m\ u\ l\ a\ t)
        | Time:\ [0-9.]++\ [a-z]?s\s*+(?:Iteration:|$)
        | (?:Start|End|CPU)\ [Tt]ime:
        | (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\ [A-Z][a-z]{2}\ [\ 0-9]++:[0-9:]++\ [0-9]{4}\s*+$
        | Errors:\ 0,
        | V\ C\ S\ \ \ S\ i\ m
        | (?:VSIM\ [0-9]++|xcelium|ncsim)>
        | (?:quit|exit)\b(?:\ -\w++)?\s*+$
    )""",
    re.VERBOSE,
)


class BadLineError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def lines_of(name: str, prefix: str = "") -> Iterator[Line]:
    """`-` is standard input. `prefix` is dropped from the start of any line that has it."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            yield from _lines(file, prefix)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None


def _lines(binary: IO[bytes], prefix: str) -> Iterator[Line]:
    buffered = io.BufferedReader(binary)  # type: ignore[type-var]
    wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bytes that do not decode become U+FFFD: harmless in a comment, and refused in a number.
    text = io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8-sig", errors="replace")
    opened = 0  # the line where the block comment that is open began
    for number, whole in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
        line = whole.removeprefix(prefix)
        if not opened and len(whole) <= LONGEST_ROW and _PLAIN.fullmatch(line):
            yield number, line, ""
            continue
        if "\0" in line:
            raise BadLineError(number, "this is not a text file")
        if len(whole.removesuffix("\n")) > LONGEST_LINE:
            raise BadLineError(number, f"it has more than {LONGEST_LINE:,} characters")
        if opened:
            _, closed, line = line.partition("*/")
            opened = 0 if closed else opened
        data, comment = _parted(line.replace("\ufeff", ""))
        if comment.startswith("/*"):
            opened, comment = number, ""
        if len(data) > LONGEST_ROW:
            if len(data := data.strip()) > LONGEST_ROW:
                raise BadLineError(number, f"it has more than {LONGEST_ROW:,} characters of data")
            data += "\n"
        yield number, "" if _MESSAGE.match(data) else data, comment
    if opened:
        raise BadLineError(opened, "this /* comment is never closed")


def _parted(line: str) -> tuple[str, str]:
    if "#" not in line and "/" not in line and "--" not in line:
        return line, ""
    # The pieces are data, then for each match a cell's error, a comment and the data after it.
    pieces = _COMMENT.split(line)
    comment = pieces[-2] if len(pieces) > 1 else None
    pieces[1::3] = [error or " " for error in pieces[1::3]]
    del pieces[2::3]
    return "".join(pieces), (comment or "").lstrip()
