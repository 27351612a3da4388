"""Whether the rows are the ones that were asked for."""

import math
from collections.abc import Iterator

import numpy as np

from qfast._cli.terminal import UsageError
from qref import ListedFormat

from ..codes import Codes
from ..operation import Operation
from .table import Reading, Settings, Table

# Old files from `qfast vectors` repeat up to 70% of their rows. But every eighth row is drawn from
# all inputs, so they have no run of repeats this long until most inputs have been used.
_LONGEST_RUN = 256
_LOOKAHEAD = 1024


class Repeats:
    """Notices rows that are repeated to make up a count, in memory of a fixed size."""

    def __init__(self, operation: Operation, count: int) -> None:
        # A slot for each hash. It is emptied when a quarter full, so a new row seldom looks old.
        self._seen = np.zeros(1 << min(max((256 * count).bit_length(), 20), 24), bool)
        self._longest = min(_LONGEST_RUN, -(-count // 2))
        self._plenty = _inputs_with_results(operation) // 2
        self._new = self._filled = self._run = self._run_start = self._echoes = self._rows = 0
        self._last = -1
        self._long_run: int | None = None

    def add(self, lines: list[int], given: Codes) -> None:
        slots = (_hashes(given) % np.uint64(len(self._seen))).astype(np.int64)
        new = np.zeros(len(slots), bool)
        new[np.unique(slots, return_index=True)[1]] = True
        new &= ~self._seen[slots]
        self._seen[slots] = True
        self._note_runs(lines, np.flatnonzero(new))
        self._echoes += int((np.diff(slots, prepend=self._last) == 0).sum())
        self._last, self._rows = int(slots[-1]), self._rows + len(slots)
        self._new += int(new.sum())
        self._filled += int(new.sum())
        if 4 * self._filled > len(self._seen):
            self._seen[:], self._filled = False, 0

    def _note_runs(self, lines: list[int], new: np.ndarray) -> None:
        starts = np.concatenate([[-self._run], new + 1])
        lengths = np.append(new, len(lines)) - starts
        long = starts[lengths >= self._longest]
        if len(long) and self._long_run is None:
            self._long_run = lines[long[0]] if long[0] >= 0 else self._run_start
        if 0 <= starts[-1] < len(lines):
            self._run_start = lines[starts[-1]]
        self._run = int(lengths[-1])

    def fault(self) -> str | None:
        if self._new > self._plenty:  # there were hardly any other rows to be had
            return None
        if self._long_run is not None:
            return f"from line {self._long_run}, {self._longest:,} rows or more repeat earlier ones"
        if 2 * self._echoes >= self._rows:
            return f"{self._echoes:,} of the {self._rows:,} rows repeat the row before"
        return None


def _inputs_with_results(operation: Operation) -> int:
    """About how many: it leaves out the noise, and a NaN that has no code."""
    counts = [
        len(fmt.values()) if isinstance(fmt, ListedFormat) else 1 << fmt.bits
        for fmt in operation.operand_formats.values()
    ]
    drops_negatives = operation.op in ("sqrt", "log") and not operation.format.has_nan
    return math.prod(counts) >> drops_negatives


def _hashes(given: Codes) -> Codes:
    hashes = np.zeros(len(given), np.uint64)
    for column in given.T:
        hashes += column
        for _ in range(2):  # a product mixes bits upward only, and the shift brings them down
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
    return hashes


class Vectors:
    """The file of `--against`, read in step with the answers."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._rows = name, 0
        self._table = Table(name, settings, Reading(inputs_only=True))
        self._batches = self._read(settings)
        self._lines, self._given = next(self._batches)
        self._before = self._given[:0]  # the last row that was taken
        self._difference: str | None = None

    def _read(self, settings: Settings) -> Iterator[tuple[list[int], Codes]]:
        try:
            places = self._table.open().inputs
            for rows in self._table.batches():
                self._rows += len(rows.lines)
                yield rows.lines, rows.codes(places, settings.operation.columns, 16)
            if self._rows < self._table.announced:
                raise ValueError(
                    f"its header announces {self._table.announced:,} rows, "
                    f"and it has {self._rows:,}"
                )
        except ValueError as error:
            raise UsageError(f"{self.name}, {error}") from None

    def peek(self, count: int) -> tuple[list[int], Codes]:
        """The next rows' lines and inputs. There are fewer at the end of the file."""
        while len(self._lines) < count and (batch := next(self._batches, None)):
            self._lines, self._given = self._lines + batch[0], np.vstack([self._given, batch[1]])
        return self._lines[:count], self._given[:count]

    def advance(self, lines: list[int], given: Codes) -> None:
        """Past the rows that stand for `lines`, which should have the inputs in `given`."""
        own_lines, own = self.peek(len(lines) + _LOOKAHEAD)
        shared = min(len(own), len(given))
        differing = np.flatnonzero((own[:shared] != given[:shared]).any(axis=1))
        if self._difference is None and len(differing):
            row = int(differing[0])
            before = own[row - 1 : row] if row else self._before
            if _holds(before, given[row]):
                how = "repeats the row before"
            elif _holds(own[row:], given[row]) and not _holds(given[row:][:_LOOKAHEAD], own[row]):
                how = "comes after a missing row"
            elif _holds(own, given[row]):
                how = "is out of order"
            else:
                how = "has other inputs"
            self._difference = (
                f"line {lines[row]} {how}: it should have the inputs of {self.name}, "
                f"line {own_lines[row]}"
            )
        self._before = own[:shared][-1:]
        self._lines, self._given = self._lines[len(lines) :], self._given[len(lines) :]

    def fault(self, rows: int, wanted: int | None) -> str | None:
        """Once all `rows` answers are read. With `wanted`, those of the first rows are enough."""
        for _ in self._batches:
            pass
        if self._difference is None and (rows > self._rows or (rows < self._rows and not wanted)):
            return f"there are {rows:,} rows, and {self.name} has {self._rows:,}"
        return self._difference


def _holds(rows: Codes, row: Codes) -> bool:
    return bool((rows == row).all(axis=1).any())
