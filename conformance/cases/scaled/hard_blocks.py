"""Full blocks that expose the faults of a block quantizer's circuit or kernel.

Each lane in turn holds the amax, which is at or beside a point where the scale changes. The other
elements are at or beside the element's values and boundaries, under the scale that the block gets.
A rule with a zero point or a search has more that can go wrong, and gets blocks for that too.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

import qfast
from qref import Format, Scaled
from qref._core.exact import exact
from qref._rounding.precision import Precision
from qref._scale_rules.base import Block, BlockScale, DefinedRule

from ...expected.answers import rounded
from ...expected.intervals import Floats, most_precision
from ..inputs import element_points, generator_for

_FLOAT64 = Precision("float64")
_OUTWARD = ("toward_zero", "toward_positive")
_ELEMENTS = 1 << 16
_ORDINARY_BINADES = 16  # that of an e4m3 scale, which is zero a little further down
_MOST_TRIALS = 2048  # of a multiplier on a block, in making a set's close calls


class HardBlocks(NamedTuple):
    rows: Floats
    tensor_amax: Floats  # for each row. It matters only under a two-level rule


def reach_of(fmt: Scaled) -> float:
    """The amax of a tensor whose tensor scale is 1."""
    return fmt.max * float(fmt._rule._usual_scale(fmt.scale))


def amax_per_scale(fmt: Scaled) -> float:
    """Where scaling rounds. Under minmax, that is in a block of one sign."""
    span = fmt.max - fmt.min
    return {"minmax": span, "symmetric": span / 2}.get(fmt.rule, fmt.max)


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
    rows = maker.with_extreme_spans(maker.for_the_rule(rows, tensor_amax))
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
    return maker.for_the_rule(rows * random.choice([-1.0, 1.0], rows.shape), tops)


def rule_blocks(fmt: Scaled, dtype: torch.dtype, count: int, length: int, seed: int) -> Floats:
    """For a zero point or a search. Their amaxes are below `reach_of(fmt)`."""
    maker = _MakerForDtype(fmt, dtype, generator_for(seed, fmt, dtype, "rule blocks"))
    random, tops = maker.random, maker.snapped(np.full(count, reach_of(fmt)))
    sizes = np.minimum(tops, 2.0**10) * 2.0 ** -random.uniform(0, 10, count)
    rows = maker.snapped(random.uniform(-1, 1, (count, length)) * sizes[:, None])
    return maker.with_extreme_spans(maker.for_the_rule(rows, tops))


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
        reach, ordinary = reach_of(self._fmt), self.random.uniform(1, 2, 4)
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
            usual = float(fmt._rule._usual_scale(fmt.scale))
            unit = top / usual if fmt._rule._has_tensor_scale else amax_per_scale(fmt)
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
        search = self._fmt.search
        multipliers = np.ones(len(amax)) if search is None else random.choice(search, len(amax))
        facts = np.column_stack([amax, tensor_amax, multipliers]).tolist()
        scale = np.array([[self._scale(*each)] for each in facts])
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

    def _chosen(self, ends: list[float], tensor_amax: float, multiplier: float) -> BlockScale:
        rule, amax = self._fmt._rule, exact(max(map(abs, ends)))
        assert isinstance(rule, DefinedRule)
        block = Block(list(map(exact, ends)), amax, exact(tensor_amax), None, exact(multiplier))
        return rule._apply(block, self._fmt, _FLOAT64)

    def _scale(self, amax: float, tensor_amax: float, multiplier: float) -> float:
        chosen = self._chosen([amax], tensor_amax, multiplier)
        if chosen.zero_point is not None:
            return float(chosen.scale)
        quotient = chosen.divide(exact(amax))
        return (
            1.0 if quotient.is_zero or quotient.kind != "finite" else float(amax / quotient.value)
        )

    @np.errstate(all="ignore")
    def for_the_rule(self, rows: Floats, tensor_amax: Floats) -> Floats:
        """Changes some of the finite `rows`, if the rule has a zero point or a search."""
        random, search = self.random, self._fmt.search or ()
        if self._fmt._rule._has_zero_point:
            some = random.random(len(rows)) < 7 / 8
            rows[some] = self._spans(np.abs(rows[some]).max(1, keepdims=True), rows.shape[1])
        if len(search) > 1:
            few = random.permutation(len(rows))[: min(len(rows) // 2, _MOST_TRIALS // len(search))]
            rows[few] = self._close_calls(rows[few], tensor_amax[few])
        return rows

    def with_extreme_spans(self, rows: Floats) -> Floats:
        """For a zero point, the first rows get spans that overflow, nearly do, or are subnormal."""
        if not self._fmt._rule._has_zero_point:
            return rows
        most, least, normal = self._most, self._least, self._source.smallest_normal
        tie = math.ldexp(1, math.frexp(most)[1] - self._precision - 1)
        ends = [(most, most), (most, tie), (tie / 2, most), (most / 2, most / 2), (most, 0)]
        ends += [(least, least), (0, least), (least * 23, least * 400), (normal, normal * 2.5)]
        for row, (below, above) in zip(rows, ends, strict=False):
            share = np.append([-1, 1], self.random.uniform(-1, 1, len(row)))[: len(row)]
            row[:] = self.random.permutation(
                self.snapped(share * np.where(share < 0, below, above))
            )
        return rows

    def _spans(self, span: Floats, length: int) -> Floats:
        """Blocks that reach about `span` from end to end. Their zero points are often at an end of
        the range or at a tie, and so are their elements once the zero point is added."""
        fmt, random, step = self._fmt, self.random, self._fmt.element.smallest_subnormal
        steps, shape = round((fmt.max - fmt.min) / step), (len(span), length)
        wanted = np.nan_to_num(span / (fmt.max - fmt.min))
        down, up = (rounded(fmt.scale, wanted, mode, "saturate") for mode in _OUTWARD)
        power = np.ldexp(0.5, np.frexp(wanted)[1]) * (wanted > 0)
        scale = self._one_of(power, down, down / 2 + up / 2, wanted, odds=[3, 3, 1, 1])
        whole = random.integers(0, steps, span.shape) * 1.0
        ends = random.choice([0, 0, steps, steps, 0.5, steps - 0.5], span.shape)
        zero = self._one_of(whole + 0.5, whole, ends, whole + random.random(), odds=[4, 1, 4, 1])
        lo, hi = (
            self._one_of(self.snapped(end), self._nudged(end), odds=[1, 1])
            for end in (-zero * scale * step, (steps - zero) * scale * step)
        )
        places = random.integers(0, steps, shape) + random.choice([0, 0.5, 0.5], shape)
        unit = step * rounded(fmt.scale, scale, "nearest_even", "saturate")
        x = self._one_of(
            self._nudged(np.nan_to_num((places - np.rint(zero)) * unit)),
            np.where(random.random(shape) < zero / steps, lo, hi) * random.random(shape),
            random.choice([-1, 1], shape) * span * 2.0 ** -random.uniform(0, 70, shape),
            random.choice([-0.0, 0.0], shape),
            odds=[20, 4, 2, 1],
        ).clip(lo, hi)
        index, lane = np.arange(len(x)), random.permutation(len(x)) % length
        x[index, (lane + random.integers(1, max(length, 2), len(x))) % length] = lo[:, 0]
        x[index, lane] = hi[:, 0]
        # Some blocks of one sign stay away from zero, which their span must take in all the same.
        far = np.where(zero == 0, hi, lo) * (
            (zero % steps == 0) & (random.random(span.shape) < 0.5)
        )
        return self.snapped(np.where(np.abs(x) < np.abs(far) / 4, far / 2, x))

    def _close_calls(self, rows: Floats, tensor_amax: Floats) -> Floats:
        """Moves an element of each block to where its two best multipliers tie, if there is such
        a place. Half of the blocks are first thinned out, which makes that likelier."""
        random, index, element = self.random, np.arange(len(rows)), self._fmt.element
        lo, hi = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
        inner, size = (lo < rows) & (rows < hi), np.maximum(np.maximum(-lo, hi), self._least)
        kept = random.choice([len(rows.T), len(rows.T), 3, 0], lo.shape)
        rows = np.where(inner & (random.random(rows.shape) * len(rows.T) >= kept), 0, rows)
        lane = (inner * random.random(rows.shape)).argmax(1)
        facts = list(zip(np.hstack([lo, hi]).tolist(), tensor_amax.tolist(), strict=True))
        grids = [[self._grid(*each, m) for each in facts] for m in self._fmt.search or ()]
        units, zeros = np.moveaxis(np.array(grids).reshape(len(grids), -1, 2, 1), 2, 0)

        def values(x: Floats, which: Any = ...) -> Floats:
            quotients = np.nan_to_num(x / units[which]) + zeros[which]
            q = rounded(element, quotients, "nearest_even", "saturate")
            return (q - zeros[which]) * units[which] / size

        squares = (values(rows) - rows / size) ** 2
        squares[:, index, lane] = 0
        errors = np.nan_to_num(squares.sum(2), nan=np.inf)
        best = errors.argmin(0), index
        rival = np.where((units == units[best])[..., 0], np.inf, errors).argmin(0), index
        tries = self._one_of(lo, hi, odds=[1, 1]) * random.random((len(rows), 16))
        a, b = values(tries, best), values(tries, rival)
        x = ((a + b) / 2 + (errors[rival] - errors[best])[:, None] / (2 * (b - a))) * size
        fits = (lo < x) & (x < hi) & (values(x, best) == a) & (values(x, rival) == b)
        found = np.flatnonzero(fits.any(1) & inner.any(1))
        rows[found, lane[found]] = x[found, fits[found].argmax(1)]
        return self.snapped(rows)

    def _grid(self, ends: list[float], tensor_amax: float, multiplier: float) -> list[float]:
        """What a step of 1 in the element is worth, and the zero point."""
        chosen = self._chosen(ends, tensor_amax, multiplier)
        if chosen.zero_point is not None:
            return [float(chosen.scale), float(chosen.zero_point)]
        least = self._fmt.element.smallest_normal
        return [float(_FLOAT64.number(chosen.multiply(exact(least)))) / least, 0]


class _MakerForDtype(_Maker):
    """It rounds nothing with qfast, whose own faults could otherwise spoil its test."""

    def __init__(self, fmt: Scaled, dtype: torch.dtype, random: np.random.Generator) -> None:
        super().__init__(fmt, qfast.get_format(dtype), random)
        self._dtype = dtype

    def snapped(self, x: Floats) -> Floats:
        held = torch.from_numpy(np.clip(x, -self._most, self._most)).to(self._dtype)
        return held.double().numpy()
