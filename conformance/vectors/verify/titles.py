"""What a column's title means, and which lines are titles and not rows."""

import re
from collections.abc import Collection
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from ..operation import Operation
from .cells import Splitter, delimiter_of, split, split_at, splitter
from .lines import CELL_ERROR
from .numbers import NUMBER, UNKNOWN_BITS


class Role(Enum):
    INPUT = auto()
    ANSWER = auto()  # says that it is the device's
    OUTPUT = auto()  # says that it is a result, but not whose
    EXPECTED = auto()
    IGNORED = auto()
    UNKNOWN = auto()


class Meaning(NamedTuple):
    role: Role
    name: str = ""  # of the operand or output, where the title tells


_EXPECTED = {"exp", "golden", "gold", "ref", "reference", "model", "want", "wanted", "qref"}
_EXPECTED |= {"expect", "expected", "expectation", "correct", "ideal", "predicted"}
_EXPECTED |= {"refout", "refval", "expout", "expval", "softfloat", "testfloat"}
_DEVICE = {"answer", "got", "actual", "observed", "measured", "received"}
_DEVICE |= {"dut", "uut", "device", "rtl", "hw", "hardware", "fpga"}
_RESULT = {"result", "res", "output", "out", "sum", "difference", "product", "quotient"}
_FILLERS = {"value", "val", "code", "hex", "bits", "data", "o", "s", "y", "z"}
_INPUT = {"input", "in", "operand", "op", "arg", "src", "stim", "stimulus"}
_FLAGS = {"flags", "flag", "fflags", "exceptions", "exception", "exc"}
_ZERO_POINT = ({"zero", "point"}, {"zeropoint"}, {"zp"})
_BOOKKEEPING = {"time", "t", "cycle", "cycles", "clk", "latency", "valid", "index", "idx", "row"}
_BOOKKEEPING |= {"id", "note", "notes", "comment", "comments", "status"}

_GAP = re.compile(r"\s{2,}+|\t")
_WORD = re.compile(r"[A-Z]?[a-z]+[0-9]*|[^\W_a-z]+(?![a-z])")
# `DUT output` is one title, even where spaces part the columns.
_TWO_WORDS = re.compile(
    rf"\b({'|'.join(_EXPECTED | _DEVICE)}) ({'|'.join(_RESULT)}|value)\b", re.IGNORECASE
)
_NO_VALUE = re.compile(rf"{CELL_ERROR}|(?i:n/a|nan|null|none|err:[0-9]+)|#+|--?|\?+")


def meaning_of(title: str, operation: Operation) -> Meaning:
    if title.lower() in operation.columns:
        return Meaning(Role.INPUT, title.lower())
    words = {word.lower() for word in _WORD.findall(title[:200])} - _FILLERS
    for spelling in _ZERO_POINT:
        words = words - spelling | {"zero_point"} if spelling <= words else words
    outputs = {"flags" if word in _FLAGS else word for word in words}
    outputs = {name for name in outputs if name in operation.outputs or name == "flags"}
    rest = words - outputs - _FLAGS - _RESULT
    name = min(outputs - {"result"}, default="result")
    if words == {operation.op}:  # so `exp` titles the exponential's result
        return Meaning(Role.UNKNOWN)
    if rest & _EXPECTED:
        return Meaning(Role.EXPECTED, name)
    if rest and rest <= _DEVICE:
        return Meaning(Role.ANSWER, name)
    if words and not rest:
        return Meaning(Role.OUTPUT, name)
    if {word.rstrip("0123456789") for word in rest} & _INPUT:
        return Meaning(Role.INPUT)
    may_be_flags = operation.flags and "status" in rest
    return Meaning(Role.IGNORED if rest & _BOOKKEEPING and not may_be_flags else Role.UNKNOWN)


def is_like_a_port(title: str) -> bool:
    """Whether an unknown title is one that designs often give their output, as `y` or `dout`."""
    words = {word.lower() for word in _WORD.findall(title[:200])} - _FILLERS
    return all(len(word) == 1 or word == "rd" or word.endswith(("out", "data")) for word in words)


def names_flags(title: str) -> bool:
    return any(word.lower() in _FLAGS for word in _WORD.findall(title))


def title_for(
    row: str, text: str, operation: Operation, *, is_comment: bool
) -> tuple[list[str], Splitter] | None:
    """The titles that `text` gives the columns of `row`, and how to split rows, if it is a title.

    A title with more columns than the row is refused, since the missing one may be the answer.
    """
    delimiter, width = delimiter_of(text), len(split(row))
    delimited = not is_comment and delimiter is not None and delimiter in row
    spaced = (_GAP.split(text.strip()), split(text), split(_TWO_WORDS.sub(r"\1_\2", text)))
    ways: list[tuple[list[str], str | None]] = [(title, None) for title in spaced]
    if delimiter is not None:
        cells = split_at(delimiter, text)
        while cells and not cells[-1]:
            cells.pop()
        ways.insert(0, (cells, delimiter))
    for title, mark in ways:
        split_row = splitter(mark, len(title))
        fits = len(split_row(row)) == len(title)
        if fits and (delimited or _is_title(title, operation, is_comment)):
            return title, split_row
    title = ways[0][0] if delimiter else split(text)
    if len(title) > width and (delimited or _is_wider_title(title, width, operation, is_comment)):
        raise ValueError(f"it has {columns(width)}, where the title row has {len(title)}")
    return None


