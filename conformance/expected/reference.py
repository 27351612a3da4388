"""qref's answers for millions of inputs.

qref takes tens of microseconds a number, but its steps repeat: inputs share their neighbours,
their place between them and their overflow. This calls each step once for each distinct argument,
and only looks up and compares in between. The run audits a sample against `qref.quantize`.
"""

from bisect import bisect_left
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from qref import Format
from qref._core.computed import Neighbours
from qref._core.exact import Exact, dyadic, exact
from qref._formats import Tuned
from qref._rounding.modes import Draw, chances, round_unbounded, takes_hi
from qref._rounding.overflow import apply_overflow
from qref._rounding.store import store

from .intervals import Floats, Interval, as_tuned, interval_at, two_steps_past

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
        special = ~np.isfinite(x) | (x == 0)
        self._overflowed, self._endpoint = cache(self._apply_overflow), cache(self._exact_endpoint)
        magnitudes = np.abs(np.where(special, 0, x))
        if not far:
            above, below = (two_steps_past(fmt, abs(limit)) for limit in (fmt.max, fmt.min))
            magnitudes = np.minimum(magnitudes, np.where(self._negative, below, above))
        distinct, self._which = np.unique(magnitudes, return_inverse=True)

        # The intervals that hold an input are numbered. Interval i has endpoints 2i and 2i + 1.
        self._intervals: list[Neighbours] = []
        rows, counts, ordered, start = [], [], distinct.tolist(), 0
        while start < len(ordered):
            found = interval_at(fmt, ordered[start])
            end = bisect_left(ordered, found.hi, start + 1)
            if found.step == 0:  # the magnitudes that have no other choice are all in a row
                end = bisect_left(ordered, True, end, key=partial(_is_past, fmt, found))
            self._intervals.append(found.exact)
            rows.append((*found[1:], found.exact.code % 2))
            counts.append(end - start)
            start = end
        table = np.array(rows)
        interval = np.repeat(np.arange(len(rows)), counts)
        # A key is twice an endpoint's number plus the sign bit. Those of `_SPECIALS` follow.
        self._unbounded = np.append(np.copysign(table[:, :2, None], [1, -1]), _SPECIALS)
        self._lo_keys = 4 * interval[self._which] + self._negative
        for key, number in enumerate(_SPECIALS, 4 * len(rows)):
            self._lo_keys[same_bits(x, np.array(number))] = key
        # The overflow rule leaves a result alone if it is in range, and not zero or flushed.
        in_range = (self._unbounded >= fmt.min) & (self._unbounded <= fmt.max)
        self._ruled = ~in_range | (np.abs(self._unbounded) < fmt.smallest_subnormal)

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
            up = _decisions(rounding).take(self._place[part])
        keys = self._lo_keys[part] + (up.view(np.int8) << 1)
        wanted = np.zeros(len(self._unbounded), bool)
        wanted[keys] = True
        results, ruled = self._unbounded.copy(), np.flatnonzero(wanted & self._ruled)
        results[ruled] = [self._overflowed(key, rounding, overflow) for key in ruled.tolist()]
        results[wanted] = stored(results[wanted], self.fmt, overflow, dtype)
        return results.take(keys)

    def _exact_endpoint(self, key: int) -> Exact:
        found = self._intervals[key // 4]
        return Exact(bool(key % 2), dyadic(found.hi if key & 2 else found.lo, found.exponent))

    def _apply_overflow(self, key: int, rounding: str, overflow: str) -> float:
        if (special := key - 4 * len(self._intervals)) >= 0:
            unbounded = round_unbounded(exact(_SPECIALS[special]), self.fmt, rounding, Draw())
        else:
            unbounded = self._endpoint(key)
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


def _is_past(fmt: Tuned, interval: Interval, magnitude: float) -> bool:
    return interval_at(fmt, magnitude) != interval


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
    same: NDArray[np.bool_] = a.view(np.int64) == b.view(np.int64)
    return same if same.all() else same | (np.isnan(a) & np.isnan(b))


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
    (n, d), (m, e) = rest.as_integer_ratio(), step.as_integer_ratio()
    return Fraction(n * e << max(exponent, 0), d * m << max(-exponent, 0))


@cache
def _chances(rounding: str, rest: float, exponent: int, step: float, bits: int) -> int:
    return chances(rounding, _share(rest, exponent, step), bits)
