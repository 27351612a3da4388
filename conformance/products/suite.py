"""The calls that a subject must answer rightly."""

from collections.abc import Iterator
from itertools import cycle

from numpy.random import Generator

from .edges import addends_alone, carries, climb, heap, ladder, special, with_tensor_scales
from .models import Model, aim_at, run_of
from .operands import Aim, Operands, Pair, hard, has_tensor_scale, padded, span_of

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
    # An operand that 16 bits cannot index.
    (270, 260, 2),
    (2, 260, 270),
    # A kernel's main path may need several tiles in every dimension.
    (131, 133, 135),
    (256, 128, 256),
)
# The exponents of a's and b's. Their product is zero, subnormal, small, near 1, large and infinite.
_TENSOR_SCALES = (
    *((-80, -80), (-72, -72), (-64, -65), (-135, 20), (20, -135), (-50, -50), (-20, -10)),
    *((0, 0), (10, 8), (110, -60), (-60, 110), (45, 55), (70, 70)),
)
_PRODUCTS = 30_000  # in a call, roughly, so that a slow subject can be judged too
_LONGEST = 40_000
# int8 products then pass int32's range, and e2m1 products float32's precision.
_LONGEST_CLIMB = 140_000
_CLIMB_PRODUCTS = 500_000


def shape_for(length: int, granule: int = 1) -> tuple[int, int, int]:
    results = min(max(_PRODUCTS // max(length, granule // 2), 18), 2304)
    columns = max(round((results / 2) ** 0.5), 2)
    return max(results // columns, 2), length, columns


def _climbs(aim: Aim, run: int) -> Iterator[tuple[int, int, int]]:
    """The narrower the inputs, the more products it takes to reach a sum's last bit, or its end."""
    (least, greatest), total = aim.reach, span_of(aim.formats[0])
    missing = max(aim.depths) + 3 - (greatest - least)
    if total.greatest - total.least <= total.fraction_bits + 1:  # fixed point
        missing = max(missing, total.greatest + 2 - greatest)
    longest = min(1 << max(missing, 11), _LONGEST_CLIMB)
    lengths = {64, 256, longest, *(n for n in (run, 2 * run) if 64 < n < longest)}
    if missing > 0:
        lengths |= {n for n in (128, 512, 1024, 2048, 4096) if n < longest}
    for length in sorted(lengths):
        side = min(round((_CLIMB_PRODUCTS / length) ** 0.5), 24 if missing > 0 else 6)
        yield side + 1, length, side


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
    if all(map(has_tensor_scale, inputs)):
        yield with_tensor_scales(random, aim, (2.0**9, 2.0**-9))  # c goes through the unit
        for x, y in _TENSOR_SCALES:
            scales = random.uniform(1, 1.4) * 2.0**x, random.uniform(1, 1.4) * 2.0**y
            yield with_tensor_scales(random, aim, scales)
    for shape in _climbs(aim, run):
        yield climb(random, aim, shape)
    for shape in _SHAPES:
        yield hard(random, aim, shape, next(middle))
