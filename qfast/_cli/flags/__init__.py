"""The commands and their flags."""

import argparse
from typing import Any, NoReturn

from ..._version import __version__
from ..terminal import UsageError
from . import bench, conformance, products, report, vectors, verify
from .common import FORMAT_HELP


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

    conformance.add_to(
        command("conformance", "check kernels against qref, and qref against oracles")
    )
    products.add_check_to(
        command("check-matmul", "check someone's a @ b + c against an accumulator")
    )
    products.add_identify_to(command("identify", "find the accumulator of someone's a @ b + c"))
    vectors.add_to(command("vectors", "write test vectors for a device"))
    verify.add_to(command("verify", "check a device's answers to test vectors"))
    bench.add_to(command("bench", "time the kernels beside a copy and each installed peer"))

    report.add_to(command("report", "print a stored JSON report, make its page, or merge shards"))

    show = command("show", "print a format's limits and values, or list the names")
    show.add_argument("format", nargs="?", help=FORMAT_HELP)
    show.add_argument(
        "--plot", metavar="FILE", help="plot its values and error: .png, .svg or .pdf"
    )

    command("info", "print versions, backends and threads")
    return parser
