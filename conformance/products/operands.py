"""Matrices whose dot products are hard to sum.

Each row of a has a design of its own: how far below a leading term the others lie, which are zero,
and whether two cancel. c is then chosen for each element, from the sum that it will meet.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

import qfast
from qref import Float, Format, Scaled
from qref._formats.units.base import FLOAT32

Matrix = NDArray[np.float32]
Exponents = NDArray[np.int64]
Pair = tuple[Format, Format]
Level = tuple[int, int]  # the least and the greatest exponent of a sum's leading term


class Operands(NamedTuple):
    a: Matrix
    b: Matrix
    c: Matrix

    @property
    def shape(self) -> tuple[int, int, int]:
        """The rows, the length of each sum, and the columns."""
        return self.a.shape[-2], self.a.shape[-1], self.b.shape[-1]

    def part(self, rows: Sequence[int], columns: Sequence[int]) -> "Operands":
        return Operands(self.a[list(rows)], self.b[:, list(columns)], self.c[np.ix_(rows, columns)])


class Span(NamedTuple):
    """The exponents of a format's values, as far as float32 holds them."""

    least: int
    least_normal: int
    greatest: int
    fraction_bits: int


def exponent_of(x: float) -> int:
    return math.frexp(x)[1] - 1


@lru_cache(maxsize=64)
def span_of(fmt: Format) -> Span:
    if isinstance(fmt, Scaled):
        parts = span_of(fmt.element), span_of(fmt.scale)
        least, normal, greatest, _ = map(sum, zip(*parts, strict=True))
        bits = parts[0].fraction_bits
    else:
        ends = fmt.smallest_subnormal, fmt.smallest_normal, max(fmt.max, -fmt.min)
        least, normal, greatest = map(exponent_of, ends)
        bits = fmt.man_bits if isinstance(fmt, Float) else fmt.bits - 1
    least, normal, greatest = (min(max(e, -149), 127) for e in (least, normal, greatest))
    return Span(least, normal, greatest, max(bits, 1))


class Aim(NamedTuple):
    """What is known or suspected of a sum, which tells where it is likely to go wrong."""

    inputs: Pair
    formats: tuple[Format, ...]  # that it rounds to. The first is that of c.
    depths: tuple[int, ...]  # how many bits below a leading term it cuts
    floor: int | None = None

    @property
    def granule(self) -> int:
        """A sum's length is a multiple of this, so that every block with a scale is whole."""
        blocks = (fmt.block for fmt in self.inputs if isinstance(fmt, Scaled))
        return math.lcm(*(block for block in blocks if isinstance(block, int)))

    @property
    def reach(self) -> Level:
        a, b = map(span_of, self.inputs)
        return a.least + b.least, a.greatest + b.greatest

    def inside(self) -> list[Level]:
        """Levels at which no sum leaves the range. The first has the most room for small terms."""
        spans = list(map(span_of, self.formats))
        top = min(self.reach[1], *(span.greatest - 2 for span in spans))
        return [self._within(top - 4, top), self._within(min(top, 0) - 4, min(top, 4))]

    def ends(self) -> list[Level]:
        """Levels at the ends of the inputs' range, and at each other end that products reach."""
        (least, greatest), levels = self.reach, list[Level]()
        for span in map(span_of, self.formats):
            levels += [
                (span.least - 3, span.least + 2),
                (span.least - 1, span.least_normal + 2),
                (span.least_normal - 2, span.least_normal + 1),
                (span.greatest - 2, span.greatest + 2),
            ]
        if self.floor is not None:
            levels.append((self.floor - 6, self.floor + 1))
        levels = [(lo, hi) for lo, hi in levels if hi >= least and lo <= greatest]
        levels += [(least, least + 30), (least, greatest)]
        return list(dict.fromkeys(self._within(*level) for level in levels))

    def _within(self, lo: int, hi: int) -> Level:
        least, greatest = self.reach
        return min(max(lo, least), greatest), min(max(hi, least), greatest)


def has_tensor_scale(fmt: Format) -> bool:
    return isinstance(fmt, Scaled) and fmt._rule._has_tensor_scale


def values_of(x: NDArray[Any], fmt: Format, axis: int = -1) -> Matrix:
    """The nearest values toward zero, so that a significand of all ones stays in its binade."""
    held = np.clip(x, -FLOAT32.max, FLOAT32.max).astype(np.float32, order="C")
    options: dict[str, Any] = {"axis": axis} if isinstance(fmt, Scaled) else {}
    found: Matrix = qfast.quantize(torch.from_numpy(held), fmt, "toward_zero", **options).numpy()
    return np.nan_to_num(found, nan=0.0)  # a format may have nothing near a number


def padded(operands: Operands, granule: int) -> Operands:
    a, b, c = operands
    if not (more := -a.shape[1] % granule):
        return operands
    return Operands(np.pad(a, ((0, 0), (0, more))), np.pad(b, ((0, more), (0, 0))), c)


def hard(random: Generator, aim: Aim, shape: tuple[int, int, int], level: Level) -> Operands:
    rows, length, columns = shape
    first, second = aim.inputs
    if random.random() < 0.5:
        a, b = _factors(random, aim, (first, second), shape, level)
    else:
        b, a = _factors(random, aim, (second, first), (columns, length, rows), level)
    b = np.ascontiguousarray(b.T)
    return padded(Operands(a, b, addends(random, aim, a, b)), aim.granule)


