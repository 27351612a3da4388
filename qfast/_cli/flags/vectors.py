"""The flags of `qfast vectors`."""

import argparse

from .common import FORMAT_HELP


def operation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help="convert (the default), add, sub, mul, div, sqrt, fma, dot, exp, log or tanh")
    add("--rounding", help="a rounding mode (nearest_even)")
    add("--overflow", help="an overflow rule (standard)")
    add(
        "--input",
        metavar="A[,B]",
        help="the operands' format, or a's and b's: float32 for convert, or else the result's",
    )
    add("--random-bits", type=int, metavar="N", help="the width of a stochastic mode's noise (32)")
    add("--length", type=int, metavar="N", help="the products in a dot (4), or a block's elements")
    add("--addend", metavar="FORMAT", help="of c, in fma or dot. A dot has no c without it")
    add(
        "--accumulator",
        metavar="TEXT",
        help="how a dot sums: a format, 'accumulator(float32,chunk=4)' or 'tensor_core(h100,e4m3)'",
    )
    add("--flags", action="store_true", default=None, help="IEEE exception flags follow the result")
    add("--tininess", help="underflow is detected before or after rounding (after)")


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", help=f"of the result: {FORMAT_HELP}")
    operation_flags(parser)
    add(
        "--count",
        type=int,
        metavar="N",
        help="how many. By default all the edges, or all the inputs",
    )
    add("--seed", type=int, default=0, help="chooses the sampled cases")
    add("--csv", action="store_true", help="CSV, and not hex for $readmemh")
    add("-o", "--output", metavar="FILE", help="instead of stdout. A name in .csv implies --csv")
