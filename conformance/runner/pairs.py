"""Level 3 for a scaled format: every pair of an amax and an element that is no larger.

Both are 16-bit floats, whose bit patterns without the sign are in order of magnitude. Under a
power-of-two rule the amax alone decides the scale, so a result is looked up by the element's
pattern, in a table that qref has filled for that scale.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Scaled
from qref._core.exact import exact

from ..cases.inputs import generator_for
from ..cases.suite import Case
from ..expected.answers import Answers, block_scale, under_scales
from ..expected.intervals import Floats
from ..expected.reference import same_bits, stored
from ..expected.results import Comparison, Tally
from ..subjects.block_cases import BLOCKS_IN_A_ROW
from ..subjects.grading import Question
from ..subjects.subject import Subject, SubjectError
from ..subjects.terms import Terms
from .pieces import Piece, record_differences

Patterns = NDArray[np.uint16]

_SIGN = 0x8000
_PER_CALL = 2  # of a piece's patterns
_AUDITED_CALLS = 8  # of each task. One block of each goes through `qref.quantize`


def pair_dtype(terms: Terms) -> torch.dtype:
    return torch.float16 if terms.input == "float16" else torch.bfloat16


def pair_span(terms: Terms) -> int:
    """Half of the finite magnitudes. Pattern p of a piece stands for the amax p and for the one as
    far from the top. Together they always have as many elements, so shards are equal."""
    return int(torch.tensor(np.inf, dtype=pair_dtype(terms)).view(torch.int16)) // 2


class _Batch(NamedTuple):
    """The blocks of one call, one in each row."""

    patterns: Patterns
    keys: NDArray[np.intp]  # each element's place in a table
    scales: Floats  # a column
    tables: "_Tables"


def sweep_pairs(
    piece: Piece, subjects: Sequence[tuple[Subject, Tally]], audit: Tally, seed: int
) -> None:
    terms, answering = subjects[0][0].terms, list(subjects)
    starts = range(piece.begin, piece.end, _PER_CALL)
    audited = set(generator_for(seed, *piece).choice(starts, _AUDITED_CALLS).tolist())
    for start in starts:
        lows = range(start, min(start + _PER_CALL, piece.end))
        random = generator_for(seed, piece.fmt, start)
        amaxes = [*lows, *(2 * pair_span(terms) - 1 - low for low in lows)]
        batch = _batch(piece, amaxes, pair_dtype(terms), random)
        if start in audited:
            _audit(piece, batch, int(random.integers(len(batch.scales))), audit)
        for subject, tally in list(answering):
            try:
                _check(piece, batch, subject, tally)
            except SubjectError as error:
                tally.record_error(str(error))
                answering.remove((subject, tally))
        if not answering:
            return


def _batch(
    piece: Piece, amaxes: list[int], dtype: torch.dtype, random: np.random.Generator
) -> _Batch:
    fmt = piece.fmt
    assert isinstance(fmt, Scaled)
    assert isinstance(fmt.block, int)
    parts = [pair_blocks(amax, fmt.block, random) for amax in amaxes]
    values = _every_value(dtype)
    scales = [float(block_scale(fmt, values[[a]], exact(values[a])).scale) for a in amaxes]
    # A block of zeros has a table of its own, as it stays zero even if the element has no zero.
    keys = [(scale, amax == 0) for scale, amax in zip(scales, amaxes, strict=True)]
    distinct = tuple(sorted(set(keys)))
    # Shuffled, so that blocks with very different scales are neighbours.
    count = sum(map(len, parts))
    order = np.resize(random.permutation(count), count + -count % BLOCKS_IN_A_ROW)
    owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))[order, None]
    patterns = np.concatenate(parts).take(order, 0)
    places = patterns.astype(np.intp)
    places += np.array([distinct.index(key) << 16 for key in keys])[owners]
    tables = _tables(fmt, piece.rounding, dtype, distinct)
    return _Batch(patterns, places, np.array(scales)[owners], tables)


def pair_blocks(amax: int, length: int, random: np.random.Generator) -> Patterns:
    """Blocks that hold `amax`, and between them each pattern up to it, with each sign.

    They come in two halves, whose signs are opposite. A block's elements are spread evenly from
    amax down to zero, and each block has them turned one lane further than the last.
    """
    count = amax // (length - 1) + 1
    depths, signs = _depths(count, length), _signs(length)
    magnitudes = np.minimum(depths, amax, dtype=np.uint16)
    np.subtract(amax, magnitudes, out=magnitudes)
    first = int(random.integers(len(signs) - count))
    half = magnitudes | signs[first : first + count]
    turns = random.integers(length, size=2).tolist()
    return np.concatenate([np.roll(half, turns[0], 1), np.roll(half ^ _SIGN, turns[1], 1)])


@lru_cache(maxsize=8)
def _depths(count: int, length: int) -> Patterns:
    """How many patterns below amax each element is. Besides amax's own, each depth occurs once."""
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


