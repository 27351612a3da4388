"""The commands and their flags."""

import argparse
from typing import Any, NoReturn

from .._version import __version__
from .terminal import UsageError

_FORMAT_HELP = "a name, text such as 'posit(9,1)', or file.py:NAME"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`")

    def _print_message(self, message: str, file: Any = None) -> None:
        # argparse ignores a failed write, so `--help` to a full disk would seem to succeed.
        print(message, end="", file=file, flush=True)


def new_parser() -> _Parser:
    parser = _Parser(
        prog="qfast", description="Exact low-precision arithmetic.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"qfast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _conformance_flags(
        command("conformance", "check kernels against qref, and qref against oracles")
    )
    _vectors_flags(command("vectors", "write test vectors for a device"))
    _verify_flags(command("verify", "check a device's answers to test vectors"))
    _bench_flags(command("bench", "time the kernels beside a copy and each installed peer"))

    report = command("report", "print a stored JSON report, or make its page")
    report.add_argument("file", help="what --json wrote")
    report.add_argument("--html", metavar="FILE", help="write it as one self-contained page")

    show = command("show", "print a format's limits and values, or list the names")
    show.add_argument("format", nargs="?", help=_FORMAT_HELP)
    show.add_argument(
        "--plot", metavar="FILE", help="plot its values and error: .png, .svg or .pdf"
    )

    command("info", "print versions, backends and threads")
    return parser


def _report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the report as versioned JSON")
    parser.add_argument("--html", metavar="FILE", help="write it as one self-contained page")


def _conformance_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    levels = "1: each format's edges. 2: a sweep of parameters too. 3: all 2^32 float32 inputs"
    add("--level", type=int, choices=[1, 2, 3], default=1, help=levels)
    for flag, summary in (
        ("--format", _FORMAT_HELP),
        ("--rounding", "a rounding mode"),
        ("--backend", "a backend. If any backend or oracle is named, no other runs"),
        ("--oracle", "softposit, gfloat, ml_dtypes, en_dtypes, mpfr, torch or torchao"),
    ):
        add(flag, action="append", default=[], help=f"{summary} (repeatable)")
    add("--device", help="where a subject, or the portable and CUDA backends, run, as 'mps'")
    add("--overflow", help="one overflow rule")
    add("--seed", type=int, default=0, help="chooses the sampled cases")
    add("--shard", default="1/1", metavar="I/N", help="run part I of N, counting from 1")
    add("--restart", action="store_true", help="discard the work of an interrupted run")
    add(
        "--subject", metavar="MODULE:FUNCTION", help="judge this quantizer, for one format and mode"
    )
    add("--random-bits", type=int, metavar="N", help="the width of a subject's noise (32)")
    add("--timeout", type=float, metavar="SECONDS", help="the limit on a call of a subject (30)")
    _report_flags(parser)


def _operation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help="convert (the default), add, sub, mul, div, sqrt, fma, dot, exp, log or tanh")
    add("--rounding", help="a rounding mode (nearest_even)")
    add("--overflow", help="an overflow rule (standard)")
    add(
        "--input",
        metavar="FORMAT",
        help="of the operands: float32 for convert, or else the result's",
    )
    add("--random-bits", type=int, metavar="N", help="the width of a stochastic mode's noise (32)")
    add("--length", type=int, metavar="N", help="the products in a dot (4)")


def _vectors_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", help=f"of the result: {_FORMAT_HELP}")
    _operation_flags(parser)
    add(
        "--count",
        type=int,
        metavar="N",
        help="how many. By default all the edges, or all the inputs",
    )
    add("--seed", type=int, default=0, help="chooses the sampled cases")
    add("--csv", action="store_true", help="CSV, and not hex for $readmemh")
    add("-o", "--output", metavar="FILE", help="instead of stdout. A name in .csv implies --csv")


def _verify_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="rows of operands, noise if any, and the device's answer. - for stdin")
    add("--format", help="of the result. The flags stand in for a header")
    _operation_flags(parser)
    add("--count", type=int, metavar="N", help="fail unless there are this many rows")


def _bench_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer rows, and no peer that compiles")
    add("--threads", type=int, default=2, help="the targets are for 2, the default")
    add("--rows", default="", help="only those whose section or name has this text")
    add(
        "--format", action="append", default=[], help=f"time only this: {_FORMAT_HELP} (repeatable)"
    )
    add("--device", choices=["cpu", "cuda"], help="only the rows of this device")
    add(
        "--compare",
        metavar="OLD.json",
        help="flag the rows whose ratio is worse than in this report",
    )
    add(
        "--tolerance", type=float, default=0.25, help="the share by which a ratio may worsen (0.25)"
    )
    _report_flags(parser)
