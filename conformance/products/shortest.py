"""Cuts a wrong result down to the shortest dot product that still differs."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..subjects.subject import SubjectError
from .models import aim_at, row_of_amax
from .operands import Operands, hard, padded, values_of
from .suite import shape_for
from .trial import Call, Fault, Trial

_MOST_CALLS = 400  # for one fault, since a call of the subject may be slow


def shortest(trial: Trial) -> Fault:
    """The result of a search, so a shorter one may exist. qref confirms it."""
    best = min(trial.faults, key=lambda fault: fault.operands.shape[1])
    if not trial.kernels_agree:  # they guide the search
        return best
    with suppress(SubjectError):  # what was found so far stands
        best = _Shrinking(trial, best).finish()
        # Deleting terms moves the others, so it can stall short of a boundary. New sums do not.
        aim = aim_at(trial.model, trial.inputs)
        agrees, fresh = 0, None
        length = best.operands.shape[1] // aim.granule
        while length - agrees > 1:
            middle = (agrees + length) // 2
            if (found := _search(trial, middle * aim.granule)) is None:
                agrees = middle
            else:
                length, fresh = middle, found
        if fresh is not None:
            best = _Shrinking(trial, fresh).finish()
    return best


def _search(trial: Trial, length: int) -> Fault | None:
    aim = aim_at(trial.model, trial.inputs)
    for level in aim.inside() * 2 + aim.ends()[: 4 * (length < 100)]:
        operands = hard(trial.random, aim, shape_for(length), level)
        call = Call(operands, trial.ask(operands))
        places = np.argwhere(trial.suspects(call)).tolist()
        if places and (fault := trial.confirmed(call, *places[0])) is not None:
            return fault
    return None


class _Shrinking:
    def __init__(self, trial: Trial, fault: Fault) -> None:
        self._trial, self._fault, self._calls = trial, fault, 0
        self._operands, self._row, self._column = fault[:3]
        self._granule = aim_at(trial.model, trial.inputs).granule
        self._last: Call | None = None

    def finish(self) -> Fault:
        self._drop_other_elements()
        self._drop_terms(delete=True)
        self._drop_terms(delete=False)
        self._drop_terms(delete=True)
        self._simplify()
        if self._last is None:
            return self._fault
        return self._trial.confirmed(self._last, self._row, self._column) or self._fault

    def _keeps(self, operands: Operands, place: tuple[int, int] | None = None) -> bool:
        """Moves to these operands, if the result still differs with them."""
        row, column = place or (self._row, self._column)
        if self._calls >= _MOST_CALLS:
            return False
        self._calls += 1
        call = Call(operands, self._trial.ask(operands))
        if not self._trial.suspects(call)[row, column]:
            return False
        self._operands, self._row, self._column, self._last = operands, row, column, call
        return True

    def _drop_other_elements(self) -> None:
        """A fault of a tile needs its place in the matrix, and a tensor scale its amax."""
        whole, i, j = self._operands, self._row, self._column
        m, _, n = whole.shape
        for rows, columns in (
            ([i], [j]),
            ([i, row_of_amax(whole.a)], [j, row_of_amax(whole.b.T)]),
            ([i], list(range(n))),
            (list(range(m)), [j]),
        ):
            if len(rows) * len(columns) < m * n and self._keeps(
                whole.part(rows, columns), (rows.index(i), columns.index(j))
            ):
                return

    def _drop_terms(self, delete: bool) -> None:
        """Runs of terms, from long to short, are deleted or else made zero."""
        least = self._granule if delete else 1
        size = least << (self._operands.shape[1] // least).bit_length()
        while (size := size // 2) >= least:
            for start in reversed(range(0, self._operands.shape[1], size)):
                a, b, c = self._operands
                run = slice(start, start + size)
                if delete:
                    a, b = np.delete(a, run, 1), np.delete(b, run, 0)
                    if a.size:
                        self._keeps(padded(Operands(a, b, c), self._granule))
                elif a[self._row, run].any() or b[run, self._column].any():
                    a, b = a.copy(), b.copy()
                    a[self._row, run] = b[run, self._column] = 0
                    self._keeps(Operands(a, b, c))

    def _simplify(self) -> None:
        """c becomes zero, and other numbers powers of two, where the result still differs."""
        for which, place in list(self._places()):
            x = self._operands[which][place]
            if np.isfinite(x) and x:
                power = np.ldexp(np.sign(x), np.frexp(x)[1] - 1)
                for simpler in [0.0] * (which == 2) + [power] * bool(power != x):
                    parts = [each.copy() for each in self._operands]
                    parts[which][place] = simpler
                    if self._takes(which, simpler) and self._keeps(Operands(*parts)):
                        break

    def _takes(self, which: int, x: float) -> bool:
        return which == 2 or bool(values_of(np.array([x]), self._trial.inputs[which])[0] == x)

    def _places(self) -> Iterator[tuple[int, tuple[int, int]]]:
        yield 2, (self._row, self._column)
        for k in np.flatnonzero(self._operands.a[self._row])[:8].tolist():
            yield 0, (self._row, k)
            yield 1, (k, self._column)
