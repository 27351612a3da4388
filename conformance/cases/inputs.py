"""Inputs that come from the target format, and not from a distribution that misses its edges."""

import zlib
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from qref import Fixed, Float, Format, ListedFormat, encode
from qref._formats import Tuned, family_of

from ..expected.intervals import (
    Floats,
    as_tuned,
    flushing_points,
    interval_at,
    listed_boundaries,
    two_steps_past,
)

Codes = NDArray[np.uint64]

_LISTED_CODES = 1024
_SAMPLED_CODES = 600


def generator_for(seed: int, *labels: object) -> np.random.Generator:
    """A stream that depends on nothing else in the run, so that one check can be replayed."""
    return np.random.default_rng([seed, zlib.crc32(" ".join(map(str, labels)).encode())])


@cache
def every_16_bit_input() -> list[torch.Tensor]:
    patterns = torch.arange(-(1 << 15), 1 << 15).to(torch.int16)
    return [patterns.view(torch.float16), patterns.view(torch.bfloat16)]


def full_inputs(fmt: Format, seed: int, most_codes: int) -> list[torch.Tensor]:
    """Each value and decision boundary with its neighbours, in float32 and in float64.

    A format with more than `most_codes` magnitudes is sampled.
    """
    fmt, random = as_tuned(fmt), generator_for(seed, fmt, "full")
    count = most_codes if fmt._top_code < most_codes else min(most_codes, _SAMPLED_CODES)
    points = _points(fmt, magnitude_codes(fmt, count, random), random)
    return [around(points, dtype, random) for dtype in (torch.float32, torch.float64)]


def brief_inputs(fmt: Format, seed: int) -> list[torch.Tensor]:
    """The ends of the range and a few values between, in each dtype."""
    fmt, random = as_tuned(fmt), generator_for(seed, fmt, "brief")
    points = _points(fmt, magnitude_codes(fmt, 16, random), random)
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return [around(points, dtype, random) for dtype in dtypes]


def magnitude_codes(fmt: Tuned, count: int, random: np.random.Generator) -> list[int]:
    """All the codes with no sign if there are `count` at most. Otherwise the edges and a sample."""
    first = [fmt._first_positive_code] if isinstance(fmt, Float) else []
    return _some_of(fmt._top_code, count, random, first)


