"""The flags of `qfast bench`."""

import argparse

from .common import FORMAT_HELP, report_files


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer rows, and no peer that compiles")
    add("--threads", type=int, default=2, help="the targets are for 2, the default")
    add("--rows", default="", help="only those whose section or name has this text")
    add("--format", action="append", default=[], help=f"time only this: {FORMAT_HELP} (repeatable)")
    add("--device", choices=["cpu", "cuda"], help="only the rows of this device")
    add(
        "--compare",
        metavar="OLD.json",
        help="flag the rows whose ratio is worse than in this report",
    )
    add(
        "--tolerance", type=float, default=0.25, help="the share by which a ratio may worsen (0.25)"
    )
    report_files(parser)
