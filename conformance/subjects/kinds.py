"""Sorts a subject's mismatches into kinds."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qref import Format, Scaled

from ..expected.distance import boundaries
from ..expected.intervals import Floats
from .grading import Mask, is_near
from .setting import Setting, Trial


def sort_mismatches(
    trial: Trial, target: Setting, closest: Setting, skipped: Collection[str] = ()
) -> dict[str, Mask]:
    """Each result that differs from the target's goes to the first kind that fits it, and is not
    `skipped`. `closest` is the closest setting."""
    x, got, fmt, tiny = trial.x, trial.got, target.fmt, trial.tiny
    expected, wrong, rescaled = trial.expected, trial.differs, trial.rescaled
    if target != trial.target:
        expected = trial.answers(target)
        wrong, rescaled = ~trial.agrees(expected) & trial.checked, np.zeros_like(wrong)
    down, up = (
        trial.answers(Setting(fmt, rounding, "saturate"))
        for rounding in ("toward_negative", "toward_positive")
    )
    boundary = boundaries(fmt, down, up)
    neighbour = (down < up) & ((got == down) | (got == up))
    near, tie = is_near(x, down, up, boundary), x == boundary
    astray = wrong & ~near & (expected != got) & (down < up)
    explained = trial.agrees(trial.answers(closest))
    single = trial.agrees(trial.answers(closest._replace(through=None)))
    nearest = target.rounding.startswith("nearest")
    if isinstance(fmt, Scaled):
        # A result that is no neighbour at all shows that its whole block has another scale.
        regions: NDArray[Any] = trial.blocks()
        stray = wrong & np.isfinite(got) & (got != down) & (got != up) & ~(tiny & (got == 0))
        inferred = np.isin(regions, regions[stray]) | explained & (closest.fmt != fmt)
        inferred &= not trial.has_scales
        only_tiny = not (wrong & ~tiny & ~trial.follows_nan).any()
        if fmt == trial.target.fmt:
            tie = trial.ties()
        past = (down == up) & (np.abs(x) > np.abs(up)) & (up != 0) & ~np.isnan(got)
        # A block has few elements, and by chance all that go the wrong way can be near a boundary.
        elements = wrong & neighbour & ~(rescaled | inferred)
        nearest &= bool(10 * (elements & astray).sum() <= elements.sum())
    else:
        regions, inferred, only_tiny = down, np.zeros_like(wrong), False
        past = _outside(x, fmt) | explained & _outside(x, closest.fmt)
    # Only a subject that is right in the rest of an interval or block can miss near a boundary.
    sound = ~np.isin(regions, regions[astray]) & nearest
    # A subject that takes the wrong neighbour everywhere has no special fault with subnormals.
    misdirected = bool((astray & neighbour & ~tiny & ~(rescaled | inferred)).any())

    # A NaN may spoil a whole tensor, but is not to blame if sound tensors go wrong too.
    spoiled = trial.follows_nan & (np.isnan(expected) | ~(wrong & ~trial.follows_nan).any())

    tests = [
        ("invalid code", trial.invalid),
        ("NaN", np.isnan(x) | spoiled),
        ("scale", rescaled),
        ("sign of zero", expected == got),
        ("subnormals", tiny & only_tiny & ~np.isnan(got)),
        ("scale", inferred),
        ("overflow", past),
        ("NaN", np.isnan(got)),
        ("ties", sound & neighbour & tie),
        ("rounded twice", sound & neighbour & near & ~tie | explained & ~single),
        ("subnormals", tiny & ~(neighbour & misdirected)),
        ("direction", neighbour),
    ]
    kinds: dict[str, Mask] = {}
    for name, fits in [*(test for test in tests if test[0] not in skipped), ("other", wrong)]:
        if (found := wrong & fits).any():
            kinds[name] = kinds.get(name, False) | found
            wrong = wrong & ~found
    return kinds


def _outside(x: Floats, fmt: Format) -> Mask:
    return (x > fmt.max) | (x < min(fmt.min, 0))
