"""The `qfast` command. Exit status: 0 passed, 1 mismatch, 2 bad usage or input."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import __version__
from ._terminal import UsageError

# Loaded on use, since conformance and bench build on the library.
_COMMANDS = {
    "conformance": "qfast.conformance.command",
    "bench": "qfast.bench.command",
    "show": "qfast._show",
    "info": "qfast._info",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`")


def _parser() -> _Parser:
    parser = _Parser(
        prog="qfast", description="Exact low-precision arithmetic.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"qfast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    conformance = command("conformance", "check qref against oracles, and the kernels against qref")
    conformance.add_argument("--level", type=int, choices=[1], default=1, help="how deep to go")
    for flag, summary in (
        ("--format", "a name, or text such as 'posit(9,1)'"),
        ("--rounding", "a rounding mode"),
        ("--backend", "a backend. If any backend or oracle is named, no other runs"),
        ("--oracle", "softposit, gfloat, ml_dtypes, mpfr, torch or torchao"),
    ):
        conformance.add_argument(flag, action="append", default=[], help=f"{summary} (repeatable)")
    conformance.add_argument("--device", help="where the portable and CUDA backends run, as 'mps'")
    conformance.add_argument("--overflow", help="one overflow rule")
    conformance.add_argument("--seed", type=int, default=0, help="chooses the sampled cases")

    bench = command("bench", "time the kernels beside a copy and each installed peer")
    bench.add_argument("--quick", action="store_true", help="fewer rows, and no peer that compiles")
    bench.add_argument("--threads", type=int, default=2, help="the targets are for 2, the default")
    bench.add_argument("--rows", default="", help="only those whose section or name has this text")
    bench.add_argument("--device", choices=["cpu", "cuda"], help="only the rows of this device")

    show = command("show", "print a format's limits and values, or list the names")
    show.add_argument("format", nargs="?", help="a name, or text such as 'float(4,3)'")

    command("info", "print versions, backends and threads")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        status: int = importlib.import_module(_COMMANDS[arguments.command]).main(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print("qfast: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("qfast: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
