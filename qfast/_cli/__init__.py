"""The `qfast` command.

Exit status: 0 passed, 1 mismatch, 2 bad usage, bad input or a fault of the machine, such as a full
disk. A script may take 1 for a verdict, so nothing else may give it.
"""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from qref._formats import split_pair

from . import format_files
from .flags import new_parser as _parser
from .terminal import UsageError, checking_usage, note

# Imported only when run: conformance and bench import this package, and are slow to load.
_COMMANDS = {
    "conformance": "qfast.conformance.command",
    "check-matmul": "qfast.conformance.products.command",
    "identify": "qfast.conformance.products.command",
    "vectors": "qfast.conformance.vectors.generate",
    "verify": "qfast.conformance.vectors.verify",
    "bench": "qfast.bench.command",
    "report": "qfast._cli.reports.command",
    "show": "qfast._cli.show",
    "info": "qfast._cli.info",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        _read_format_files(arguments)
        status: int = importlib.import_module(_COMMANDS[arguments.command]).main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, as `head` does
        return _stop(141)
    except (UsageError, OSError) as error:
        return _stop(2, f"error: {error}")
    except KeyboardInterrupt:
        return _stop(130, "interrupted")
    except Exception as error:
        if not format_files.is_from_a_file(error):
            raise
        return _stop(2, f"error: a format file raised {format_files.described(error)}")
    return status


def _read_format_files(arguments: Namespace) -> None:
    """Each command then sees format text in place of `file.py:NAME`."""
    for flag, given in vars(arguments).items():
        if flag == "format" and isinstance(given, list):
            vars(arguments)[flag] = list(map(format_files.as_text, given))
        elif flag in ("format", "addend", "accumulator") and given is not None:
            vars(arguments)[flag] = format_files.as_text(given)
        elif flag == "input" and given is not None:
            with checking_usage():
                vars(arguments)[flag] = ",".join(map(format_files.as_text, split_pair(given)))


def _stop(status: int, message: str = "") -> int:
    """Ends a command early. The status holds even if stdout or stderr cannot be written."""
    _flush_or_drop(sys.stdout)
    if message:
        with suppress(OSError):
            note(message)
    _flush_or_drop(sys.stderr)
    return status


def _flush_or_drop(stream: TextIO) -> None:
    try:
        stream.flush()
    except OSError:
        # Python flushes again as it exits, and would then print the error and exit with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
