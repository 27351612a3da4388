"""The `qfast` command. Exit status: 0 passed, 1 mismatch, 2 bad usage or input."""

import importlib
import os
import sys
from collections.abc import Sequence

from .flags import new_parser as _parser
from .terminal import UsageError

# Loaded on use, since conformance and bench build on the library.
_COMMANDS = {
    "conformance": "qfast.conformance.command",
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
