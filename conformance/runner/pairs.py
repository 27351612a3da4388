"""Level 3 for a scaled format: every pair of an amax and an element that is no larger.

Both are 16-bit floats, whose bit patterns without the sign are in order of magnitude. Under a
power-of-two rule the amax alone decides the scale, so a result is looked up by the element's
pattern, in a table that qref has filled for that scale.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from qref import ROUNDING_MODES, Scaled

from ..cases.direct import ask_qref
from ..cases.inputs import generator_for
from ..cases.suite import Case
from ..expected.answers import Answers, block_scales, under_scales
from ..expected.intervals import Floats
from ..expected.reference import same_bits
from ..expected.results import Comparison, Tally
from ..subjects.block_cases import BLOCKS_IN_A_ROW
from ..subjects.grading import Question
from ..subjects.subject import Subject, SubjectError
from ..subjects.terms import Terms
from .pieces import Piece, record_differences

Patterns = NDArray[np.uint16]

_SIGN = 0x8000
_PER_CALL = 2  # of a piece's patterns
_AUDITED_CALLS = 4  # of each task. One block of each goes through `qref.quantize`


def pair_dtype(terms: Terms) -> torch.dtype:
    return torch.float16 if terms.input == "float16" else torch.bfloat16


def pair_span(terms: Terms) -> int:
    """Half of the finite magnitudes. Pattern p of a piece stands for the amax p and for the one as
    far from the top. Together they always have as many elements, so shards are equal."""
    return int(torch.tensor(np.inf, dtype=pair_dtype(terms)).view(torch.int16)) // 2


class _Table(NamedTuple):
    """Names a table of results. Blocks of zeros have their own, since they stay zero even if the
    element has no zero."""

    scale: float
    of_zeros: bool


class _Batch(NamedTuple):
    """The blocks of one call, one in each row."""

    patterns: Patterns
    dtype: torch.dtype
    scales: Floats  # a column
    tables: tuple[_Table, ...]
    keys: NDArray[np.intp]  # each element's place in those tables, laid end to end


def sweep_pairs(
    piece: Piece, subjects: Sequence[tuple[Subject, Tally]], audit: Tally, seed: int
) -> None:
    terms, fmt = subjects[0][0].terms, piece.fmt
    assert isinstance(fmt, Scaled)
    dtype, top = pair_dtype(terms), 2 * pair_span(terms) - 1
    modes = [piece._replace(rounding=mode) for mode in (piece.rounding, *piece.more_roundings)]
    random = generator_for(seed, fmt, piece.begin)
    starts = range(piece.begin, piece.end, _PER_CALL)
    audited = random.choice(starts, _AUDITED_CALLS).tolist()
    for start in starts:
        lows = range(start, min(start + _PER_CALL, piece.end))
        batch = _batch(fmt, [*lows, *(top - low for low in lows)], dtype, random)
        row = int(random.integers(len(batch.scales)))
        for mode in modes:
            if start in audited:
                _audit(mode, batch, row, audit)
            for subject, tally in subjects:
                try:
                    _check(mode, batch, subject, tally)
                except SubjectError as error:
                    tally.record_error(str(error))
                    return


def _batch(
    fmt: Scaled, amaxes: list[int], dtype: torch.dtype, random: np.random.Generator
) -> _Batch:
    assert isinstance(fmt.block, int)
    parts = [_blocks(amax, fmt.block, random) for amax in amaxes]
    values = _every_value(dtype)
    scales = [float(chosen.scale) for chosen in block_scales(fmt, values[amaxes][:, None])]
    wanted = [_Table(scale, amax == 0) for scale, amax in zip(scales, amaxes, strict=True)]
    tables = tuple(sorted(set(wanted)))
    # Shuffled, so that blocks with very different scales are neighbours.
    count = sum(map(len, parts))
    order = np.resize(random.permutation(count), count + -count % BLOCKS_IN_A_ROW)
    owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))[order, None]
    patterns = np.concatenate(parts).take(order, 0)
    keys = patterns.astype(np.intp)
    keys += np.array([tables.index(table) << 16 for table in wanted])[owners]
    return _Batch(patterns, dtype, np.array(scales)[owners], tables, keys)


def _blocks(amax: int, length: int, random: np.random.Generator) -> Patterns:
    """Blocks that each hold `amax`, and between them every pattern up to it, with each sign.

    They come in two halves with opposite signs. A block's elements are spread evenly from amax
    down to zero, and each block has them turned one lane further than the one before.
    """
    count = amax // (length - 1) + 1
    depths, signs = _depths(count, length), _signs(length)
    first = int(random.integers(len(signs) - count))
    half = (amax - np.minimum(depths, amax)) | signs[first : first + count]
    return np.concatenate([half, np.roll(half ^ _SIGN, random.integers(length), 1)])


@lru_cache(maxsize=8)
def _depths(count: int, length: int) -> Patterns:
    """How many patterns below amax each element is. Apart from amax's, each depth occurs once."""
    block = np.arange(count)[:, None]
    rank = (np.arange(length) - block) % length
    return np.where(rank == 0, 0, (rank - 1) * count + block).astype(np.uint16)


