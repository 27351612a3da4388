"""Runs the checks, a format at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

import numpy as np

from qref import Format

from .cases import Floats, generator_for
from .direct import ask_qref
from .known_differences import explain
from .oracles import Oracle
from .questions import pick, questions
from .results import Comparison, Tally
from .selection import Selection
from .subjects import Subject
from .suite import Question, Suite
from .workers import map_in_workers

# Of each call, how many inputs also go through `qref.quantize`.
_AUDITED = 2

Progress = Callable[[Format, int, int], None]


def run(
    selection: Selection,
    subjects: Sequence[Subject],
    oracles: Sequence[Oracle] = (),
    progress: Progress = lambda fmt, done, total: None,
    workers: int = 1,
) -> list[Tally]:
    """A tally for each oracle, for each subject, and for the audit of the reference."""
    blank = [Tally("oracle", oracle.name, *oracle.status()) for oracle in oracles]
    blank += [Tally("backend", s.name, s.note, device=s.device) for s in subjects]
    blank += [Tally("audit", "lookup tables")] if subjects else []
    formats = selection.oracle_formats() if oracles else selection.kernel_formats()
    check = partial(_check, selection, subjects, oracles, blank)
    forks = all(subject.device == "cpu" for subject in subjects)

    totals = deepcopy(blank)
    with map_in_workers(check, formats, workers, forks) as results:
        for done, fmt in enumerate(formats):
            progress(fmt, done, len(formats))
            for total, tally in zip(totals, next(results), strict=True):
                total.add(tally)
    return totals


def _check(
    selection: Selection,
    subjects: Sequence[Subject],
    oracles: Sequence[Oracle],
    blank: list[Tally],
    fmt: Format,
) -> list[Tally]:
    tallies, for_kernels = deepcopy(blank), fmt in selection.kernel_formats()
    suite = Suite(fmt, selection.seed, thorough=for_kernels)
    with np.errstate(all="ignore"):  # cases overflow and hold NaN on purpose
        for oracle, tally in zip(oracles, tallies, strict=False):
            if not tally.unavailable:
                _consult(oracle, suite, selection, tally)
        if subjects and for_kernels:
            pairs = zip(subjects, tallies[len(oracles) : -1], strict=True)
            _judge(suite, selection, list(pairs), audit=tallies[-1])
    return tallies


def _consult(oracle: Oracle, suite: Suite, selection: Selection, tally: Tally) -> None:
    for comparison in oracle.comparisons(suite, selection):
        wrong = comparison.differs()
        for reason, explained in explain(oracle.name, comparison) if wrong.any() else ():
            tally.known += Counter({reason: int(np.count_nonzero(wrong & explained))})
            wrong &= ~explained
        tally.record(comparison, wrong)


def _judge(
    suite: Suite, selection: Selection, subjects: list[tuple[Subject, Tally]], audit: Tally
) -> None:
    for question, expected in questions(suite, selection):
        # A block's scale or a sum has no one input, so it is shown beside its index.
        values = (
            question.x.double().numpy().ravel()
            if question.via not in ("scales", "matmul")
            else np.arange(float(expected.size))
        )
        expected = expected.ravel()
        for subject, tally in subjects:
            if (got := subject.answer(question)) is not None:
                comparison = _compare(question, values, expected, got.double().numpy().ravel())
                tally.record(comparison, comparison.differs())
        if question.looked_up:
            labels = (suite.fmt, question.rounding, question.overflow, _detail(question))
            indices = generator_for(suite.seed, *labels).integers(0, len(expected), _AUDITED)
            sample = pick(question, indices)
            comparison = _compare(sample, values[indices], ask_qref(sample), expected[indices])
            audit.record(comparison, comparison.differs())


def _compare(question: Question, values: Floats, expected: Floats, got: Floats) -> Comparison:
    return Comparison(
        question.fmt,
        (values,),
        expected,
        got,
        operation=question.via,
        rounding=question.rounding,
        overflow=question.overflow,
        detail=_detail(question),
        noise=None if question.noise is None else question.noise.ravel(),
    )


def _detail(question: Question) -> str:
    parts = [f"{question.x.dtype} to {question.dtype}".replace("torch.", "")]
    if question.noise is not None or question.seed is not None:
        parts.append(f"random_bits={question.random_bits}")
    if question.seed is not None:
        parts.append(f"seed={question.seed}, offset={question.offset}")
    if question.x.ndim > 1:
        parts.append(f"shape={tuple(question.x.shape)}, axis={question.axis}")
    if question.accumulator is not None:
        parts.append(f"{question.accumulator}, where the input is an element's index")
    if question.scale is not None:
        parts.append("with scale" if question.zero_point is None else "with scale and zero_point")
    return ", ".join(parts)
