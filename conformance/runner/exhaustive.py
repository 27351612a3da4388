"""Level 3: every input of an unscaled format, a piece at a time."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Scaled
from qref._formats import STOCHASTIC_MODES

from ..cases.inputs import generator_for
from ..cases.selection import Selection
from ..cases.suite import Case
from ..expected.answers import unscaled_answers
from ..expected.distance import steps_apart
from ..expected.results import Comparison, Tally, largest
from ..expected.steps import INPUTS, Steps, as_floats, steps_for
from ..subjects.grading import UNDEFINED, Mask, Question, has_no_result
from ..subjects.subject import Subject, SubjectError
from ..subjects.terms import Terms
from .pairs import pair_span, sweep_pairs
from .pieces import Piece, record_differences

_PIECE = 1 << 27  # inputs in a task, and so the most work that an interruption can lose
_PAIR_PIECE = 1 << 9  # patterns in a scaled format's task, with about 2^16 elements each
_CHUNK = 1 << 19  # inputs in a call: few enough that they and their results stay in the cache
_AUDITED = 8  # inputs of each task whose looked-up result is checked against qref


def pieces(selection: Selection, terms: Terms) -> Iterator[Piece]:
    """A shard takes the same range of inputs for each format and mode."""
    index, count = selection.shard
    modes = selection.roundings or [m for m in qref.ROUNDING_MODES if m not in STOCHASTIC_MODES]
    overflow = selection.overflow or "standard"
    groups: list[tuple[str, ...]]
    for fmt in selection.exhausted_formats():
        span, step, groups = 1 << 8 * terms.dtype.itemsize, _PIECE, [(mode,) for mode in modes]
        if isinstance(fmt, Scaled):
            span, step, groups = pair_span(terms), _PAIR_PIECE, [tuple(modes)]
        begin, end = span * (index - 1) // count, span * index // count
        for group in groups:
            for start in range(begin, end, step):
                yield Piece(fmt, group[0], overflow, start, min(start + step, end), group[1:])


def exhaust(
    piece: Piece, subjects: Sequence[tuple[Subject, Tally]], audit: Tally, seed: int
) -> None:
    if isinstance(piece.fmt, Scaled):
        sweep_pairs(piece, subjects, audit, seed)
        return
    for subject, tally in subjects:
        try:
            for begin in range(piece.begin, piece.end, _CHUNK):
                _check(piece, begin, min(begin + _CHUNK, piece.end), subject, tally)
        except SubjectError as error:
            tally.record_error(str(error))
    _audit(piece, subjects[0][0].terms, audit, seed)


@cache
def _buffers() -> tuple[NDArray[np.uint32], NDArray[np.uint32], torch.Tensor]:
    """Reused by every call, since faulting in new memory would cost more than the rounding."""
    ramp = np.arange(_CHUNK, dtype=np.uint32)
    return ramp, np.empty_like(ramp), torch.empty(_CHUNK, dtype=torch.float32)


def _inputs(begin: int, end: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype != torch.float32:
        return torch.from_numpy(np.arange(begin, end, dtype=np.uint16)).view(dtype)
    ramp, buffer, _ = _buffers()
    count = end - begin
    return torch.from_numpy(np.add(ramp[:count], np.uint32(begin), out=buffer[:count])).view(dtype)


def _as_float32(x: torch.Tensor) -> NDArray[np.int64]:
    """The bit patterns by which a table of steps knows the inputs."""
    return x.float().numpy().view(np.uint32).astype(np.int64)


def _expected(piece: Piece, begin: int, end: int, terms: Terms, dtype: torch.dtype) -> Steps:
    """For a range of the patterns of the subject's own inputs, counted from its beginning."""
    steps = steps_for(*piece[:3], dtype)
    if terms.dtype == torch.float32:
        return steps.between(begin, end)
    return Steps(np.arange(end - begin), steps.at(_as_float32(_inputs(begin, end, terms.dtype))))


def _spread(steps: Steps, each: NDArray[Any], count: int) -> NDArray[Any]:
    return np.repeat(each, np.diff(steps.starts, append=count))


