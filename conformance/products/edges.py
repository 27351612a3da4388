"""Operands for the cases that drawn ones seldom reach."""

from itertools import product

import numpy as np
from numpy.random import Generator

from qref import Scaled
from qref._formats.units.base import FLOAT32

from .operands import Aim, Operands, addends, hard, padded, span_of, values_of


def addends_alone(random: Generator) -> Operands:
    """With no products, the result is c as the accumulator holds it. c is in every binade."""
    exponents = np.arange(-149, 128)[:, None]
    shape = len(exponents), 4
    last, ends = np.ldexp(1.0, -random.integers(1, 24, shape)), [1, 2 - 2.0**-23]
    significands = [np.tile(ends, (shape[0], 1)), 1 + last, 2 - last, 1 + random.random(shape)]
    c = values_of(np.ldexp(np.hstack(significands), exponents), FLOAT32)
    c = np.hstack([c, -c])
    return Operands(np.zeros((len(c), 1), np.float32), np.zeros((1, c.shape[1]), np.float32), c)


def ladder(aim: Aim, level: int) -> Operands:
    """A term of one or two bits, from 2^level up, and a power of two at every depth below it.

    At the bottom of the range the first is a value or a tie, so the result tells whether the second
    was dropped. A floor on the exponent shows in little else.
    """
    x, y = map(span_of, aim.inputs)
    of_y = min(max(level // 2, y.least_normal), y.greatest - 3)
    of_x = min(max(level - of_y, x.least), x.greatest)
    a = [
        (first * 2.0**of_x, sign * 2.0 ** max(of_x - step, x.least))
        for first, sign, step in product((1, 1.5), (1, -1), range(24))
    ]
    b = [
        (2.0 ** (of_y + up), 2.0 ** max(of_y - down, y.least))
        for up, down in product(range(4), (0, 4, 8, 12, 16, 24))
    ]
    left, right = values_of(np.array(a), aim.inputs[0]), values_of(np.array(b), aim.inputs[1])
    c = np.zeros((len(a), len(b)), np.float32)
    return padded(Operands(left, np.ascontiguousarray(right.T), c), aim.granule)


def _split(aim: Aim, level: int) -> tuple[int, int]:
    """Exponents for a and b that add up to `level`, as nearly as their formats allow."""
    x, y = map(span_of, aim.inputs)
    of_y = min(max(level // 2, level - x.greatest, y.least), y.greatest)
    return min(max(level - of_y, x.least), x.greatest), of_y


def carries(random: Generator, aim: Aim, shape: tuple[int, int, int]) -> Operands:
    """Terms of one sign and binade, with significands near 2, and in some rows a small one.

    Their sum grows as far above the alignment as it can. Where the result has more bits than the
    alignment keeps, no other sum is rounded at all.
    """
    rows, length, columns = shape
    of_x, of_y = _split(aim, aim.inside()[0][1] - length.bit_length() - 3)
    signs = random.choice([-1.0, 1.0], (rows, 1))
    a, b, c = (
        2 - random.random(size) * random.choice([1 / 64, 1 / 4], (size[0], 1))
        for size in ((rows, length), (columns, length), (rows, columns))
    )
    chosen = np.flatnonzero(random.random(rows) < 0.5)
    place = int(random.integers(length))
    a[chosen, place] *= 0.5 ** random.integers(1, max(aim.depths) + 1, len(chosen))
    b[:, place] *= 0.5 ** (random.integers(16, size=columns) * random.integers(2, size=columns))
    c *= signs * 2.0 ** (of_x + of_y) * random.choice([0, 2.0**-6, 1, 1], c.shape)
    left = values_of(a * signs * 2.0**of_x, aim.inputs[0])
    right = values_of(b.T * 2.0**of_y, aim.inputs[1], 0)
    return padded(Operands(left, right, values_of(c, aim.formats[0])), aim.granule)


def heap(random: Generator, aim: Aim, shape: tuple[int, int, int]) -> Operands:
    """Many of the largest products, and then a tiny one. Some rows then take the heap away again.

    With narrow inputs, only a running sum is large enough to push a product past the last bit.
    """
    rows, length, columns = shape
    (x, y), (of_x, of_y) = map(span_of, aim.inputs), _split(aim, aim.inside()[0][1])
    places, small = np.arange(length), int(random.choice([length - 1, length // 2, length // 2]))
    counts = np.ceil(small ** np.minimum(random.random((rows, 1)) * 1.3, 1))
    undone = (places > small) & (places <= small + counts) & (random.random((rows, 1)) < 0.5)
    a = (1.0 * (places < counts) - undone) * random.choice([-1.99, -1, 1, 1.99], (rows, 1))
    a, b = a * 2.0**of_x, np.tile(random.choice([1, 1.99], columns) * 2.0**of_y, (length, 1))
    for line, span, largest in ((a[:, small], x, of_x), (b[small], y, of_y)):
        least = max(span.least, largest - 24)
        above = (random.random(len(line)) ** 2 * (largest - least + 1)).astype(np.int32)
        line[:] = np.ldexp(random.choice([-1.0, 1.0], len(line)), least + above)
    left, right = values_of(a, aim.inputs[0]), values_of(b, aim.inputs[1], 0)
    return padded(Operands(left, right, np.zeros((rows, columns), np.float32)), aim.granule)


def climb(random: Generator, aim: Aim, shape: tuple[int, int, int]) -> Operands:
    """Products of one sign, as large as the range allows, with small ones strewn among them.

    The sum passes through every binade on its way up, and meets small terms in each. Where c is
    added last, nothing else shows how narrow inputs are summed. Every third row comes down again.
    """
    rows, length, columns = shape
    spans, top = list(map(span_of, aim.formats)), aim.inside()[0][1]
    # One level at which the sum passes each format's end, and one at which it stays inside.
    ends = (span.greatest - length.bit_length() - room for span in spans for room in (0, 2))
    levels = np.resize(sorted({min(end, top) for end in ends}, reverse=True), (rows, 1))
    of_x, of_y = _split(aim, int(levels.max()))
    a = np.ldexp(np.full((rows, length), -1.999), of_x + levels - levels.max())
    b = np.ldexp(np.full((columns, length), -1.999), of_y)
    a[1::3, length // 2 :] *= -1
    a[2::3] *= -1
    b[1::2] *= -1
    # The others end at many heights, since a rounding may show only just past a power of two.
    for x in (a[3:], b[2:]):
        x *= 1 - random.random(x.shape) * random.random((len(x), 1))
    small, least = random.permutation(length)[: length // 32 + 2], 0
    for x, fmt, largest in zip((a, b), aim.inputs, (of_x, of_y), strict=True):
        lowest, size = max(span_of(fmt).least, largest - 24), (len(x), len(small))
        above = random.random(size) ** 2 * (largest - lowest + 1)
        x[:, small] = np.copysign(2.0 ** (lowest + above), x[:, small])
        least += lowest
        if not isinstance(fmt, Scaled) and fmt.min >= 0:
            np.abs(x, out=x)
    # Beside this c the least products are rounded, once for each run.
    beside = min(least + spans[0].fraction_bits + 3, spans[0].greatest - 2)
    c = np.ldexp(1 + random.random((rows, columns)), beside) * (np.arange(columns) % 3 == 1)
    left, right = values_of(a, aim.inputs[0]), values_of(b.T, aim.inputs[1], 0)
    return padded(Operands(left, right, values_of(c, aim.formats[0])), aim.granule)


def with_tensor_scales(random: Generator, aim: Aim, scales: tuple[float, float]) -> Operands:
    """a and b have these tensor scales, which come from their largest values."""
    factors = hard(random, aim, (12, 80, 8), aim.inside()[1])[:2]
    for x, fmt, scale, axis in zip(factors, aim.inputs, scales, (-1, 0), strict=True):
        assert isinstance(fmt, Scaled)
        unit = x.astype(np.float64) / (np.abs(x).max() or 1)
        x[:] = values_of(unit * scale * fmt.element.max * fmt.scale.max, fmt, axis)
    return Operands(*factors, addends(random, aim, *factors))


def special(random: Generator, aim: Aim, shape: tuple[int, int, int]) -> Operands:
    """Zeros of both signs, and whichever of infinity and NaN the formats have."""
    operands = hard(random, aim, shape, aim.inside()[1])
    for x, fmt in zip(operands, (*aim.inputs, FLOAT32), strict=True):
        element = fmt.element if isinstance(fmt, Scaled) else fmt
        zeros = [0.0] + [-0.0] * element.has_negative_zero
        others = [np.nan] * fmt.has_nan + [np.inf] * fmt.has_infinity
        others += [-np.inf] * (fmt.has_infinity and fmt.min < 0)
        for numbers, share in ((zeros, 0.5), (others, 0.15 if x is operands.c else 0.3 / shape[1])):
            if numbers:
                chosen = random.random(x.shape) < share / aim.granule ** (numbers is others)
                x[chosen] = random.choice(numbers, int(chosen.sum()))
    if not isinstance(aim.inputs[0], Scaled):
        # Sums of nothing but -0, and of nothing but +0.
        operands.a[:2] = values_of(np.array([[-0.0], [0.0]]), aim.inputs[0])
        operands.b[:, :8] = np.abs(np.nan_to_num(operands.b[:, :8], posinf=0, neginf=0))
        operands.b[:, :8] = values_of(operands.b[:, :8], aim.inputs[1])
    return operands
