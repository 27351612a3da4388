"""Level 3: every float32 input, a piece at a time."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Format
from qref._formats import STOCHASTIC_MODES, display_name

from ..cases.inputs import generator_for
from ..cases.selection import Selection
from ..cases.suite import Case
from ..expected.results import KEPT_MISMATCHES, Comparison, Mismatch, Tally
from ..expected.steps import INPUTS, Steps, as_floats, steps_for
from ..subjects.subject import Subject, SubjectError

_PIECE = 1 << 27  # inputs in a task, and so the most work that an interruption can lose
_CHUNK = 1 << 19  # inputs in a call: few enough that they and their results stay in the cache
_AUDITED = 8  # inputs of each task whose looked-up result is checked against qref


class Piece(NamedTuple):
    """A task of level 3: the float32 bit patterns from `begin` up to `end`, in one setting."""

    fmt: Format
    rounding: str
    overflow: str
    begin: int
    end: int

    def __str__(self) -> str:
        return f"{display_name(self.fmt)} {self.rounding}"


def pieces(selection: Selection) -> Iterator[Piece]:
    """A shard takes the same range of inputs for each format and mode."""
    index, count = selection.shard
    begin, end = INPUTS * (index - 1) // count, INPUTS * index // count
    modes = selection.roundings or [m for m in qref.ROUNDING_MODES if m not in STOCHASTIC_MODES]
    overflow = selection.overflow or "standard"
    for fmt in selection.exhausted_formats():
        for rounding in modes:
            for start in range(begin, end, _PIECE):
                yield Piece(fmt, rounding, overflow, start, min(start + _PIECE, end))


def exhaust(
    piece: Piece, subjects: Sequence[tuple[Subject, Tally]], audit: Tally, seed: int
) -> None:
    steps = steps_for(*piece[:3])
    _audit(piece, steps, audit, seed)
    for subject, tally in subjects:
        try:
            _sweep(piece, steps, subject, tally)
        except SubjectError as error:
            tally.record_error(str(error))


@cache
def _buffers() -> tuple[NDArray[np.uint32], NDArray[np.uint32], torch.Tensor]:
    """Reused by every call, since faulting in new memory would cost more than the rounding."""
    ramp = np.arange(_CHUNK, dtype=np.uint32)
    return ramp, np.empty_like(ramp), torch.empty(_CHUNK, dtype=torch.float32)


def _sweep(piece: Piece, steps: Steps, subject: Subject, tally: Tally) -> None:
    (ramp, buffer, out), cell = _buffers(), tally.cell(piece.fmt, piece.rounding)
    for begin in range(piece.begin, piece.end, _CHUNK):
        count = min(_CHUNK, piece.end - begin)
        x = np.add(ramp[:count], np.uint32(begin), out=buffer[:count]).view(np.float32)
        case = Case(torch.from_numpy(x), *piece[:3], torch.float32, out=out[:count])
        answer = subject.answer(case)
        assert answer is not None
        got, here = answer.numpy(), steps.between(begin, begin + count)
        cell.cases += count
        if got.dtype == np.float32 and _agrees(got, here):
            continue
        expected = np.repeat(here.results, np.diff(here.starts, append=count)).astype(got.dtype)
        integers = f"u{got.itemsize}"
        wrong = expected.view(integers) != got.view(integers)
        wrong &= ~(np.isnan(expected) & np.isnan(got))
        cell.mismatches += int(np.count_nonzero(wrong))
        if wrong.any() and len(cell.first) < KEPT_MISMATCHES:
            i = wrong.argmax(keepdims=True)
            cell.first.append(Mismatch.at(_comparison(piece, begin + i, expected[i], got[i]), 0))


def _agrees(got: NDArray[np.float32], steps: Steps) -> bool:
    """Whether every result is right, without building an array of the expected ones.

    A step is a run of inputs with one expected result. All of its results have those bits exactly
    when their minimum and their maximum, as integers, both do.
    """
    bits, expected = got.view(np.uint32), steps.results.view(np.uint32)
    low, high = (extreme.reduceat(bits, steps.starts) for extreme in (np.minimum, np.maximum))
    same = (low == expected) & (high == expected)
    if same.all():
        return True
    # Every pattern between two NaNs of one sign is a NaN.
    nan = (
        np.isnan(low.view(np.float32)) & np.isnan(high.view(np.float32)) & (low >> 31 == high >> 31)
    )
    return bool((same | nan & np.isnan(steps.results)).all())


def _audit(piece: Piece, steps: Steps, audit: Tally, seed: int) -> None:
    """Checks the step table against qref, on random inputs and on inputs beside a step's edge."""
    random = generator_for(seed, *piece)
    edges = random.choice(steps.starts, _AUDITED // 2) - random.integers(0, 2, _AUDITED // 2)
    patterns = np.append(random.integers(piece.begin, piece.end, _AUDITED // 2), edges % INPUTS)
    expected = qref.quantize(
        as_floats(patterns), piece.fmt, piece.rounding, overflow=piece.overflow, dtype="float32"
    )
    got = steps.results[steps.starts.searchsorted(patterns, "right") - 1]
    comparison = _comparison(piece, patterns, expected, got)
    audit.record(comparison, comparison.differs())


def _comparison(
    piece: Piece, patterns: NDArray[np.int64], *results: NDArray[np.floating]
) -> Comparison:
    expected, got = (array.astype(np.float64) for array in results)
    return Comparison(
        piece.fmt,
        (as_floats(patterns),),
        expected,
        got,
        "quantize",
        piece.rounding,
        piece.overflow,
        "float32 to float32",
    )
