"""Dot products that show how a matrix unit aligns, truncates and rounds.

Ordinary operands hide most of that, since the last rounding drops the bits in question. So large
terms here cancel and leave those bits, or a sum lands on a value or a tie and one small term
decides which way it goes.
"""

import math
from collections.abc import Callable
from itertools import cycle, product
from random import Random
from typing import NamedTuple

import numpy as np

from qref import Format, MatrixUnit, Scaled
from qref._formats.units.base import scale_block

from ...expected.intervals import Floats
from .dots import Dots


class _Range(NamedTuple):
    """A float format's exponents."""

    lowest: int  # of its least positive value
    normal: int
    highest: int
    man_bits: int
    largest: float

    @staticmethod
    def of(fmt: Format) -> "_Range":
        ends = (fmt.smallest_subnormal, fmt.smallest_normal, fmt.max)
        lowest, normal, highest = (math.frexp(x)[1] - 1 for x in ends)
        return _Range(lowest, normal, highest, 1 - math.frexp(fmt.eps)[1], fmt.max)

    def step(self, exponent: int) -> int:
        return max(max(exponent, self.normal) - self.man_bits, self.lowest)

    def value(self, significand: float, exponent: int) -> float:
        """Truncated, and kept inside the range."""
        exponent = min(max(exponent, self.lowest), self.highest)
        step = self.step(exponent)
        steps = math.floor(math.ldexp(significand, exponent - step))
        return min(math.ldexp(steps, step), self.largest)


_NO_SCALE = _Range(0, 0, 0, 0, 1.0)
_ALL_ONES = 2 - 2.0**-30