class _Tables:
    """qref's answers for every pattern, under each of a few scales in turn."""

    def __init__(
        self, fmt: Scaled, rounding: str, dtype: torch.dtype, keys: tuple[tuple[float, bool], ...]
    ) -> None:
        self._fmt, self.dtype = fmt, dtype
        rows = [_table(fmt, rounding, dtype, *key) for key in keys]
        self.x, self.quotients, self.elements, self.values = (
            np.concatenate([getattr(row, name)[0] for row in rows])
            for name in ("x", "quotients", "elements", "values")
        )
        self._stored: dict[torch.dtype, NDArray[np.float32]] = {}

    def stored(self, dtype: torch.dtype) -> NDArray[np.float32]:
        if dtype not in self._stored:
            self._stored[dtype] = stored(self.values, self._fmt, "ignore", dtype).astype(np.float32)
        return self._stored[dtype]


_tables = lru_cache(maxsize=1)(_Tables)


@lru_cache(maxsize=4)
def _table(fmt: Scaled, rounding: str, dtype: torch.dtype, scale: float, zeros: bool) -> Answers:
    x = _every_value(dtype)[None]
    return under_scales(fmt, x * 0 if zeros else x, np.array([[scale]]), rounding)


def _check(piece: Piece, batch: _Batch, subject: Subject, tally: Tally) -> None:
    terms, tables, shape = subject.terms, batch.tables, batch.patterns.shape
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
    got: NDArray[Any] = results.numbers
    table = tables.stored(results.dtype) if results.scales is None else tables.elements
    expected = table.take(batch.keys).astype(got.dtype, copy=False)
    differs = expected.view(f"u{got.itemsize}") != got.view(f"u{got.itemsize}")
    if results.scales is not None:
        differs |= ~same_bits(results.scales, batch.scales)
    if differs.any():
        record_differences(piece, differs, partial(_question, case, batch), results, terms, tally)


def _question(case: Case, batch: _Batch, rows: NDArray[np.intp]) -> Question:
    tables, keys, scales = batch.tables, batch.keys[rows], batch.scales[rows]
    x, quotients, elements, values = (
        table.take(keys) for table in (tables.x, tables.quotients, tables.elements, tables.values)
    )
    answers = Answers(case.fmt, case.overflow, x, quotients, elements, values, scales, scales)
    return Question(case, answers, np.zeros(keys.shape, bool))


def _audit(piece: Piece, batch: _Batch, row: int, audit: Tally) -> None:
    """Checks the scale and the table of one block against qref."""
    x = _every_value(batch.tables.dtype)[batch.patterns[row]]
    expected = qref.quantize(x.astype(np.float32), piece.fmt, piece.rounding).astype(np.float64)
    got = batch.tables.stored(torch.float32)[batch.keys[row]].astype(np.float64)
    comparison = Comparison(piece.fmt, (x,), expected, got, "quantize", *piece[1:3])
    audit.record(comparison, comparison.differs())