def columns(count: int) -> str:
    return f"{count} column{'s' * (count != 1)}"


def is_telling(title: list[str], operation: Operation) -> bool:
    """Whether it names every input, or says of some column that it holds results."""
    return _names_the_inputs(title, operation) or _has_results(_roles(title, operation))


def _is_title(title: list[str], operation: Operation, is_comment: bool) -> bool:
    """Words between spaces may be a remark that happens to have as many as a row has cells."""
    roles, inputs = _roles(title, operation), len(operation.columns)
    if is_comment:
        answers_alone = Role.UNKNOWN not in roles
        return _has_results(roles) and (roles.count(Role.INPUT) == inputs or answers_alone)
    if _names_the_inputs(title, operation):
        together = Role.UNKNOWN not in roles[:inputs] or Role.UNKNOWN not in roles[-inputs:]
        return together or _has_results(roles) or Role.IGNORED in roles
    if len(title) > inputs and {*roles[:inputs]} <= {Role.INPUT, Role.UNKNOWN}:
        roles = roles[inputs:]
    return Role.UNKNOWN not in roles and _has_results(roles)


def _is_wider_title(title: list[str], width: int, operation: Operation, is_comment: bool) -> bool:
    if len(title) > 2 * width + 2:  # more than two words for each column
        return False
    if not _has_results(_roles(title[len(operation.columns) :], operation)):
        return False
    return (len(title) == width + 1 and not is_comment) or _is_title(title, operation, is_comment)


def _roles(title: list[str], operation: Operation) -> list[Role]:
    return [meaning_of(cell, operation).role for cell in title]


def _has_results(roles: list[Role]) -> bool:
    return not {Role.ANSWER, Role.OUTPUT, Role.EXPECTED}.isdisjoint(roles)


def _names_the_inputs(title: list[str], operation: Operation) -> bool:
    return set(operation.columns) <= {cell.lower() for cell in title}


def is_text(cells: list[str], inputs: Collection[str], digits: int) -> bool:
    """Whether a line before the first row is a title or a banner. A damaged row must not be.

    A row has the `inputs`, the first of which takes `digits` hex digits.
    """
    words = [cell.lower() for cell in cells if cell]
    if not words or any(map(_NO_VALUE.fullmatch, cells[: len(inputs) + 1])):
        return False
    if set(inputs) <= set(words) and any(map(_is_word, words)):
        return True
    if digits > 1 and len(inputs) > 1 and words[:-1] == list(inputs) and words[-1].isalpha():
        return len(words[-1]) == 1  # a, b, c
    if has_numbers(words, len(inputs) + 1, inputs) or all(
        map(UNKNOWN_BITS.fullmatch, set(words) - {"z"})
    ):
        return words in (["x", "z"], ["x", "u"])
    first, *rest = words
    all_hex = all(map(NUMBER.fullmatch, rest))
    if first in (*inputs, "a", "b", "c"):  # names that are also hex
        return not (all_hex or any(w[0].isdigit() or UNKNOWN_BITS.fullmatch(w) for w in rest))
    if first[0].isdigit() or NUMBER.fullmatch(first):
        return False
    if first[1:] and UNKNOWN_BITS.fullmatch(first):
        return False
    return not (all_hex and len(rest) in (len(inputs), len(inputs) + 1))


def has_numbers(cells: list[str], count: int, names: Collection[str] = ()) -> bool:
    """Whether that many in a row are numbers, and not just digits or names."""
    runs = groupby(
        len(cell) > 1 and bool(NUMBER.fullmatch(cell)) and cell not in names for cell in cells
    )
    return any(numeric and len(list(run)) >= count for numeric, run in runs)


def resembles(cells: list[str], row: list[str], names: Collection[str]) -> bool:
    """Whether a line that was taken for text has a cell like the one below it in a row."""
    return any(
        len(cell) == len(below) > 1
        and NUMBER.fullmatch(below)
        and cell.lower() not in names
        and (NUMBER.fullmatch(cell) or 2 * sum(map(str.isdigit, cell)) > len(cell))
        for cell, below in zip(cells, row, strict=False)
    )


def _is_word(cell: str) -> bool:
    word = cell.replace("_", "")
    return word.isalpha() and not (NUMBER.fullmatch(word) or UNKNOWN_BITS.fullmatch(word))
