"""Questions that assume no model. Each shows one thing about how a subject sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from qref import Float, Format
from qref._formats.units.base import FLOAT32

from ..edges import addends_alone
from ..models import differ
from ..operands import Aim, Matrix, Operands, Pair, hard, padded, span_of, values_of
from ..subject import Ask
from ..trial import Call
from .formats import formats_holding

_HEAD = 4  # the terms that stay at the start of a sum while another moves along it
_LONGEST = 512  # at first. A trial has longer sums, and shows whether to look further.
_MOST_BOUNDARIES = 4


@dataclass
class Seen:
    calls: list[Call] = field(default_factory=list)  # which any model must fit
    is_repeatable: bool = True
    totals: list[Format] = field(default_factory=list)  # that c may be rounded to
    terms: list[Format] = field(default_factory=list)  # and a product, or a sum of them
    depths: list[int] = field(default_factory=list)  # to which a small term is kept
    boundaries: list[int] = field(default_factory=list)  # where a block or a run may start
    flushed: list[tuple[str, Float]] = field(default_factory=list)  # an operand, and what it takes


def probe(ask: Ask, inputs: Pair, random: Generator) -> Seen:
    seen, aim = Seen(), Aim(inputs, (FLOAT32,), (10, 23))

    def call(operands: Operands) -> Call:
        operands = padded(operands, aim.granule)
        return Call(operands, ask(operands))

    seen.calls.append(call(addends_alone(random)))
    seen.totals = formats_holding(seen.calls[0].got) or [FLOAT32]

    wide = [hard(random, aim, (32, length, 24), aim.reach) for length in (1, 1, 1, 2, 3)]
    alone = [call(operands._replace(c=np.zeros_like(operands.c))) for operands in wide]
    seen.calls += alone
    for calls in (alone[:3], alone):
        seen.terms += formats_holding(np.stack([each.got for each in calls]))
    seen.is_repeatable = not differ(ask(alone[-1].operands), alone[-1].got).any()

    aim = aim._replace(formats=tuple(dict.fromkeys([seen.totals[0], *seen.terms[:1]])))
    for operands, small in _beside_cancelling(aim):
        kept = (call(operands).got == small) & (small != 0)
        if not kept.all() and kept.flat[0]:
            seen.depths.append(int(kept.argmin()) - 1)
    aim = aim._replace(depths=(*seen.depths, *(span_of(fmt).fraction_bits for fmt in aim.formats)))

    for level in aim.inside() + aim.ends()[:4]:
        seen.calls += [call(hard(random, aim, (32, length, 24), level)) for length in (1, 2, 3)]
    seen.calls += probe_order(ask, aim, random, seen, _LONGEST)
    seen.flushed = _flushed(ask, inputs)
    return seen


def probe_order(ask: Ask, aim: Aim, random: Generator, seen: Seen, longest: int) -> list[Call]:
    """Adds to the boundaries that were seen, and gives the calls that show the new ones."""
    places = [*range(_HEAD, 8), *(1 << n for n in range(3, (longest - 1).bit_length())), longest]
    crossings: dict[int, list[Call]] = {}
    for level, reach in zip(aim.inside(), (places, places[:10]), strict=True):
        operands = hard(random, aim, (32, _HEAD + 1, 16), level)
        crossings |= islice(_boundaries(ask, operands, aim.granule, reach), _MOST_BOUNDARIES)
    new = crossings.keys() - seen.boundaries
    seen.boundaries = sorted({*seen.boundaries, *new})
    return [call for place in sorted(new) for call in crossings[place]]


def _operands(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Operands:
    return Operands(*(np.array(x, np.float32) for x in (a, b, c)))


def _beside_cancelling(aim: Aim) -> list[tuple[Operands, Matrix]]:
    """Row j has x - x and x / 2^j, which is a third product or else c. If the sum is aligned to x,
    the small term lasts for as many rows as there are alignment bits."""
    (x, y), top = map(span_of, aim.inputs), aim.inside()[0][1]
    wanted = top - np.arange(60)
    of_a = np.clip(wanted - np.clip(top // 2, y.least, y.greatest), x.least, x.greatest)
    of_a = np.clip(wanted - np.clip(wanted - of_a, y.least, y.greatest), x.least, x.greatest)
    of_b = wanted - of_a
    count = int((of_b >= y.least).sum())
    a, b = np.ldexp(1.0, of_a[:count]), np.ldexp(1.0, of_b[:count])
    large = np.ones(count)
    left = values_of(np.stack([a, a[0] * large, -a[0] * large], 1), aim.inputs[0])
    right = values_of(np.stack([b, b[0] * large, b[0] * large]), aim.inputs[1], 0)
    # Column j goes with row j, but only the first column is needed while b's range is not.
    count = int((b == b[0]).sum())
    small = np.ldexp(1.0, wanted).astype(np.float32)[:, None]
    by_product = _operands(left[:count], right[:, :1], np.zeros((count, 1)))
    by_c = _operands(np.tile(left[:1, 1:], (60, 1)), right[1:, :1], small)
    return [(by_product, small[:count]), (by_c, small)]


def _boundaries(
    ask: Ask, operands: Operands, granule: int, places: Sequence[int]
) -> Iterator[tuple[int, list[Call]]]:
    """The last term moves away from the others, with zeros between. Results stay as they are until
    it crosses into another block or run, so bisection finds each crossing, and a call either side.
    """
    a, b, c = operands

    @cache
    def at(place: int) -> Call:
        count, gap = len(a) if place <= 512 else 8, [_HEAD] * (place - _HEAD)
        left = np.insert(a[:count, : _HEAD + 1], gap, 0, 1)
        moved = padded(Operands(left, np.insert(b[: _HEAD + 1], gap, 0, 0), c[:count]), granule)
        return Call(moved, ask(moved))

    def alike(first: int, second: int) -> bool:
        later = at(second).got  # as values, since more zeros may change the sign of a zero
        return np.array_equal(at(first).got[: len(later)], later, equal_nan=True)

    for lo, end in pairwise(places):
        while not alike(lo, end):
            hi = end
            while hi - lo > 1:
                middle = (lo + hi) // 2
                lo, hi = (middle, hi) if alike(lo, middle) else (lo, middle)
            yield hi, [at(lo), at(hi)]
            lo = hi


def _flushed(ask: Ask, inputs: Pair) -> list[tuple[str, Float]]:
    """An operand whose largest subnormal gives zero, where half its smallest normal would not."""
    found = []
    for name, fmt, other in zip("ab", inputs, reversed(inputs), strict=True):
        if isinstance(fmt, Float) and isinstance(other, Float) and fmt.subnormals is True:
            small = np.array([[fmt.smallest_normal / 2], [fmt.smallest_normal]])
            large = values_of(
                np.array([[2.0, 1.0]]) * min(1 / fmt.smallest_normal, other.max / 2), other
            )
            a, b = values_of(small, fmt), large
            a, b = (a, b) if name == "a" else (b.T, a.T)
            got = ask(_operands(a, b, np.zeros((2, 2))))
            if fmt.man_bits and got[0, 0] == 0 and got[1, 1] != 0:
                found.append((name, replace(fmt, subnormals="flush")))
    return found