class _Builder:
    """Writes one row at a time, into `a`, `b`, `c` and `scales`."""

    def __init__(self, unit: MatrixUnit, length: int, random: Random) -> None:
        assert unit.inputs
        self.unit, self.length, self.random = unit, length, random
        self.ranges = [_Range.of(fmt) for fmt in unit.elements]
        scaled = [fmt for fmt in unit.inputs if isinstance(fmt, Scaled)]
        self.scale_formats = [fmt.scale for fmt in scaled]
        self.scale_ranges = [_Range.of(fmt.scale) for fmt in scaled] or [_NO_SCALE] * 2
        self.blocks = [scale_block(fmt) for fmt in scaled] or [length] * 2
        self.result = _Range.of(getattr(unit, "_sum_format", unit.output))
        self.addend = _Range.of(unit.fmt)
        # The exponents that a product can have.
        self.low = sum(each.lowest for each in self.ranges + self.scale_ranges)
        self.high = sum(each.highest for each in self.ranges + self.scale_ranges)
        core = getattr(unit, "core", unit)
        self.floor = getattr(core, "min_exponent", None)
        # How far below the largest exponent bits are dropped.
        depths = [getattr(core, name, None) for name in ("fraction_bits", "dot_bits", "sum_bits")]
        self.depths = [depth for depth in depths if depth] or [24, 53, 64]
        edges = sorted({depth + more for depth in self.depths for more in (0, 1)})
        # Each combination is taken in turn, first with a power of two for c.
        nudges = list(product(edges, (False, True), (1, -1), (1, -1)))
        random.shuffle(nudges)
        self.nudges = cycle([(*each, varied) for varied in (False, True) for each in nudges])

    def row(self, style: Callable[["_Builder"], None]) -> list[list[float]]:
        self.a, self.b, self.c = [0.0] * self.length, [0.0] * self.length, 0.0
        self.scales = [[1.0] * -(-self.length // block) for block in self.blocks]
        self.shifts: dict[int, int] = {}  # the exponent of each block's two scales together
        self.sign = self.any_sign()
        # Terms go to one block of the unit, or anywhere.
        first = self.random.randrange(0, self.length, self.unit.block)
        near = range(first, min(first + self.unit.block, self.length))
        self.free = list(near if self.chance(0.3) else range(self.length))
        self.random.shuffle(self.free)
        style(self)
        return [self.a, self.b, [self.c], *self.scales]

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def any_sign(self) -> int:
        return self.random.choice((1, -1))

    def significand(self) -> float:
        return self.random.choice((1.0, _ALL_ONES, *[1 + self.random.random()] * 3))

    def between(self, low: int, high: int) -> int:
        return self.random.randint(min(low, high), high)

    def depth(self) -> int:
        return self.random.choice(self.depths) + self.random.choice((-1, 0, 0, 1, 1, 2))

    def anchor(self, room: int = 0) -> int:
        """An exponent that the result holds, with products `room` below it if there are any."""
        high = min(self.high, self.result.highest)
        return self.between(max(self.low + room, self.result.lowest + min(room, 12)), high)

    def set_c(self, exponent: int, sign: int, significand: float | None = None) -> None:
        self.c = self.sign * sign * self.addend.value(significand or self.significand(), exponent)

    def put(self, exponent: int, sign: int, plain: bool = False, lane: int | None = None) -> int:
        """Adds a product with about that exponent, a power of two if `plain`. Returns its lane."""
        if lane is None:
            lane = self._free_lane(exponent)
        block = lane // max(self.blocks)
        if block not in self.shifts:
            self._set_scales(block, exponent, plain)
        exponents = self._split(exponent - self.shifts[block], *self.ranges)
        x, y = (
            each.value(1.0 if plain else self.significand(), e)
            for each, e in zip(self.ranges, exponents, strict=True)
        )
        side = self.any_sign()
        self.a[lane], self.b[lane] = side * x, side * sign * self.sign * y
        return lane

    def oppose(self, lane: int) -> None:
        """Adds the negative of a product, under the same scales."""
        for other in self.free:
            if all(other // block == lane // block for block in self.blocks):
                self.free.remove(other)
                self.a[other], self.b[other] = -self.a[lane], self.b[lane]
                return

    def _free_lane(self, exponent: int) -> int:
        """If it can, one whose scales are still open or put the exponent within reach."""
        (x, y), size = self.ranges, max(self.blocks)
        for lane in self.free:
            shift = self.shifts.get(lane // size)
            if shift is None or x.lowest + y.lowest <= exponent - shift <= x.highest + y.highest:
                self.free.remove(lane)
                return lane
        return self.free.pop() if self.free else self.random.randrange(self.length)

    def _set_scales(self, block: int, exponent: int, plain: bool) -> None:
        x, y = self.ranges
        top = x.highest + y.highest
        own = self.between(x.lowest + y.lowest if top < 8 else top - 4, top)
        exponents = self._split(exponent - own, *self.scale_ranges)
        self.shifts[block] = sum(exponents)
        for scales, each, e, size in zip(
            self.scales, self.scale_ranges, exponents, self.blocks, strict=True
        ):
            share = max(self.blocks) // size
            for index in range(block * share, min((block + 1) * share, len(scales))):
                scales[index] = each.value(1.0 if plain else self.significand(), e)

    def _split(self, exponent: int, x: _Range, y: _Range) -> tuple[int, int]:
        """Two exponents with that sum, or the nearest. Mostly those of normal values."""
        exponent = min(max(exponent, x.lowest + y.lowest), x.highest + y.highest)
        normal = exponent >= x.normal + y.normal and self.chance(0.85)
        of_x, of_y = (x.normal, y.normal) if normal else (x.lowest, y.lowest)
        first = self.between(max(of_x, exponent - y.highest), min(x.highest, exponent - of_y))
        return first, exponent - first

    def ordinary(self) -> None:
        """Every lane, with exponents near one another."""
        top = min(self.high - 1, 3)
        while self.free:
            self.put(top - self.between(0, 5), self.any_sign(), lane=self.free.pop())
        self.set_c(top + self.between(-3, 3), self.any_sign())

    def spread(self) -> None:
        """Up to every lane, with exponents from one to far apart. Some have one sign."""
        top, width = self.anchor(), self.random.choice((0, 3, 12, self.depth() + 4, 90))
        alike = self.chance(0.3)
        for _ in range(self.random.choice((3, 6, len(self.free)))):
            self.put(top - self.between(0, width), 1 if alike else self.any_sign())
        if self.chance(0.8):
            self.set_c(top + self.between(-width - 2, self.random.choice((2, 30))), self.any_sign())

    def carrying(self) -> None:
        """Every lane has one sign, so the sum needs more bits than any term has."""
        top = self.anchor()
        while self.free:
            self.put(top - self.between(0, 2), 1, lane=self.free.pop())
        self.set_c(top - self.between(0, 3), 1)

    def cancelling(self) -> None:
        """The largest terms cancel, and leave those that alignment has cut."""
        top, depth = self.anchor(self.depth()), self.depth()
        by_c = self.chance(0.4) or self.unit.block < 4
        lane = self.put(top, 1, plain=by_c and self.chance(0.5))
        if by_c:
            scale = math.prod(s[lane // n] for s, n in zip(self.scales, self.blocks, strict=True))
            significand, exponent = math.frexp(self.a[lane] * self.b[lane] * scale)
            self.c = -math.copysign(
                self.addend.value(2 * abs(significand), exponent - 1), significand
            )
        else:
            self.oppose(lane)
            self.set_c(top - self.between(depth - 12, depth + 3), self.any_sign())
        block = lane // max(self.blocks)
        others = [each for each in self.free if each // max(self.blocks) != block]
        if others and not by_c:  # whole groups of products, under far smaller scales
            for each in others:
                self.put(
                    self.shifts[block] - self.depths[0] - self.between(0, 1),
                    self.any_sign(),
                    lane=each,
                )
            return
        for _ in range(self.between(min(1, len(self.free)), min(len(self.free), 3))):
            self.put(top - self.between(depth - 4, depth + 1), self.any_sign())

    def nudged(self) -> None:
        """c and a term make a value or a tie, and one bit at the edge of the alignment decides."""
        depth, down, sign, self.sign, varied = next(self.nudges)
        top = self.between(self.low + depth, min(self.high + 11, self.result.highest))
        top, significand = max(top, self.result.normal), None if varied else 1.0
        if varied and self.low + depth < self.result.normal and self.chance(0.5):  # at an end
            top, significand = self.random.choice(
                ((self.result.normal, 1.0), (self.result.highest, _ALL_ONES))
            )
        self.set_c(top, 1, significand)
        if self.unit.rounding.startswith("nearest"):
            # Below a power of two, steps are half as long.
            self.put(self.result.step(top) - 1 - down, -1 if down else 1, plain=True)
        self.put(top - depth, sign, plain=True)

    def small_addend(self) -> None:
        """c is at the edge of the alignment."""
        top = self.anchor()
        self.put(top, 1, plain=True)
        self.set_c(top - self.depths[0] - self.between(0, 2), -1)

    def subnormal_operand(self) -> None:
        """Times a large one, with a term as far below as alignment reaches."""
        side, lane = self.between(0, 1), self.put(self.anchor(), 1)
        small, large = self.ranges[side], self.ranges[1 - side]
        exponents = self.between(small.lowest, small.normal - 1), large.highest - self.between(0, 2)
        (self.a, self.b)[side][lane] = self.sign * small.value(self.significand(), exponents[0])
        (self.b, self.a)[side][lane] = large.value(self.significand(), exponents[1])
        top = sum(exponents) + self.shifts[lane // max(self.blocks)]
        self.set_c(top - self.between(0, self.depths[0]), self.any_sign())

    def floored(self) -> None:
        """Likewise at the bottom of the result's range, where the exponent may have a floor."""
        if self.floor is None:
            self.tiny()
            return
        nearest = self.unit.rounding.startswith("nearest")
        self.put(self.result.lowest - nearest, 1, plain=True)
        bit = self.floor - self.depths[0] - self.random.choice((0, 1))
        self.put(bit, 1 if nearest else -1, plain=True)

    def tiny(self) -> None:
        """Subnormal operands, products and results."""
        edge = self.random.choice((self.result.lowest, self.result.normal, self.low + 2))
        plain = self.chance(0.3)
        for _ in range(self.between(1, 4)):
            self.put(edge + self.between(-3, 2), self.any_sign(), plain)
        if self.chance(0.6):
            self.set_c(edge + self.between(-3, 1), self.any_sign())

    def underflowing(self) -> None:
        """The smallest normal, less a little. Or a little more than it, less itself."""
        if self.chance(0.3):
            self.set_c(self.result.normal, 1)
            self.put(self.result.normal, -1, plain=True)
            return
        self.set_c(self.result.normal, 1, 1.0)
        self.put(self.result.lowest - self.between(0, 3), -1, self.chance(0.5))

    def huge(self) -> None:
        """Products and sums at and past the top of the range, some of which come back."""
        top = self.result.highest
        for _ in range(self.between(1, 2)):
            below = self.random.choice((-1, 0, 0, 1, self.result.man_bits + self.between(0, 2)))
            lane = self.put(top - below, 1, self.chance(0.5))
            if self.chance(0.25):
                self.oppose(lane)
        self.set_c(top, self.random.choice((1, 1, -1)))

    def zeros(self) -> None:
        """Zero products with large factors, and zeros of one sign throughout."""
        if self.low < self.result.lowest - 1 and self.chance(0.3):  # a sum that underflows
            self.put(self.result.lowest - 3, -self.sign)
            return
        if self.chance(0.5):
            self.a = [
                self.random.choice((-0.0, -0.0, -self.ranges[0].value(1, -999)))
            ] * self.length
            self.b = [self.random.choice((0.0, self.ranges[1].value(1, -999), 1.0))] * self.length
            self.c = self.random.choice((-0.0, -0.0, 0.0, -self.addend.value(1, -999)))
            return
        lane = self.put(self.high, 1)
        self.random.choice([self.a, self.b])[lane] *= 0
        if self.scale_formats and self.scale_formats[0].min <= 0 and self.chance(0.5):
            self.a[lane] = self.b[lane] = 1.0
            self.scales[0][lane // self.blocks[0]] = 0.0
        top = self.between(self.low, min(self.low + 12, self.high))
        self.put(top, 1)
        self.set_c(top - self.between(0, 20), self.any_sign())

    def special(self) -> None:
        """One or two infinities or NaNs, among large terms and zeros."""
        self.put(self.random.choice((self.high, 0)), 1)
        places: list[tuple[list[float], Format]] = []
        places += zip((self.a, self.b), self.unit.elements, strict=True)
        places += zip(self.scales, self.scale_formats, strict=False)
        addend = [self.c]
        places = [(addend, self.unit.fmt), *(each for each in places if each[1].has_nan)]
        for _ in range(self.between(1, 2)):
            values, fmt = self.random.choice(places)
            lane = self.random.randrange(len(values))
            if (values is self.a or values is self.b) and self.chance(0.7):
                self.a[lane] = self.b[lane] = self.ranges[0].value(1, 0)
            infinite = fmt.has_infinity and self.chance(0.7)
            values[lane] = self.any_sign() * math.inf if infinite else math.nan
        self.c = addend[0]


_STYLES = (
    *(_Builder.cancelling, _Builder.nudged, _Builder.spread, _Builder.floored),
    *(_Builder.huge, _Builder.zeros, _Builder.special, _Builder.tiny),
    *(_Builder.cancelling, _Builder.nudged, _Builder.carrying, _Builder.small_addend),
    *(_Builder.subnormal_operand, _Builder.zeros, _Builder.nudged, _Builder.underflowing),
)


def hard_dots(unit: MatrixUnit, count: int, length: int, random: np.random.Generator) -> Dots:
    """Each 16 rows have every kind."""
    return _dots(unit, [_STYLES[i % len(_STYLES)] for i in range(count)], length, random)


def ordinary_dots(unit: MatrixUnit, count: int, length: int, random: np.random.Generator) -> Dots:
    """For the kernels' fastest loops, which hand over near an extreme or special value."""
    return _dots(unit, [_Builder.ordinary] * count, length, random)


def _dots(
    unit: MatrixUnit,
    styles: list[Callable[[_Builder], None]],
    length: int,
    random: np.random.Generator,
) -> Dots:
    builder = _Builder(unit, length, Random(int(random.integers(2**63))))
    a, b, c, *scales = map(np.array, zip(*map(builder.row, styles), strict=True))
    a, b = (_in_format(x, fmt) for x, fmt in zip((a, b), unit.elements, strict=True))
    return Dots(unit, a, b, c[:, 0], (scales[0], scales[1]) if unit.is_block_scaled else None)


def _in_format(x: Floats, fmt: Format) -> Floats:
    return x if fmt.has_negative_zero else x + 0.0
