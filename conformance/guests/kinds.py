"""Sorts a guest's mismatches into kinds."""

import numpy as np
from numpy.typing import NDArray

from qref import Float, Format, Posit, Scaled, Table

from ..cases import Floats
from ..reference import same_bits
from .setting import Setting, Trial

Mask = NDArray[np.bool_]


def sort_mismatches(
    trial: Trial, target: Setting, expected: Floats, likeness: Setting
) -> dict[str, Mask]:
    """Each mismatch goes to the first kind that fits it. `likeness` is the closest setting."""
    x, got, fmt = trial.x, trial.got, target.fmt
    wrong = ~same_bits(expected, got)
    down, up = (
        trial.answers(Setting(fmt, rounding, "saturate"))
        for rounding in ("toward_negative", "toward_positive")
    )
    boundary = _boundaries(fmt, down, up)
    neighbour = (down < up) & ((got == down) | (got == up))
    near = np.abs(x - boundary) <= np.minimum(boundary - down, up - boundary) / 2
    # Only a guest that rounds to nearest elsewhere in a gap can be said to miss near its boundary.
    astray = wrong & ~near & (expected != got) & (down < up)
    nearly_right = neighbour & ~np.isin(down, down[astray]) & target.rounding.startswith("nearest")

    scaled = isinstance(fmt, Scaled)
    past = (down == up) & (np.abs(x) > np.abs(up)) if scaled else _outside(x, fmt)
    tiny = np.abs(x) < max(fmt.smallest_normal if isinstance(fmt, Float | Posit) else 0, 2.0**-126)
    # A guest that takes the wrong neighbour everywhere has no special fault with subnormals.
    misdirected = bool((astray & neighbour & ~tiny).any())
    if scaled and misdirected:  # blocks share no gaps
        nearly_right &= x == boundary
    explained = same_bits(trial.answers(likeness), got)
    single = same_bits(trial.answers(likeness._replace(through=None)), got)

    tests = {
        "NaN": np.isnan(x) | scaled & np.isnan(expected),
        "sign of zero": expected == got,
        "scale": explained & scaled & (likeness.fmt != fmt),
        "overflow": past | explained & _outside(x, likeness.fmt) & (not scaled),
        "NaN result": np.isnan(got),
        "ties": nearly_right & (x == boundary),
        "rounded twice": nearly_right & near | explained & ~single,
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
    if isinstance(fmt, Table) and fmt.thresholds:
        below = np.searchsorted(np.array(fmt.values(), np.float32), down)
        return np.array(fmt.thresholds)[np.minimum(below, len(fmt.thresholds) - 1)]
    return middle
