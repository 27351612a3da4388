"""The flags of `qfast report`."""

import argparse


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="what --json wrote. Several shards are merged")
    add("--json", metavar="FILE", help="write the merged report. Even one file must be a whole run")
    add("--html", metavar="FILE", help="write it as one self-contained page")
