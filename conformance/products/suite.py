"""The calls that a subject must answer rightly."""

from collections.abc import Iterator
from itertools import cycle

from numpy.random import Generator

from .edges import addends_alone, carries, heap, ladder, special
from .models import Model, aim_at, run_of
from .operands import Operands, Pair, hard, padded, span_of

# Most lengths are just past a likely block, so that the last block is short.
_LENGTHS = (5, 8, 9, 16, 17, 31, 33, 64, 65, 100, 129, 257, 520, 1100, 4200)
# Rows, length and columns: vectors, whole tiles, and edge tiles of each usual size.
_SHAPES = (
    (1, 1, 1),
    (1, 37, 1),
    (1, 19, 70),
    (70, 19, 1),
    (64, 64, 64),
    (67, 37, 35),
    (131, 9, 133),
    (259, 2, 261),
    (1030, 3, 5),
    (5, 3, 1030),
)
_PRODUCTS = 30_000  # in a call, roughly, so that a slow subject can be judged too
_LONGEST = 40_000


def shape_for(length: int, granule: int = 1) -> tuple[int, int, int]:
    results = min(max(_PRODUCTS // max(length, granule // 2), 18), 2304)
    columns = max(round((results / 2) ** 0.5), 2)
    return max(results // columns, 2), length, columns


def suite(model: Model, inputs: Pair, random: Generator) -> Iterator[Operands]:
    """Short sums come first."""
    aim, block, run = aim_at(model, inputs), getattr(model, "block", 1), run_of(model) or 1
    inside, ends, granule = aim.inside(), aim.ends(), aim.granule
    own = {block + 1, 2 * block + 1, run + 1, run + block + 1, 2 * run + 1}
    own = {min(length, _LONGEST) for length in own}
    for length in (1, 2, 3):
        for level in inside + ends:
            yield hard(random, aim, shape_for(length, granule), level)
        yield special(random, aim, (24, length, 24))
    yield padded(addends_alone(random), granule)
    bottoms = {span_of(fmt).least - 1 for fmt in aim.formats}
    for bottom in sorted(bottoms):
        if aim.reach[0] <= bottom + 3:
            yield ladder(aim, bottom)
    for level in inside + ends:
        yield hard(random, aim, shape_for(max(min(block, 16), 4, granule), granule), level)
    end, middle = cycle(ends), cycle(inside)
    for length in sorted({*_LENGTHS, *(n for n in own if n > 4)}):
        levels = [next(middle)] + [next(end)] * (length < 300)
        levels += inside * (length in own and length < 5000)
        for level in levels:
            yield hard(random, aim, shape_for(length, granule), level)
    for length in sorted({3, 7, 41, 300, *(n for n in (block, run) if 2 < n <= _LONGEST)}):
        yield heap(random, aim, shape_for(length, granule))
    for length in sorted({2, 8, 64, block, 2 * block}):
        yield carries(random, aim, shape_for(length, granule))
    for length in (8, 64):
        yield special(random, aim, (24, length, 24))
    for rows, length, columns in _SHAPES:
        if granule > 1 and rows * columns > 10_000:
            rows, columns = rows // 2 + 2, columns // 2 + 3  # each sum is a whole block long
        yield hard(random, aim, (rows, length, columns), next(middle))
