"""`qfast vectors`."""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from typing import IO

import numpy as np

from qfast._cli.files import check_outputs, naming_temporary_folder, replacing
from qfast._cli.terminal import UsageError, checking_usage
from qref._formats import check_int, check_seed

from .header import header
from .operation import Operation, flagged_settings
from .stimuli import vectors

# Hours of work and gigabytes of temporary file, before the first row is written.
MOST_ROWS = 100_000_000


def main(arguments: Namespace) -> int:
    path = arguments.output
    check_outputs(output=path)
    with checking_usage():
        operation = Operation.of(flagged_settings(vars(arguments)))
        wanted = (
            None if arguments.count is None else check_int("--count", arguments.count, 1, MOST_ROWS)
        )
        check_seed(arguments.seed, 0)
    titles = zip(operation.expected_titles, operation.outputs.values(), strict=True)
    columns = operation.columns | dict(titles)
    is_csv = arguments.csv or (path or "").lower().endswith(".csv")
    # Without the prefix, a spreadsheet would take 1e5 or 0010 for a decimal number.
    comment, separator, prefix = ("#", ",", "0x") if is_csv else ("//", " ", "")
    pattern = separator.join(f"{prefix}{{:0{-(-bits // 4)}x}}" for bits in columns.values()) + "\n"

    # The header comes first and counts the rows, so they wait in a temporary file.
    with np.errstate(all="ignore"), checking_usage():
        batches = vectors(operation, wanted, arguments.seed)
        rows, count = _spooled(pattern.format(*row) for batch in batches for row in batch.tolist())
    with rows:
        if not count:
            raise UsageError(f"every result of this {operation.op} is a NaN, which has no code")
        with nullcontext(sys.stdout) if path is None else replacing(path) as file:
            file.write(f"{comment} {header(operation, count)}\n")
            file.write(f"{'' if is_csv else '// '}{separator.join(columns)}\n")
            shutil.copyfileobj(rows, file)
    return 0


def _spooled(lines: Iterable[str]) -> tuple[IO[str], int]:
    """An open temporary file that holds the lines, ready to be read, and their number."""
    with naming_temporary_folder(), ExitStack() as on_failure:
        file, count = on_failure.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")), 0
        for line in lines:
            file.write(line)
            count += 1
        file.seek(0)
        on_failure.pop_all()
    return file, count