@lru_cache(maxsize=1)
def _signs(length: int) -> Patterns:
    shape = (2 * _SIGN // (length - 1) + 2, length)
    return generator_for(0, "signs").integers(0, 2, shape, np.uint16) << np.uint16(15)


@cache
def _every_value(dtype: torch.dtype) -> Floats:
    """By pattern. Infinities and NaNs, which no block holds, are zero."""
    patterns = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16))
    return patterns.view(dtype).double().nan_to_num(0, 0, 0).numpy()


class _Lookup:
    """qref's answers for every pattern, in one mode, in each of a batch's tables."""

    def __init__(
        self, fmt: Scaled, rounding: str, dtype: torch.dtype, tables: tuple[_Table, ...]
    ) -> None:
        x = np.array([_every_value(dtype) * (not table.of_zeros) for table in tables])
        scales = np.array([[table.scale] for table in tables])
        self.answers = under_scales(fmt, x, scales, rounding)
        self._stored: dict[torch.dtype, NDArray[np.float32]] = {}

    def stored(self, dtype: torch.dtype) -> NDArray[np.float32]:
        if dtype not in self._stored:
            self._stored[dtype] = self.answers.stored(self.answers.values, dtype).astype(np.float32)
        return self._stored[dtype]


_lookup = lru_cache(maxsize=len(ROUNDING_MODES))(_Lookup)


def _check(piece: Piece, batch: _Batch, subject: Subject, tally: Tally) -> None:
    terms, shape = subject.terms, batch.patterns.shape
    patterns = batch.patterns.reshape(-1, BLOCKS_IN_A_ROW * shape[1])
    if terms.input == "float32":
        x = torch.from_numpy(np.left_shift(patterns, 16, dtype=np.uint32).view(np.float32))
    else:
        x = torch.from_numpy(patterns).view(terms.dtype)
    case = Case(x, *piece[:3], torch.float32)
    results = subject.results(case, shape)
    cell = tally.cell(piece.fmt, piece.rounding)
    cell.cases += batch.patterns.size
    cell.largest_ulp = cell.largest_ulp or (0 if terms.ulp else None)

    # No answer is NaN, so bits can be compared as they are.
    lookup = _lookup(piece.fmt, piece.rounding, batch.dtype, batch.tables)
    got: NDArray[Any] = results.numbers
    table = lookup.stored(results.dtype) if results.scales is None else lookup.answers.elements
    expected = table.take(batch.keys).astype(got.dtype, copy=False)
    differs = expected.view(f"u{got.itemsize}") != got.view(f"u{got.itemsize}")
    if results.scales is not None:
        differs |= ~same_bits(results.scales, batch.scales)
    if differs.any():
        question_at = partial(_question, case, batch, lookup.answers)
        record_differences(piece, differs, question_at, results, terms, tally)


def _question(case: Case, batch: _Batch, every: Answers, rows: NDArray[np.intp]) -> Question:
    keys, scales = batch.keys[rows], batch.scales[rows]
    x, quotients, elements, values = (
        table.take(keys) for table in (every.x, every.quotients, every.elements, every.values)
    )
    answers = Answers(case.fmt, case.overflow, x, quotients, elements, values, scales, scales)
    return Question(case, answers, np.zeros(keys.shape, bool))


def _audit(piece: Piece, batch: _Batch, row: int, audit: Tally) -> None:
    """Checks the scale and the table of one block against qref."""
    x = _every_value(batch.dtype)[batch.patterns[row]]
    case = Case(torch.from_numpy(x).float(), *piece[:3], torch.float32)
    expected = np.append(ask_qref(case), ask_qref(replace(case, via="scales")))
    lookup = _lookup(piece.fmt, piece.rounding, batch.dtype, batch.tables)
    got = np.append(lookup.stored(torch.float32).take(batch.keys[row]), batch.scales[row])
    inputs = np.append(x, np.abs(x).max())  # the scale is shown beside the amax
    comparison = Comparison(piece.fmt, (inputs,), expected, got, "quantize", *piece[1:3])
    audit.record(comparison, comparison.differs())
