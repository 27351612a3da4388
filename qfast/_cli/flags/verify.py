"""The flags of `qfast verify`."""

import argparse

from .vectors import operation_flags

_RADIXES = {"bin": 2, "binary": 2, "oct": 8, "octal": 8, "dec": 10, "decimal": 10, "hex": 16}


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="rows of operands, noise if any, and the device's answer. - for stdin")
    add(
        "--against",
        metavar="VECTORS",
        help="the device's input. FILE must have its rows in order, or only their answers",
    )
    add("--format", help="of the result. The flags stand in for a header")
    operation_flags(parser)
    add("--count", type=int, metavar="N", help="fail unless there are this many rows")
    add("--columns", metavar="NAMES", help="in order, as in _,a,b,expected,answer. _ skips one")
    add(
        "--layout",
        choices=("testfloat", "memh", "modelsim"),
        help="operands, result and flags; words as from $writememh; or lines that start with '# '",
    )
    add("--radix", type=_radix, metavar="R", help="of numbers with no prefix: 2, 8, 10 or 16 (16)")
    add("--ulp", type=int, metavar="N", help="accept results up to N steps from the right one")


def _radix(text: str) -> int:
    radixes = _RADIXES | {str(radix): radix for radix in _RADIXES.values()}
    if text.lower() not in radixes:
        raise argparse.ArgumentTypeError("choose from 2, 8, 10 and 16")
    return radixes[text.lower()]
