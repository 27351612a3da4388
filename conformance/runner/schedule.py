"""Runs the checks, a task at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qref import Format
from qref._formats import display_name

from ..cases.direct import ask_qref
from ..cases.inputs import generator_for
from ..cases.levels import cases, pick, sweep_cases
from ..cases.selection import Selection
from ..cases.suite import ARITY, Case, Suite
from ..expected.intervals import Floats
from ..expected.results import Comparison, Tally
from ..oracles import Oracle
from ..oracles.known.differences import explain
from ..subjects.subject import Subject
from ..subjects.terms import Terms
from .arithmetic import Operate, brief_cases, operation_tasks, task_cases
from .batches import batched
from .exhaustive import exhaust, pieces
from .journal import Journal
from .pieces import Piece
from .workers import map_in_workers

# How many inputs of each case also go through `qref.quantize`, to audit the lookup tables.
_AUDITED = 2
_SWEPT_CODES = 64

Progress = Callable[[str, int, int], None]


class Visit(NamedTuple):
    """A task of levels 1 and 2: one format, with level 1's cases, or level 2's if `swept`."""

    fmt: Format
    swept: bool = False

    def __str__(self) -> str:
        return display_name(self.fmt)


@dataclass
class Schedule:
    """A run's tasks and their running totals.

    `tallies` has one for each oracle, then each subject, and last the audit, which checks the
    lookup tables of expected results against qref itself.
    """

    selection: Selection
    subjects: Sequence[Subject]
    oracles: Sequence[Oracle] = ()

    def __post_init__(self) -> None:
        self.tallies = [Tally("oracle", oracle.name, *oracle.status()) for oracle in self.oracles]
        self.tallies += [Tally(s.role, s.name, s.note, device=s.device) for s in self.subjects]
        self.tallies += [Tally("audit", "lookup tables")] if self.subjects else []
        self.tasks, self.done, self.resumed = self._tasks(), 0, 0

    def _tasks(self) -> Sequence[Visit | Operate | Piece]:
        selection, (index, count) = self.selection, self.selection.shard
        if selection.level == 3:
            return list(pieces(selection, self.subjects[0].terms if self.subjects else Terms()))
        formats = selection.oracle_formats() if self.oracles else selection.kernel_formats()
        visits: list[Visit | Operate] = [Visit(fmt) for fmt in formats]
        if selection.level == 2:
            visits += [Visit(fmt, swept=True) for fmt in selection.swept_formats()]
            visits += operation_tasks(selection) if self.subjects else []
        return visits[index - 1 :: count]

    def finish(
        self,
        progress: Progress = lambda task, done, total: None,
        workers: int = 1,
        journal: Journal | None = None,
    ) -> list[Tally]:
        """Runs each task that the journal lacks. If it stops, `tallies` has the work so far."""
        blank = deepcopy(self.tallies)
        check = partial(_check, self.selection, self.subjects, self.oracles, blank)
        kept = journal.finished(len(self.tasks)) if journal else {}
        left = [index for index in range(len(self.tasks)) if index not in kept]
        for tallies in kept.values():
            self._add(tallies)
        self.resumed = len(kept)
        forks = all(subject.device == "cpu" for subject in self.subjects)
        with map_in_workers(check, [self.tasks[i] for i in left], workers, forks) as results:
            for index in left:
                progress(str(self.tasks[index]), self.done, len(self.tasks))
                tallies = next(results)
                if journal and not any(tally.errors for tally in tallies):
                    journal.keep(index, tallies)
                self._add(tallies)
        if journal:
            journal.discard()
        return self.tallies

    def _add(self, tallies: list[Tally]) -> None:
        for total, tally in zip(self.tallies, tallies, strict=True):
            total.add(tally)
        self.done += 1


def _check(
    selection: Selection,
    subjects: Sequence[Subject],
    oracles: Sequence[Oracle],
    blank: list[Tally],
    task: Visit | Operate | Piece,
) -> list[Tally]:
    tallies = deepcopy(blank)
    pairs = list(zip(subjects, tallies[len(oracles) :], strict=False))
    with np.errstate(all="ignore"):  # cases overflow and hold NaN on purpose
        if isinstance(task, Piece):
            exhaust(task, pairs, tallies[-1], selection.seed)
        elif isinstance(task, Operate):
            suite = Suite(task.fmt, selection.seed, thorough=False)
            _judge(task_cases(task, selection), suite, pairs, audit=tallies[-1])
        elif task.swept:
            suite = Suite(task.fmt, selection.seed, thorough=False, codes=_SWEPT_CODES)
            if subjects:
                _judge(sweep_cases(suite, selection), suite, pairs, audit=tallies[-1])
        else:
            for_kernels = task.fmt in selection.kernel_formats()
            suite = Suite(task.fmt, selection.seed, thorough=for_kernels)
            for oracle, tally in zip(oracles, tallies, strict=False):
                if not tally.unavailable:
                    _consult(oracle, suite, selection, tally)
            if subjects and for_kernels:
                calls = chain(cases(suite, selection), brief_cases(task.fmt, selection))
                _judge(calls, suite, pairs, audit=tallies[-1])
    return tallies


def _consult(oracle: Oracle, suite: Suite, selection: Selection, tally: Tally) -> None:
    for comparison in oracle.comparisons(suite, selection):
        wrong = comparison.differs()
        for reason, explained in explain(oracle.name, comparison) if wrong.any() else ():
            count = int(np.count_nonzero(wrong & explained))
            tally.known += Counter({reason: count})
            tally.cell(comparison.fmt, comparison.rounding).known += count
            wrong &= ~explained
        tally.record(comparison, wrong)


def _judge(
    calls: Iterator[tuple[Case, Floats]],
    suite: Suite,
    subjects: list[tuple[Subject, Tally]],
    audit: Tally,
) -> None:
    # A replay runs one mode and one rule, and must audit the same inputs.
    generator = cache(partial(generator_for, suite.seed, suite.fmt, "audit"))
    for case, expected, ends in batched(calls):
        # A block's scale or a sum has no one input, so it is shown beside its index.
        values = (
            case.x.double().numpy().ravel()
            if case.via not in ("scales", "zero_points", "matmul", "dots")
            else np.arange(float(expected.size))
        )
        detail, last = _detail(case), None
        for subject, tally in subjects:
            if not isinstance(got := subject.answer(case), Tensor):
                continue
            # The same bytes as the backend before it gave have the same verdict.
            found = got.dtype, got.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            if found != last:
                comparison = _compare(case, detail, values, expected, got.double().numpy().ravel())
                last, wrong = found, comparison.differs()
            tally.record(comparison, wrong)
        if case.looked_up:
            shares = generator(case.rounding, case.overflow).random((_AUDITED, len(ends)))
            indices = (ends - np.ceil((1 - shares) * np.diff([0, *ends]))).astype(np.intp).ravel()
            sample = pick(case, indices)
            audited = _compare(sample, detail, values[indices], ask_qref(sample), expected[indices])
            audit.record(audited, audited.differs())


def _compare(case: Case, detail: str, values: Floats, expected: Floats, got: Floats) -> Comparison:
    return Comparison(
        case.fmt,
        tuple(x.double().numpy() for x in case.operands()) if case.via in ARITY else (values,),
        expected,
        got,
        operation=case.via,
        rounding=case.rounding,
        overflow=case.overflow,
        detail=detail,
        noise=None if case.noise is None else case.noise.ravel(),
    )


def _detail(case: Case) -> str:
    parts = [f"{case.x.dtype} to {case.dtype}".replace("torch.", "")]
    if case.noise is not None or case.seed is not None:
        parts.append(f"random_bits={case.random_bits}")
    if case.seed is not None:
        parts.append(f"seed={case.seed}, offset={case.offset}")
    if case.x.ndim > 1:
        parts.append(f"shape={tuple(case.x.shape)}, axis={case.axis}")
    if case.accumulator is not None:
        parts.append(f"{case.accumulator}, where the input is an element's index")
    if case.scale is not None:
        parts.append("with scale" if case.zero_point is None else "with scale and zero_point")
    if case.block is not None:
        parts.append(f"block={case.block}")
    if case.tensor_scale is not None:
        parts.append(f"tensor_scale={float(case.tensor_scale).hex()}")
    return ", ".join(parts)
