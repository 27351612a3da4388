"""Full blocks that expose the faults of a block quantizer's circuit or kernel.

Each lane in turn holds the amax, which is at or beside a point where the scale changes. The other
elements are at or beside the element's values and boundaries, under the scale that the block gets.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

import qfast
from qref import Format, Scaled
from qref._core.exact import exact
from qref._rounding.precision import Precision
from qref._scale_rules.base import Block, DefinedRule

from ...expected.answers import rounded
from ...expected.intervals import Floats, most_precision
from ..inputs import element_points, generator_for

_ELEMENTS = 1 << 16
_ORDINARY_BINADES = 16  # that of an e4m3 scale, which is zero a little further down


class HardBlocks(NamedTuple):
    rows: Floats
    tensor_amax: Floats  # for each row. It matters only under a two-level rule


def hard_blocks(fmt: Scaled, source: Format, length: int, seed: int) -> HardBlocks:
    """A block in each row, of values of `source`. Neighbouring rows have little in common."""
    maker = _Maker(fmt, source, generator_for(seed, fmt, source, "hard blocks"))
    random, count = maker.random, min(max(_ELEMENTS // length, 4 * length), 4096)
    with np.errstate(all="ignore"):
        tensor_amax = maker.tensor_amaxes(count)
        amax = maker.amaxes(tensor_amax)
        rows = maker.elements(amax, tensor_amax, length)
    index = np.arange(count)
    rows[index, index % length] = amax
    rows *= random.choice([-1.0, 1.0], rows.shape)
    rows[index, index % length] = amax * (-1.0) ** (index // length)
    # The amax twice, in lanes that meet at some level of a tree of comparators.
    twice = index[random.random(count) < 1 / 8]
    twin = twice % length ^ 1 << random.integers(0, max((length - 1).bit_length(), 1), len(twice))
    rows[twice, twin % length] = amax[twice] * random.choice([-1, 1], len(twice))
    # Blocks of one sign, and then blocks of zeros.
    for sign in (1, -1):
        chosen = random.random(count) < 1 / 32
        rows[chosen] = sign * np.abs(rows[chosen])
    rows = np.vstack([rows, np.zeros((2, length)) * [[1], [-1]], rows[:6] * 0])
    rows = maker.snapped(rows if source.min < 0 else np.abs(rows))

    specials = [math.nan] * 2 * source.has_nan + [math.inf, -math.inf] * source.has_infinity
    spoiled = np.resize(rows[:count], (len(specials) * length, length))
    places = np.arange(len(spoiled))
    spoiled[places, places % length] = qfast.quantize(np.repeat(specials, length), source)
    tensor_amax = np.concatenate(
        [tensor_amax, tensor_amax[:8], np.resize(tensor_amax, len(spoiled))]
    )
    rows = np.vstack([rows, spoiled])
    # With no zero in the source, a block of zeros has become one of its smallest values.
    tensor_amax = np.maximum(tensor_amax, np.where(np.isfinite(rows), np.abs(rows), 0).max(1))
    order = random.permutation(len(rows))
    return HardBlocks(rows[order], tensor_amax[order])


def ordinary_blocks(fmt: Scaled, dtype: torch.dtype, count: int, top: float, seed: int) -> Floats:
    """Hard elements and blocks of zeros, in blocks whose amaxes are from `top` to a little less."""
    assert isinstance(fmt.block, int)
    maker = _MakerForDtype(fmt, dtype, generator_for(seed, fmt, dtype, top, "ordinary blocks"))
    random, tops = maker.random, maker.snapped(np.full(count, top))
    with np.errstate(all="ignore"):
        amax = maker.amaxes(tops)
        plain = maker.snapped(tops * 2.0 ** -random.uniform(0, _ORDINARY_BINADES, count))
        least = top * 2.0 ** -(_ORDINARY_BINADES * (1 + fmt._rule._is_exact))
        amax = np.append(tops[0], np.where(amax < least, plain, amax)[1:])
        rows = maker.elements(amax, tops, fmt.block)
    rows[np.arange(count), np.arange(count) % fmt.block] = amax
    rows[random.integers(1, count, count // 32)] = 0
    return rows * random.choice([-1.0, 1.0], rows.shape)


class _Maker:
    def __init__(self, fmt: Scaled, source: Format, random: np.random.Generator) -> None:
        self._fmt, self._source, self.random = fmt, source, random
        self._least, self._most = source.smallest_subnormal, source.max
        self._precision = most_precision(source)

    def snapped(self, x: Floats) -> Floats:
        return qfast.quantize(
            np.clip(x, -self._most, self._most), self._source, overflow="saturate"
        )

    def _nudged(self, x: Floats) -> Floats:
        """Unchanged, or with one bit added or taken away: the source's last, or any other."""
        random, last = self.random, self._precision - 1
        below = np.where(random.random(x.shape) < 0.25, last, random.integers(0, last + 1, x.shape))
        step = np.ldexp(random.choice([-1.0, 0.0, 1.0, 1.0], x.shape), np.frexp(x)[1] - 1 - below)
        return self.snapped(np.where(x == 0, 0, x + step))

    def _anywhere(self, shape: tuple[int, ...]) -> Floats:
        return 2.0 ** self.random.uniform(math.log2(self._least), math.log2(self._most), shape)

    def _one_of(self, *choices: Any, odds: list[float]) -> Floats:
        which = self.random.choice(len(choices), choices[0].shape, p=np.divide(odds, sum(odds)))
        return np.choose(which, choices)

    def tensor_amaxes(self, count: int) -> Floats:
        if not self._fmt._rule._has_tensor_scale:
            return np.full(count, self._most)
        # With the first two, the tensor scale is a power of two, and ties are exact.
        reach, ordinary = self._fmt.max * self._fmt.scale.max, self.random.uniform(1, 2, 4)
        ends = [self._most, self._source.smallest_normal * reach]
        sizes = [reach, reach, reach / 256, *(ordinary * [1, 64, 2**-7, 2**14]), *ends]
        return self.random.choice(self.snapped(np.maximum(sizes, self._least)), count)

    def amaxes(self, tensor_amax: Floats) -> Floats:
        fmt, random, count = self._fmt, self.random, len(tensor_amax)
        if fmt._rule._is_exact:
            # The rules change the scale at a power of two, at the element's largest value, or
            # where that would round up.
            changes = [1, 1, 2 * math.frexp(fmt.max)[0], 2 - min(fmt.eps, 1) / 2]
            significand = self._one_of(
                random.choice(changes, count), random.uniform(1, 2, count), odds=[2, 1]
            )
            limits = np.multiply([fmt.scale.smallest_subnormal, fmt.scale.max], fmt.max)
            ends = [*limits, self._least, self._source.smallest_normal, self._most]
            size = self._one_of(
                2.0 ** random.integers(-12, 13, count),
                self._anywhere((count,)),
                random.choice(np.clip(ends, self._least, self._most), count)
                * 2.0 ** random.integers(-3, 4, count),
                odds=[2, 2, 1],
            )
            amax = np.ldexp(significand, np.frexp(np.minimum(size, self._most))[1] - 1)
        else:
            scales = np.abs(element_points(fmt.scale, 256, random))
            top = tensor_amax if fmt._rule._has_tensor_scale else np.full(count, 16.0)
            unit = top / fmt.scale.max if fmt._rule._has_tensor_scale else fmt.max
            amax = self._one_of(
                random.choice(scales, count) * unit,
                top * 2.0 ** -random.uniform(0, 22, count),
                self._anywhere((count,)),
                top,
                odds=[20, 8, 1, 1],
            )
        return np.clip(self._nudged(np.minimum(amax, self._most)), self._least, tensor_amax)

    def elements(self, amax: Floats, tensor_amax: Floats, length: int) -> Floats:
        """Magnitudes, up to each row's amax."""
        random, shape, top = self.random, (len(amax), length), amax[:, None]
        scale = np.array(list(map(self._scale, amax.tolist(), tensor_amax.tolist())))[:, None]
        points = np.abs(element_points(self._fmt.element, 256, random))
        boundaries = points[
            rounded(self._fmt.element, points, "nearest_even", "standard") != points
        ]
        points = np.concatenate([points, boundaries, boundaries])
        x = self._one_of(
            self._nudged(np.nan_to_num(random.choice(points, shape) * scale)),
            random.random(shape) * top,
            top * 2.0 ** -random.uniform(0, 70, shape),  # a long shift may wrap around
            self._anywhere(shape),
            np.zeros(shape),
            odds=[20, 4, 3, 1, 2],
        )
        # In most rows the amax stands alone in its binade, so a lane that is skipped shows. In
        # others it has rivals that differ in a low bit, or the rest are zeros.
        style = random.choice(3, top.shape, p=[0.7, 0.25, 0.05])
        limit = np.where(style == 0, np.nextafter(np.ldexp(0.5, np.frexp(top)[1]), 0), top)
        x = np.where(x > limit, random.random(shape) * limit, x)
        rivals = (style == 1) & (random.random(shape) < 0.1)
        x = np.where(rivals, self._nudged(np.broadcast_to(top, shape)), x * (style != 2))
        return np.minimum(self.snapped(x), top)

    def _scale(self, amax: float, tensor_amax: float) -> float:
        rule, largest = self._fmt._rule, exact(amax)
        assert isinstance(rule, DefinedRule)
        block = Block([largest], largest, exact(tensor_amax))
        quotient = rule._apply(block, self._fmt, Precision("float64")).divide(largest)
        return (
            1.0 if quotient.is_zero or quotient.kind != "finite" else float(amax / quotient.value)
        )


class _MakerForDtype(_Maker):
    """It rounds nothing with qfast, whose own faults could otherwise spoil its test."""

    def __init__(self, fmt: Scaled, dtype: torch.dtype, random: np.random.Generator) -> None:
        super().__init__(fmt, qfast.get_format(dtype), random)
        self._dtype = dtype

    def snapped(self, x: Floats) -> Floats:
        held = torch.from_numpy(np.clip(x, -self._most, self._most)).to(self._dtype)
        return held.double().numpy()
