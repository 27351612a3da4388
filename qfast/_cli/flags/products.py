"""The flags of `qfast check-matmul` and `qfast identify`."""

import argparse


def add_check_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_subject_to(parser)
    text = "what it should sum as, as 'tensor_core(h100,e4m3)' or 'accumulator(float16,chunk=64)'"
    add("--accumulator", required=True, metavar="TEXT", help=text)
    add("--input", metavar="A,B", help="the operands' formats, if the accumulator names none")
    ignore = "a kind of mismatch, as 'sign of zero', that counts as not checked (repeatable)"
    add("--ignore", action="append", default=[], metavar="KIND", help=ignore)


def add_identify_to(parser: argparse.ArgumentParser) -> None:
    _add_subject_to(parser)
    formats = "the format of the operands, or of each"
    parser.add_argument("--input", required=True, metavar="A,B", help=formats)


def _add_subject_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    subject = "takes float32 a, b and c, and gives a @ b + c. Also FILE.py:FUNCTION, LIB.so:SYMBOL"
    add("--subject", required=True, metavar="MODULE:FUNCTION", help=subject)
    add("--array", default="torch", metavar="LIBRARY", help="what it takes: torch or numpy")
    add("--device", default="cpu", help="where its operands are put, as 'cuda'")
    add("--seed", type=int, default=0, help="chooses the operands")
    add("--timeout", type=float, default=30.0, metavar="SECONDS", help="the limit on a call (30)")
