"""Reads cells as codes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat

import numpy as np

from qref._core.checks import quote

from ..codes import Codes
from .lines import BadLineError

RADIX_NAMES = {2: "binary", 8: "octal", 10: "decimal", 16: "hex"}
_RADIX_OF_LETTER = {"b": 2, "o": 8, "d": 10, "h": 16}
_MOST_DIGITS = 200

_PREFIX = r"(?:(0x)|[0-9]*+'s?([bodh]))?"
NUMBER = re.compile(rf"(-?){_PREFIX}([0-9a-f][0-9a-f_]*+)", re.IGNORECASE | re.ASCII)
# Verilog's x and z, and VHDL's U.
UNKNOWN_BITS = re.compile(rf"{_PREFIX}[0-9a-f_]*+[xzu][0-9a-fxzu_]*+", re.IGNORECASE | re.ASCII)
# Cells of only these characters mean the same to int() as to NUMBER. A sign or a space would not.
_SIMPLE = re.compile("[0-9a-fA-FxX]*")


def codes_in(cells: Sequence[str], name: str, bits: int, radix: int, lines: Sequence[int]) -> Codes:
    """One column. `lines` has the number of each cell's line."""
    if _SIMPLE.fullmatch("".join(cells)):
        with suppress(ValueError, OverflowError):
            codes = np.fromiter(map(int, cells, repeat(radix)), np.uint64, len(cells))
            if not int(codes.max()) >> bits:
                return codes
    read = []
    for cell, line in zip(cells, lines, strict=True):
        try:
            read.append(_code_in(cell, bits, radix))
        except ValueError as error:
            cause = f"{name} is {quote(cell)}, which {error}" if cell else f"{name} is empty"
            raise BadLineError(line, cause) from None
    return np.array(read, np.uint64)


def _code_in(cell: str, bits: int, radix: int) -> int:
    match = NUMBER.fullmatch(cell)
    if not match:
        unknown = UNKNOWN_BITS.fullmatch(cell) and cell.lower() != "0x"
        raise ValueError("has unknown bits, x or z" if unknown else _not_a_number(radix))
    minus, hex_prefix, letter, digits = match.groups()
    if hex_prefix or letter:
        radix = _RADIX_OF_LETTER[(letter or "h").lower()]
    digits = digits.replace("_", "")
    if len(digits.lstrip("0")) > _MOST_DIGITS:
        raise ValueError(f"does not fit in {bits} bits")
    try:
        value = int(digits[-_MOST_DIGITS:], radix)
    except ValueError:
        raise ValueError(_not_a_number(radix)) from None
    # %d prints a signed register's two's complement as a negative number, but never as -0.
    if minus and (radix != 10 or not value):
        raise ValueError(_not_a_number(radix))
    if value > (1 << bits - 1 if minus else (1 << bits) - 1):
        raise ValueError(f"does not fit in {bits} bits")
    return (1 << bits) - value if minus else value


def _not_a_number(radix: int) -> str:
    return f"is not {'an' if radix == 8 else 'a'} {RADIX_NAMES[radix]} number"
