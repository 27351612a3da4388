"""The flags of `qfast report`."""

import argparse


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="what --json wrote")
    parser.add_argument("--html", metavar="FILE", help="write it as one self-contained page")
