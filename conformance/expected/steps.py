"""A deterministic rounding of float32, as a table of steps that qref builds.

qref's result can change only at a value of the format or at a boundary between two. So its answers
for the float32 numbers around each of those give its answer for every input.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from qref import Format, ListedFormat, Scaled
from qref._formats import MAX_LISTED_BITS, STOCHASTIC_MODES, display_name

from .answers import rounded
from .intervals import (
    Floats,
    as_tuned,
    flushing_points,
    interval_at,
    listed_boundaries,
    two_steps_past,
)
from .reference import Integers, Reference, same_bits, stored

INPUTS = 1 << 32
LONGEST_BLOCK = 1024


class Steps(NamedTuple):
    """The bit patterns from `starts[i]` up to the next start give `results[i]`."""

    starts: Integers
    results: Floats

    def at(self, patterns: Integers) -> Floats:
        return self.results[self.starts.searchsorted(patterns, "right") - 1]

    def between(self, begin: int, end: int) -> "Steps":
        """Those of a range of patterns, counted from its beginning."""
        first, last = self.starts.searchsorted((begin, end - 1), "right") - 1
        starts = self.starts[first : last + 1] - begin
        starts[0] = 0
        return Steps(starts, self.results[first : last + 1])


def has_sweep(fmt: Format) -> bool:
    """Whether a result follows from the input, or from it and its block's amax."""
    if not isinstance(fmt, Scaled):
        return True
    by_amax = fmt._rule._is_exact and fmt.search is None
    return by_amax and isinstance(fmt.block, int) and 2 <= fmt.block <= LONGEST_BLOCK


def check_has_steps(fmt: Format, rounding: str, overflow: str) -> None:
    if fmt.bits > MAX_LISTED_BITS:
        raise ValueError(
            f"level 3 takes formats of up to {MAX_LISTED_BITS} bits, not {display_name(fmt)}. "
            "Use level 1"
        )
    if not has_sweep(fmt):
        raise ValueError(
            "level 3 takes a scaled format only with a power-of-two rule and a block length from 2 "
            f"to {LONGEST_BLOCK}, and with no search, not {display_name(fmt)}. Use level 1"
        )
    if rounding in STOCHASTIC_MODES:
        raise ValueError(f"level 3 takes deterministic modes, not {rounding}")
    if overflow in ("wrap", "ignore"):
        raise ValueError(f"level 3 does not take overflow={overflow}, whose steps have no end")


def as_floats(patterns: Integers) -> Floats:
    return torch.from_numpy(patterns.astype(np.uint32).view(np.float32)).double().numpy()


@lru_cache(maxsize=3)
def steps_for(fmt: Format, rounding: str, overflow: str, dtype: torch.dtype) -> Steps:
    """The results are as they would be stored in `dtype`."""
    patterns = _critical_patterns(fmt)
    if isinstance(fmt, ListedFormat):
        results = rounded(fmt, as_floats(patterns), rounding, overflow)
        results = stored(results, fmt, overflow, dtype)
    else:
        results = _reference(fmt).results(slice(None), rounding, overflow, dtype)
    changes = ~same_bits(results[1:], results[:-1])
    if (np.diff(patterns)[changes] != 1).any():
        raise AssertionError(f"qref's result in {fmt} changes away from any value or boundary")
    starts = np.append(True, changes)
    return Steps(patterns[starts], results[starts])


@lru_cache(maxsize=1)
def _reference(fmt: Format) -> Reference:
    return Reference(fmt, as_floats(_critical_patterns(fmt)), far=False)


@lru_cache(maxsize=1)
def _critical_patterns(fmt: Format) -> Integers:
    if isinstance(fmt, ListedFormat):
        points = [*fmt._listing.points, *listed_boundaries(fmt)]
    else:
        fmt = as_tuned(fmt)
        magnitudes = [
            0.0,
            *flushing_points(fmt),
            *(float(fmt._magnitude(code)) for code in fmt._codes()),
        ]
        magnitudes += [interval_at(fmt, fmt.max).hi, two_steps_past(fmt, fmt.max)]
        intervals = [interval_at(fmt, magnitude) for magnitude in magnitudes if magnitude < np.inf]
        points = [
            point
            for interval in intervals
            for point in (interval.lo, interval.lo + interval.half, interval.hi)
        ]
    with np.errstate(over="ignore"):
        centres = np.abs([*points, 0, np.inf, np.nan]).astype(np.float32).view(np.int32)
    around = (centres.astype(np.int64)[:, None] + (-1, 0, 1)).ravel() % (INPUTS // 2)
    return np.unique(np.concatenate([around, around + INPUTS // 2]))
