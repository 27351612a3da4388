"""Sorts a subject's mismatches into kinds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qref import Float, Format, ListedFormat, Posit, Scaled

from ..expected.intervals import Floats, listed_boundaries
from ..expected.reference import same_bits
from .setting import Setting, Trial

Mask = NDArray[np.bool_]

_LEAST_FLOAT32_NORMAL = 2.0**-126


def sort_mismatches(
    trial: Trial, target: Setting, expected: Floats, closest: Setting
) -> dict[str, Mask]:
    """Each mismatch goes to the first kind that fits it. `closest` is the closest setting."""
    x, got, fmt = trial.x, trial.got, target.fmt
    wrong = ~same_bits(expected, got)
    down, up = (
        trial.answers(Setting(fmt, rounding, "saturate"))
        for rounding in ("toward_negative", "toward_positive")
    )
    boundary = _boundaries(fmt, down, up)
    neighbour = (down < up) & ((got == down) | (got == up))
    near = np.abs(x - boundary) <= np.minimum(boundary - down, up - boundary) / 2
    astray = wrong & ~near & (expected != got) & (down < up)
    explained = same_bits(trial.answers(closest), got)
    single = same_bits(trial.answers(closest._replace(through=None)), got)
    if isinstance(fmt, Scaled):
        # A result that is no neighbour at all shows that its whole block has another scale.
        regions: NDArray[Any] = trial.blocks(fmt)
        stray = wrong & np.isfinite(got) & (got != down) & (got != up)
        rescaled = np.isin(regions, regions[stray]) | explained & (closest.fmt != fmt)
        past = (down == up) & (np.abs(x) > np.abs(up)) & (up != 0) & ~np.isnan(got)
        tiny = np.abs(x) < _LEAST_FLOAT32_NORMAL
    else:
        regions, rescaled = down, np.zeros_like(wrong)
        past = _outside(x, fmt) | explained & _outside(x, closest.fmt)
        least = fmt.smallest_normal if isinstance(fmt, Float | Posit) else 0
        tiny = np.abs(x) < max(least, _LEAST_FLOAT32_NORMAL)
    # Only a subject that is right in the rest of an interval or block can miss near a boundary.
    sound = ~np.isin(regions, regions[astray]) & target.rounding.startswith("nearest")
    # A subject that takes the wrong neighbour everywhere has no special fault with subnormals.
    misdirected = bool((astray & neighbour & ~tiny).any())

    tests = {
        "NaN": np.isnan(x) | isinstance(fmt, Scaled) & np.isnan(expected),
        "sign of zero": expected == got,
        "scale": rescaled,
        "overflow": past,
        "NaN result": np.isnan(got),
        "ties": sound & neighbour & (x == boundary),
        "rounded twice": sound & neighbour & near | explained & ~single,
        "subnormals": tiny & ~(neighbour & misdirected),
        "direction": neighbour,
        "other": wrong,
    }
    kinds: dict[str, Mask] = {}
    for name, fits in tests.items():
        if (found := wrong & fits).any():
            name = name.removesuffix(" result")
            kinds[name] = kinds.get(name, False) | found
            wrong = wrong & ~found
    return kinds


def _outside(x: Floats, fmt: Format) -> Mask:
    return (x > fmt.max) | (x < min(fmt.min, 0))


def _boundaries(fmt: Format, down: Floats, up: Floats) -> Floats:
    middle = down / 2 + up / 2
    if isinstance(fmt, Posit):  # geometric, where the regime has cut off exponent bits
        wide = np.abs(np.log2(up / down)) > 1
        return np.where(wide, np.copysign(np.sqrt(down * up), up), middle)
    if isinstance(fmt, ListedFormat) and len(boundaries := listed_boundaries(fmt)):
        below = np.searchsorted(np.array(fmt._listing.points, np.float32), down, "right") - 1
        return boundaries[np.clip(below, 0, len(boundaries) - 1)]
    return middle
