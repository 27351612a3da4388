"""The flags of `qfast verify`."""

import argparse

from .vectors import operation_flags


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="rows of operands, noise if any, and the device's answer. - for stdin")
    add("--format", help="of the result. The flags stand in for a header")
    operation_flags(parser)
    add("--count", type=int, metavar="N", help="fail unless there are this many rows")