def _factors(
    random: Generator, aim: Aim, formats: Pair, shape: tuple[int, int, int], level: Level
) -> tuple[Matrix, Matrix]:
    """Both have the sum along their rows. The first carries what it can of the design."""
    (rows, length, columns), (x, y) = shape, map(span_of, formats)
    depths = _depths(random, aim, rows, length)
    present = random.random((rows, length)) * length < random.choice(
        [1, 2, 4, length / 2, length, length], (rows, 1)
    )
    present[np.arange(rows), random.integers(length, size=rows)] = True
    leads = np.where(random.random(rows) < 0.3, 0, random.integers(length, size=rows))
    depths[np.arange(rows), leads], present[np.arange(rows), leads] = 0, True
    u = int(random.integers(length))
    v = (u + (1 if random.random() < 0.5 else int(random.integers(length)))) % length
    cancels = (random.random(rows) < 0.25) & (u != v)
    depths[cancels, u], present[cancels, u] = -random.choice([0, 0, 8, 20], cancels.sum()), True

    wanted = random.integers(level[0], level[1] + 1, (rows, 1)) - depths
    lowest = min(max(level[1] - x.greatest, y.least), y.greatest)
    highest = min(max(level[0] - x.least, lowest), y.greatest)
    splits = [lowest, (lowest + highest) // 2, int(random.integers(lowest, highest + 1))]
    split = random.choice(splits)
    of_x = np.clip(wanted - split, x.least, x.greatest)
    of_y = np.clip(wanted - of_x, y.least, y.greatest)[np.arange(columns) % rows]
    of_y[random.random(columns) < 0.3] = split

    a = _numbers(random, of_x, x.fraction_bits, (rows, 1)) * present
    b = _numbers(random, of_y, y.fraction_bits, (columns, 1))
    a[cancels, v] = -a[cancels, u]
    alike = random.random(columns) < 0.6
    b[alike, v] = b[alike, u]
    for factor, fmt in zip((a, b), formats, strict=True):
        if isinstance(fmt, Scaled) and has_tensor_scale(fmt) and split % 4:
            # With this amax the tensor scale is 1, and c goes through the unit.
            factor[0, 0] = top = fmt.element.max * fmt.scale.max
            np.clip(factor, -top, top, out=factor)
    return values_of(a, formats[0]), values_of(b, formats[1])


def _depths(random: Generator, aim: Aim, rows: int, length: int) -> Exponents:
    """How many binades each term lies below its row's leading one."""
    cut = random.choice(aim.depths, (rows, 1))
    style = random.integers(8, size=(rows, 1))
    # Terms just under the cut count only together.
    together = cut + random.integers(-2, length.bit_length() + 2, (rows, 1))
    least = np.select([style < 5, style < 7], [0, cut - 2], together)
    width = np.array([2, 6, 14, 32, 64, 5, 5, 1])[style]
    depths: Exponents = least + (random.random((rows, length)) * width).astype(np.int64)
    if aim.granule > 1:  # an element that is far below its block's largest would be zero
        shared = depths[:, np.arange(length) // aim.granule * aim.granule]
        depths = np.where(style % 2, shared + depths % 3, depths)
    return np.maximum(depths, 0)


def _numbers(
    random: Generator, exponents: Exponents, bits: int, styles: tuple[int, ...]
) -> NDArray[np.float64]:
    """Few set bits make ties and exact sums common, and runs of ones make carries."""
    shape, bits = exponents.shape, min(bits, 23)
    last = np.ldexp(1.0, -np.minimum(random.integers(1, bits + 2, shape), bits))
    fraction, style = random.random(shape), random.integers(8, size=styles)
    fraction = np.select(
        [style < 3, style == 3, style == 4, style == 5],
        [0.0, last, 1 - last, fraction // last * last],
        fraction // 2.0**-bits * 2.0**-bits,
    )
    negative = random.random(shape) < random.choice([0.5, 0.5, 0.5, 0, 0, 1], styles)
    return np.ldexp(np.where(negative, -1 - fraction, 1 + fraction), exponents.astype(np.int32))


def addends(random: Generator, aim: Aim, a: Matrix, b: Matrix) -> Matrix:
    fmt, span = aim.formats[0], span_of(aim.formats[0])
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    sums = np.einsum("ik,kj->ij", wide_a, wide_b)  # no BLAS, whose threads would go on spinning
    shape, largest = sums.shape, np.abs(a).argmax(1)
    leading = wide_a[np.arange(len(a)), largest, None] * wide_b[largest]
    fraction, exponent = np.frexp(np.where(sums == 0, leading, sums))
    steps = np.ldexp(fraction, 53).astype(np.int64)
    last_bit = exponent - 54 + np.frexp(steps & -steps)[1]
    cut, near = random.choice(aim.depths, shape), random.integers(-2, 3, shape)
    exponents = np.choose(
        random.integers(8, size=shape),
        [
            exponent - 1 + near,
            exponent - 1 + near,
            exponent - 1 + cut + near,
            exponent - 1 - cut + near,
            exponent + random.integers(-45, 46, shape),
            last_bit + cut + 1,  # the sum then ends in half a step
            last_bit + cut + near,
            random.integers(span.least - 2, span.greatest + 2, shape),
        ],
    )
    drawn = _numbers(random, exponents, 23 if random.random() < 0.2 else span.fraction_bits, shape)
    marks = [fmt.max, fmt.smallest_normal, fmt.smallest_subnormal]
    mark = random.choice(marks, shape) * random.choice([-1, 1], shape)
    style = random.integers(20, size=shape)
    c = np.select(
        [style < 5, style == 5, style < 8, style < 10, style < 12],
        [0.0, -0.0, -sums, -leading, mark],
        drawn,
    )
    # The accumulator rounds c to its format, so a few need that.
    unrounded = values_of(c, FLOAT32)
    return np.where(random.random(shape) < 0.06, unrounded, values_of(c, fmt))