def _some_of(top: int, count: int, random: np.random.Generator, wanted: list[int]) -> list[int]:
    """Numbers from 0 to `top`: those around the ends and around the wanted ones, and a sample."""
    if top < count:
        return list(range(top + 1))
    # Binades and regimes begin at powers of two, counted from either end.
    powers = [1 << bit for bit in range(top.bit_length())]
    edges = [*powers, *(top + 1 - power for power in powers)]
    chosen = [edges[i] for i in random.permutation(len(edges))[: count // 2]]
    sample = random.integers(0, top, count, endpoint=True, dtype=np.uint64).tolist()
    near = [code + step for code in (1, top - 1, *chosen, *wanted) for step in (-1, 0, 1)]
    return sorted({code for code in near + sample if 0 <= code <= top})


def some_codes(fmt: Format, seed: int) -> Codes:
    """Every code of a format of up to 10 bits. Otherwise the edges and a sample."""
    bits = fmt.bits
    if isinstance(fmt, ListedFormat):
        values = fmt._listing.by_code
        used = [code for code, value in enumerate(values) if value is not None]
        special = [code for code in used if not 0 < abs(values[code] or 0) < np.inf]
        spread = used[:: (len(used) - 1) // _LISTED_CODES + 1]
        return np.unique(np.array([*spread, *special[:16], *special[-16:], used[-1]], np.uint64))
    if 1 << bits <= _LISTED_CODES:
        codes = np.arange(1 << bits, dtype=np.uint64)
        return codes[in_use(codes, fmt)]
    top, half = as_tuned(fmt)._top_code, 1 << (bits - 1)
    edges = [
        (base + step) % (2 * half) for base in (0, top, half, half + top) for step in range(-2, 3)
    ]
    random = generator_for(seed, fmt, "codes")
    sample = random.integers(0, 2 * half, _LISTED_CODES // 4, np.uint64)
    codes = np.concatenate([np.array(edges, np.uint64), sample])
    return codes[in_use(codes, fmt)]


def nan_codes(fmt: Format) -> Codes:
    """Where NaN has many: the usual one, all ones, and each single bit, with either sign."""
    if not (isinstance(fmt, Float) and fmt.specials == "ieee"):
        codes = [encode(np.nan, fmt)] if fmt.has_nan else []
    else:
        payloads = [*(1 << bit for bit in range(fmt.man_bits)), (1 << fmt.man_bits) - 1]
        codes = [fmt._top_code + 1 + payload for payload in payloads]
    if isinstance(fmt, Float) and fmt.has_negative_zero:
        codes += [code | 1 << (fmt.bits - 1) for code in codes]
    return np.array(codes, np.uint64)


def in_use(codes: Codes, fmt: Format) -> NDArray[np.bool_]:
    fits = codes <= (1 << fmt.bits) - 1
    if isinstance(fmt, ListedFormat) and None in fmt._listing.by_code:
        used = np.array([value is not None for value in fmt._listing.by_code])
        return fits & used[np.where(fits, codes, 0)]
    if isinstance(fmt, Fixed) and fmt.symmetric:
        return fits & (codes != 1 << (fmt.bits - 1))
    return fits


def element_points(fmt: Format, count: int, random: np.random.Generator) -> Floats:
    """About `count` values, and the boundary above each."""
    family = family_of(fmt)
    if not isinstance(family, ListedFormat):
        codes = magnitude_codes(family, count, random)
        intervals = [interval_at(family, float(family._magnitude(code))) for code in codes]
        return np.array([point for each in intervals for point in (each.lo, each.lo + each.half)])
    points = np.array(family._listing.points)
    places = _some_of(len(points) - 1, count, random, [int(points.searchsorted(0))])
    below = [place for place in places if place < len(points) - 1]
    midpoints = points[below] / 2 + points[1:][below] / 2
    return np.concatenate([points[places], midpoints, listed_boundaries(family)[below]])


def one_bit_away(fmt: Format, precision: int, random: np.random.Generator) -> Floats:
    """Values and boundaries, give or take each single bit of an input with that precision.

    A sticky bit must see each of them, at each shift. So every subnormal binade takes part.
    """
    points = np.abs(element_points(fmt, 24, random))
    if isinstance(fmt, Float):
        least = fmt.smallest_subnormal
        powers = least * 2.0 ** np.arange(fmt.man_bits + 2)
        points = np.concatenate([points, powers, powers + least / 2, [least / 2]])
    points = points[points > 0, None]
    bits = np.ldexp(1.0, np.frexp(points)[1] - np.arange(2, precision + 1))
    moved = np.concatenate([points + bits, points - bits]).ravel()
    return moved * random.choice([1, -1 if fmt.min < 0 else 1], len(moved))


def _points(fmt: Tuned, codes: list[int], random: np.random.Generator) -> Floats:
    values = [float(fmt._magnitude(code)) for code in codes]
    # The two values that would follow the largest bound overflow.
    values += [interval_at(fmt, fmt.max).hi, two_steps_past(fmt, fmt.max)]
    values += flushing_points(fmt)
    if isinstance(fmt, Fixed):
        values += [((laps << fmt.width) // 2 - 1) * fmt.eps for laps in (2, 3, 4, 7)]
    intervals = [interval_at(fmt, value) for value in values if value < np.inf]
    points = [
        point for interval in intervals for point in (interval.lo, interval.lo + interval.half)
    ]
    # Inside an interval, for stochastic modes: anywhere, and where 3 random bits round v on a tie.
    for interval in (
        intervals[i] for i in (0, -1, *random.integers(0, len(intervals), len(codes) // 64 + 8))
    ):
        shares = (random.random(), (2 * int(random.integers(8)) + 1) / 16)
        points += [interval.lo + share * interval.step for share in shares]
    # Far below the smallest value, down past the last that 32 random bits can see.
    shares_of_smallest = [odd / 2**shift for shift in (1, 2, 9, 25, 33, 34) for odd in (1, 3)]
    shares_of_smallest += [(2 * int(k) + 1) / 2**33 for k in random.integers(0, 1 << 22, 4)]
    return np.array(points + [share * fmt.smallest_subnormal for share in shares_of_smallest])


def around(
    points: Floats, dtype: torch.dtype, random: np.random.Generator, noise: int = 32
) -> torch.Tensor:
    """The points and their neighbours in `dtype`, its own extremes, and noise, with both signs."""
    info = torch.finfo(dtype)
    integers = {16: torch.int16, 32: torch.int32, 64: torch.int64}[info.bits]
    extremes = [0.0, info.smallest_normal, 1.0, info.max, np.inf, np.nan]
    centres = torch.from_numpy(np.append(points, extremes)).to(dtype).view(integers).numpy()
    largest = np.iinfo(centres.dtype).max
    patterns = [
        centres - 1,
        centres,
        centres + 1,
        random.integers(0, largest, noise, centres.dtype),
    ]
    # Asking for counts makes NumPy sort, which is quicker here than its hash table.
    magnitudes, _ = np.unique(np.concatenate(patterns) & largest, return_counts=True)
    return torch.from_numpy(np.concatenate([magnitudes, magnitudes | ~largest])).view(dtype)