def _check(piece: Piece, begin: int, end: int, subject: Subject, tally: Tally) -> None:
    terms, count, cell = subject.terms, end - begin, tally.cell(piece.fmt, piece.rounding)
    x = _inputs(begin, end, terms.dtype)
    case = Case(x, *piece[:3], torch.float32, out=_buffers()[2][:count])
    undefined = _undefined(piece, begin, end, case, terms) if subject.role == "subject" else None
    skipped = 0 if undefined is None else int(np.count_nonzero(undefined))
    tally.leave_unchecked(cell, UNDEFINED, skipped)
    if skipped == count:
        return
    if undefined is not None:
        x.masked_fill_(torch.from_numpy(undefined), 0)
    results = subject.results(case, (count,))
    cell.cases += count - skipped
    cell.largest_ulp = cell.largest_ulp or (0 if terms.ulp else None)

    got, steps = results.numbers, _expected(piece, begin, end, terms, results.dtype)
    is_valid = results.invalid is None or not results.invalid.any()
    if is_valid and _agrees(got, steps):
        return
    expected = _spread(steps, steps.results.astype(got.dtype), count)
    differs = expected.view(f"u{got.itemsize}") != got.view(f"u{got.itemsize}")
    differs &= ~(np.isnan(expected) & np.isnan(got))
    if results.invalid is not None:
        differs |= results.invalid
    if undefined is not None:
        differs &= ~undefined
    if is_valid and terms.ulp:
        # The error can change only where a result does, so most inputs need no look.
        changes = (got[1:] != got[:-1]) | (expected[1:] != expected[:-1]) | ~differs[:-1]
        places = np.flatnonzero(differs & np.append(True, changes))
        right, given = (array[places].astype(np.float64) for array in (expected, got))
        if (worst := steps_apart(piece.fmt, right, given).max(initial=0)) <= terms.ulp:
            cell.largest_ulp = largest((cell.largest_ulp, int(worst)))
            return
    if differs.any():
        question_at = partial(_question, case, expected)
        record_differences(piece, differs, question_at, results, terms, tally)


def _undefined(piece: Piece, begin: int, end: int, case: Case, terms: Terms) -> Mask | None:
    """None if every input has a defined result."""
    steps = _expected(piece, begin, end, terms, torch.float64)
    if not has_no_result(case, terms, np.array(np.nan), steps.results).any():
        return None
    values = _spread(steps, steps.results, end - begin)
    return has_no_result(case, terms, case.x.float().numpy(), values)


def _question(case: Case, expected: NDArray[Any], places: NDArray[np.intp]) -> Question:
    x, values = (
        array.take(places).astype(np.float64) for array in (case.x.float().numpy(), expected)
    )
    answers = unscaled_answers(case.fmt, case.overflow, x, values)
    return Question(case, answers, np.zeros(len(x), bool))


def _agrees(got: NDArray[Any], steps: Steps) -> bool:
    """Whether every result is right, without building an array of the expected ones.

    A step is a run of inputs with one expected result. All of its results have those bits exactly
    when their minimum and their maximum, as integers, both do.
    """
    bits = got.view(f"u{got.itemsize}")
    expected = steps.results.astype(got.dtype).view(bits.dtype)
    low, high = (extreme.reduceat(bits, steps.starts) for extreme in (np.minimum, np.maximum))
    same = (low == expected) & (high == expected)
    if same.all():
        return True
    # Every pattern between two NaNs of one sign is a NaN.
    low, high = low.view(got.dtype), high.view(got.dtype)
    nan = np.isnan(low) & np.isnan(high) & (np.signbit(low) == np.signbit(high))
    return bool((same | nan & np.isnan(steps.results)).all())


def _audit(piece: Piece, terms: Terms, audit: Tally, seed: int) -> None:
    """Checks the step table against qref, on random inputs and on inputs beside a step's edge."""
    dtype = torch.float32 if terms.returns == "values" else torch.float64
    steps, random = steps_for(*piece[:3], dtype), generator_for(seed, *piece)
    edges = random.choice(steps.starts, _AUDITED // 2) - random.integers(0, 2, _AUDITED // 2)
    drawn = random.integers(piece.begin, piece.end, _AUDITED // 2).tolist()
    inside = [_as_float32(_inputs(pattern, pattern + 1, terms.dtype)) for pattern in drawn]
    patterns = np.concatenate([*inside, edges % INPUTS])
    x = as_floats(patterns)
    expected = qref.quantize(x, piece.fmt, piece.rounding, overflow=piece.overflow, dtype=dtype)
    comparison = Comparison(
        piece.fmt, (x,), expected.astype(np.float64), steps.at(patterns), "quantize", *piece[1:3]
    )
    audit.record(comparison, comparison.differs())
