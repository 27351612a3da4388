"""What level 3's two sweeps share: their tasks, and the counting of results that differ."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qref import Format
from qref._formats import display_name

from ..expected.results import KEPT_MISMATCHES, Tally
from ..subjects.grading import Mask, Question, grade
from ..subjects.subject import Results
from ..subjects.terms import Terms


class Piece(NamedTuple):
    """A task of level 3: a range of bit patterns, in one setting.

    They are those of the inputs, or in a scaled format those of the blocks' amax.
    """

    fmt: Format
    rounding: str
    overflow: str
    begin: int
    end: int
    more_roundings: tuple[str, ...] = ()  # in a scaled format, whose blocks are slow to build

    def __str__(self) -> str:
        return display_name(self.fmt) + f" {self.rounding}" * (not self.more_roundings)


def record_differences(
    piece: Piece,
    differs: Mask,
    question_at: Callable[[NDArray[np.intp]], Question],
    results: Results,
    terms: Terms,
    tally: Tally,
) -> None:
    """`question_at` gives qref's answers in full, for some of the inputs or of the blocks."""
    cell = tally.cell(piece.fmt, piece.rounding)
    wants_example = len(cell.first) < KEPT_MISMATCHES
    if terms.is_strict:
        cell.mismatches += int(np.count_nonzero(differs))
        if not wants_example:
            return
    rows = np.flatnonzero(differs.any(1) if differs.ndim > 1 else differs)
    rows = rows[:1] if terms.is_strict else rows
    graded = grade(question_at(rows), results.rows(rows), terms)
    if not terms.is_strict:
        graded.record(tally)
    if wants_example and graded.wrong.any():
        cell.first.append(graded.mismatch(int(graded.wrong.argmax())))
