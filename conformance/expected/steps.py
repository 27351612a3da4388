"""A deterministic rounding of float32, as a table of steps that qref builds.

qref's result can change only at a value of the format or at a boundary between two. So its answers
for the float32 numbers around each of those give its answer for every input.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Format, ListedFormat, Scaled
from qref._formats import MAX_LISTED_BITS, STOCHASTIC_MODES, display_name

from .intervals import (
    Floats,
    as_tuned,
    flushing_points,
    interval_at,
    listed_boundaries,
    two_steps_past,
)
from .reference import Integers, Reference, same_bits

INPUTS = 1 << 32


class Steps(NamedTuple):
    """The bit patterns from `starts[i]` up to the next start give the float32 `results[i]`."""

    starts: Integers
    results: NDArray[np.float32]

    def between(self, begin: int, end: int) -> "Steps":
        """Those of a range of patterns, counted from its beginning."""
        first, last = self.starts.searchsorted((begin, end - 1), "right") - 1
        starts = self.starts[first : last + 1] - begin
        starts[0] = 0
        return Steps(starts, self.results[first : last + 1])


def check_has_steps(fmt: Format, rounding: str, overflow: str) -> None:
    if isinstance(fmt, Scaled) or fmt.bits > MAX_LISTED_BITS:
        raise ValueError(
            f"level 3 takes unscaled formats of up to {MAX_LISTED_BITS} bits, "
            f"not {display_name(fmt)}"
        )
    if rounding in STOCHASTIC_MODES:
        raise ValueError(f"level 3 takes deterministic modes, not {rounding}")
    if overflow in ("wrap", "ignore"):
        raise ValueError(f"level 3 does not take overflow={overflow}, whose steps have no end")


def as_floats(patterns: Integers) -> Floats:
    return torch.from_numpy(patterns.astype(np.uint32).view(np.float32)).double().numpy()


@lru_cache(maxsize=1)
def steps_for(fmt: Format, rounding: str, overflow: str) -> Steps:
    patterns = _critical_patterns(fmt)
    if isinstance(fmt, ListedFormat):
        x = as_floats(patterns)
        results = qref.quantize(x, fmt, rounding, overflow=overflow, dtype="float32").astype(float)
    else:
        results = _reference(fmt).results(slice(None), rounding, overflow, torch.float32)
    changes = ~same_bits(results[1:], results[:-1])
    if (np.diff(patterns)[changes] != 1).any():
        raise AssertionError(f"qref's result in {fmt} changes away from any value or boundary")
    starts = np.append(True, changes)
    return Steps(patterns[starts], results[starts].astype(np.float32))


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
