"""Holds a subject's results against a model's.

qref is too slow to give them all. The kernels screen every result, and qref gives some of each
call's, both where the subject differs from the kernels and where it does not. Only qref can fail a
subject, and the screening counts only if qref never contradicts it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from qref import Float, Format
from qref._formats import check_choice

from ..subjects.subject import SubjectError
from .models import Mask, Model, aim_at, by_kernels, by_reference, differ
from .operands import Matrix, Operands, Pair
from .subject import Ask
from .suite import suite

KINDS = ("NaN", "sign of zero", "overflow", "subnormals", "other")

_PRODUCTS = 64  # that qref sums in each call, besides the suspects
_UNSCREENED_PRODUCTS = 1000  # the same, if the screening cannot be trusted
_LONGEST_UNSUSPECTED = 300
_LONGEST_REPEATED = 2000


class Call(NamedTuple):
    operands: Operands
    got: Matrix


class Fault(NamedTuple):
    """A result that qref says is wrong."""

    operands: Operands
    row: int
    column: int
    expected: float
    got: float


@dataclass
class Count:
    results: int = 0
    kinds: Counter[str] = field(default_factory=Counter)  # of mismatch, ignored ones too


def checked_kinds(ignore: Any) -> tuple[str, ...]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a list of kinds of mismatch, got {ignore!r:.60}")
    given = [ignore] if isinstance(ignore, str) else ignore
    return tuple(check_choice("kind of mismatch to ignore", kind, KINDS[:-1]) for kind in given)


@dataclass
class Trial:
    ask: Ask
    model: Model
    inputs: Pair
    random: Generator
    ignore: tuple[str, ...] = ()

    calls: list[Call] = field(default_factory=list)
    suspected: list[Call] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    screened: Count = field(default_factory=Count)
    defined: Count = field(default_factory=Count)  # by qref
    kernels_agree: bool = True  # with qref, wherever both were asked

    @property
    def count(self) -> Count:
        return self.screened if self.kernels_agree else self.defined

    @property
    def passed(self) -> bool:
        """With no fault, every mismatch is an ignored one. Those must be the fewer."""
        enough = 2 * self.count.kinds.total() < self.count.results
        confirmed = self.defined.kinds.total() < self.defined.results
        return enough and confirmed and not (self.faults or self.errors)

    def run(self, most_suspected: int | None = None) -> "Trial":
        """With `most_suspected`, a failure is only to be learnt from, and qref is not asked."""
        screenings = []
        for operands in suite(self.model, self.inputs, self.random):
            try:
                call = Call(operands, self.ask(operands))
            except SubjectError as error:
                self.errors.append(str(error))
                break
            screened = by_kernels(self.model, operands)
            suspects = self._wrong(call, screened, self.screened)
            screenings.append((call, screened, suspects))
            self.calls.append(call)
            self.suspected += [call] * bool(suspects.any())
            if len(self.suspected) == most_suspected:
                break
        if most_suspected and self.suspected:
            return self
        for screening in screenings:
            self._define(*screening, _PRODUCTS)
        if not self.kernels_agree:
            self.defined, self.faults = Count(), []
            for screening in screenings:
                self._define(*screening, _UNSCREENED_PRODUCTS)
        return self

    def suspects(self, call: Call) -> Mask:
        return self._wrong(call, by_kernels(self.model, call.operands), Count())

    def confirmed(self, call: Call, row: int, column: int) -> Fault | None:
        return next(iter(self._faults(call, [row], [column], Count())[1]), None)

    def _define(self, call: Call, screened: Matrix, suspects: Mask, products: int) -> None:
        m, length, n = call.operands.shape
        cost = max(length, getattr(self.model, "block", 1) / 2)  # qref fills a short block
        side = max(int((products / cost) ** 0.5), int(length <= _LONGEST_UNSUSPECTED))
        # The last row and column are in every edge tile.
        rows, columns = ([*self._some(size - 1, side - 1), size - 1][:side] for size in (m, n))
        grids = [(rows, columns)] * bool(side)
        # A very long sum takes qref seconds, and adds nothing once a shorter one is wrong.
        places = np.argwhere(suspects & (length <= _LONGEST_REPEATED or not self.faults))
        for row, column in places[self._some(len(places), 1 + (length < 10))].tolist():
            if not (row in rows and column in columns):
                grids.append(([row], [column]))
        for rows, columns in grids:
            expected, faults = self._faults(call, rows, columns, self.defined)
            self.kernels_agree &= not differ(expected, screened[np.ix_(rows, columns)]).any()
            self.faults += faults

    def _some(self, count: int, wanted: int) -> list[int]:
        chosen: list[int] = self.random.permutation(count)[: max(wanted, 0)].tolist()
        return chosen

    def _faults(
        self, call: Call, rows: list[int], columns: list[int], count: Count
    ) -> tuple[Matrix, list[Fault]]:
        expected = by_reference(self.model, call.operands, rows, columns)
        part = Call(call.operands.part(rows, columns), call.got[np.ix_(rows, columns)])
        return expected, [
            Fault(call.operands, rows[i], columns[j], expected[i, j].item(), part.got[i, j].item())
            for i, j in np.argwhere(self._wrong(part, expected, count)).tolist()
        ]

    def _wrong(self, call: Call, expected: Matrix, count: Count) -> Mask:
        """Where the subject differs in a way that is not ignored. It adds to `count`."""
        count.results += expected.size
        wrong = differ(expected, call.got)
        if wrong.any():
            kinds = self._kinds(call, expected)
            count.kinds.update(dict(zip(KINDS, np.bincount(kinds[wrong]).tolist(), strict=False)))
            wrong &= ~np.isin(kinds, list(map(KINDS.index, self.ignore)))
        return wrong

    def _kinds(self, call: Call, expected: Matrix) -> NDArray[np.int64]:
        """For each result, the first of KINDS that would describe a mismatch."""
        (a, b, c), got = call
        formats = aim_at(self.model, self.inputs).formats
        top = np.float64(min(max(fmt.max, -fmt.min) for fmt in formats))
        tiny = np.logical_or.outer(
            _subnormal(a, self.inputs[0]).any(1), _subnormal(b, self.inputs[1]).any(0)
        )
        for x in (c, expected, got):
            tiny = tiny | np.logical_or.reduce([_subnormal(x, fmt) for fmt in formats])
        # Nothing excuses NaN or infinity where no order of summing nears the end of the range.
        with np.errstate(invalid="ignore"):
            bound = np.einsum("ik,kj->ij", np.abs(a), np.abs(b), dtype=np.float64) + np.abs(c)
        extreme = ~(np.maximum(bound, np.abs(expected)) < top / 2)
        tiny &= np.abs(got) < top
        tests = [
            extreme & (np.isnan(expected) | np.isnan(got)),
            expected == got,
            extreme & (np.maximum(np.abs(expected), np.abs(got)) >= top),
            tiny,
        ]
        return np.select(tests, list(range(len(tests))), len(tests))


def _subnormal(x: Matrix, fmt: Format) -> Mask:
    limit = np.float64(fmt.smallest_normal if isinstance(fmt, Float) else 0)
    found: Mask = (x != 0) & (np.abs(x) < limit)
    return found
