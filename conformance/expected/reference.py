"""qref's answers for millions of inputs.

qref takes tens of microseconds a number, but its steps repeat: inputs share their neighbours,
their place between them and their overflow. This calls each step once for each distinct argument,
and only looks up and compares in between. The run audits a sample against `qref.quantize`.
"""

from bisect import bisect_left
from fractions import Fraction
from functools import cache, cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from qref import Format
from qref._core.exact import Exact, exact, power_of_two
from qref._rounding.modes import Draw, chances, round_unbounded, takes_hi
from qref._rounding.overflow import apply_overflow
from qref._rounding.store import store

from .intervals import Floats, as_tuned, interval_at, two_steps_past

Integers = NDArray[np.int64]


_SPECIALS = (0.0, -0.0, np.inf, -np.inf, np.nan)

# K never falls as v grows, and is 0 at 2^-40, so no smaller v needs asking about.
_LEAST_SHARE = -40


class Reference:
    """qref's results for the inputs `x`, in one format.

    Unless `far` is set, all magnitudes well past the range count as one. That is right for every
    overflow rule but `wrap` and `ignore`.
    """

    def __init__(self, fmt: Format, x: Floats, far: bool) -> None:
        self.fmt = fmt = as_tuned(fmt)
        self.x, self._far = x, far
        self._negative = np.signbit(x)
        self._special_keys = np.zeros(len(x), np.int8)
        for key in range(-len(_SPECIALS), 0):
            self._special_keys[same_bits(x, np.array(_SPECIALS[key]))] = key
        self._special = self._special_keys != 0
        self._overflowed = cache(self._apply_overflow)
        magnitudes = np.abs(np.where(self._special, 0, x))
        if not far:
            above, below = (two_steps_past(fmt, abs(limit)) for limit in (fmt.max, fmt.min))
            magnitudes = np.minimum(magnitudes, np.where(self._negative, below, above))
        distinct, self._which = np.unique(magnitudes, return_inverse=True)

        # The intervals that hold an input are numbered. Interval i has endpoints 2i and 2i + 1.
        self._endpoints: list[Fraction] = []
        rows, counts, ordered, start = [], [], distinct.tolist(), 0
        while start < len(ordered):
            found = interval_at(fmt, ordered[start])
            end = bisect_left(ordered, found.hi, start + 1)
            self._endpoints += found.exact[:2]
            rows.append((*found[1:], found.exact.code % 2))
            counts.append(end - start)
            start = end
        table = np.array(rows)
        self._endpoint_values = table[:, :2].ravel()
        interval = np.repeat(np.arange(len(rows)), counts)
        self._lo_endpoint = 2 * interval[self._which]

        lo, _, half, self._step, odd = table[interval].T
        # Exact, since lo is the magnitude with low bits cleared.
        self._rest = np.where(self._step == 0, 0, distinct - lo)
        side = np.where(self._rest == 0, 0, 2 + np.sign(self._rest - half))
        self._place = (4 * side + 2 * odd).astype(np.int8)[self._which] + self._negative
        self._chances: dict[tuple[str, int], Integers] = {}

    def chances(self, rounding: str, bits: int) -> Integers:
        """Each input's K."""
        if (rounding, bits) not in self._chances:
            shares, which = self._shares
            table = np.array([_chances(rounding, *share, bits) for share in shares])
            self._chances[rounding, bits] = table[which]
        return self._chances[rounding, bits]

    def results(
        self,
        part: slice,
        rounding: str,
        overflow: str,
        dtype: torch.dtype,
        bits: int = 32,
        noise: Integers | None = None,
    ) -> Floats:
        """What `qref.quantize` gives for `x[part]`, stored in `dtype`.

        A stochastic mode needs `noise`, and any other takes none.
        """
        if overflow in ("wrap", "ignore") and not self._far:
            raise ValueError(f"overflow={overflow!r} needs a reference with far=True")
        if noise is not None:
            up = self.chances(rounding, bits)[part] + noise >= 1 << bits
        else:
            up = _decisions(rounding)[self._place[part]]
        endpoints = self._lo_endpoint[part] + up
        results = np.copysign(self._endpoint_values[endpoints], self.x[part])

        # The overflow rule leaves a result alone if it is in range, and not zero or flushed.
        special = self._special[part]
        tiny = np.abs(results) < self.fmt.smallest_subnormal
        others = (tiny | (results < self.fmt.min) | (results > self.fmt.max)) & ~special
        keys = 2 * endpoints + self._negative[part]
        keys[special] = self._special_keys[part][special]
        others |= special
        distinct, which = np.unique(keys[others], return_inverse=True)
        ends = [self._overflowed(key, rounding, overflow) for key in distinct.tolist()]
        results[others] = np.array(ends)[which]
        return stored(results, self.fmt, overflow, dtype)

    def _apply_overflow(self, key: int, rounding: str, overflow: str) -> float:
        """A key is twice an endpoint's number plus the sign bit. A negative one indexes
        `_SPECIALS`."""
        if key < 0:
            unbounded = round_unbounded(exact(_SPECIALS[key]), self.fmt, rounding, Draw())
        else:
            unbounded = Exact(bool(key % 2), self._endpoints[key // 2])
        result = apply_overflow(unbounded, self.fmt, rounding, overflow)
        try:
            return float(result)
        except OverflowError:  # `ignore` has kept 2^1024
            return float(store(result, self.fmt, overflow, "float64"))

    @cached_property
    def _shares(self) -> tuple[list[tuple[float, int, float]], Integers]:
        """Each distinct v, as rest 2^exponent / step, and which one each input has."""
        rest, rest_exponent = np.frexp(self._rest)
        step, step_exponent = np.frexp(np.where(self._rest == 0, 1, self._step))
        columns = np.stack([rest, rest_exponent - step_exponent, step])
        columns[:, columns[1] < _LEAST_SHARE] = [[1], [_LEAST_SHARE], [1]]
        order = np.lexsort(columns)
        first = np.append(True, (np.diff(columns[:, order]) != 0).any(axis=0))
        which = np.empty_like(order)
        which[order] = np.cumsum(first) - 1
        shares = [(a, int(e), b) for a, e, b in columns[:, order[first]].T.tolist()]
        return shares, which[self._which]


def stored(results: Floats, fmt: Format, overflow: str, dtype: torch.dtype) -> Floats:
    """As qref stores them in `dtype`, which leaves a result alone if the dtype holds it."""
    if dtype == torch.float64:
        return results
    with np.errstate(over="ignore"):
        narrow = results.astype(np.float16 if dtype == torch.float16 else np.float32)
    if dtype == torch.bfloat16:
        narrow.view(np.uint32)[...] &= 0xFFFF0000
    unheld = (narrow != results) & ~np.isnan(results)
    if not unheld.any():
        return results
    distinct, which = np.unique(results[unheld], return_inverse=True)
    results = results.copy()
    results[unheld] = np.array([_stored(fmt, r, overflow, dtype) for r in distinct.tolist()])[which]
    return results


def same_bits(a: Floats, b: Floats) -> NDArray[np.bool_]:
    """Equal bit for bit, so that 0 is not -0. Every NaN counts as one."""
    same: NDArray[np.bool_] = (a.view(np.int64) == b.view(np.int64)) | (np.isnan(a) & np.isnan(b))
    return same


@cache
def _decisions(rounding: str) -> NDArray[np.bool_]:
    """Indexed by 4 side + 2 odd + negative, where side 0 is exact and 2 is on the boundary."""
    flags = (False, True)
    return np.array(
        [
            side > 0 and takes_hi(rounding, side - 2, odd, negative)
            for side in range(4)
            for odd in flags
            for negative in flags
        ]
    )


@lru_cache(maxsize=1 << 16)
def _stored(fmt: Format, result: float, overflow: str, dtype: torch.dtype) -> float:
    return float(store(exact(result), fmt, overflow, str(dtype).removeprefix("torch.")))


@cache
def _share(rest: float, exponent: int, step: float) -> Fraction:
    return Fraction(rest) * power_of_two(exponent) / Fraction(step)


@cache
def _chances(rounding: str, rest: float, exponent: int, step: float, bits: int) -> int:
    return chances(rounding, _share(rest, exponent, step), bits)
