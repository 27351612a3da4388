"""What several commands share."""

import argparse

FORMAT_HELP = "a name, text such as 'posit(9,1)', or file.py:NAME"


def report_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the report as versioned JSON")
    parser.add_argument("--html", metavar="FILE", help="write it as one self-contained page")
