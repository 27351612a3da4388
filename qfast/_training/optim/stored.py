"""The optimizer's own part of a state dict."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from qref._formats import check_int

from .loss_scale import LossScale, check_real
from .weights import Master
from .working_copies import wide_dtype

KEY, VERSION = "qfast", 1
BY_PARAMETER = ("masters", "master_steps", "master_indices")
_COUNTS = ("steps", "good_steps", "skipped_steps")
_FIELDS = ("steps", "seed", "loss_scale", "good_steps", "skipped_steps", "masters", "master_steps")

# torch.distributed.checkpoint needs every entry to exist. This is the placeholder for a seed that
# has not been drawn yet, and for the step of a master that has not been made yet.
NOT_YET = -1


def to_stored(
    steps: int, seed: int | None, scale: LossScale, masters: dict[int, Master], all_indices: bool
) -> dict[str, Any]:
    """Masters are keyed by their parameter's index, as torch's own state does."""
    stored = {
        "version": VERSION,
        "steps": steps,
        "seed": seed,
        "loss_scale": scale.value,
        "good_steps": scale.good_steps,
        "skipped_steps": scale.skipped_steps,
        "masters": {index: master.values.detach() for index, master in masters.items()},
        "master_steps": {index: master.step for index, master in masters.items()},
    }
    # These differ only if the groups have been rearranged since a master's last step.
    indices = {index: master.index_or(index) for index, master in masters.items()}
    if all_indices or any(now != then for now, then in indices.items()):
        stored["master_indices"] = indices
    return stored


def checked(stored: Any) -> dict[str, Any]:
    if not isinstance(stored, Mapping) or stored.get("version") != VERSION:
        version = stored.get("version") if isinstance(stored, Mapping) else None
        raise ValueError(
            f"this optimizer state has version {version!r}, and this qfast reads version "
            f"{VERSION}. Upgrade qfast"
        )
    if missing := [name for name in _FIELDS if name not in stored]:
        raise ValueError(f"this optimizer state lacks {', '.join(missing)}")
    own = dict(stored)
    own["loss_scale"] = check_real("the stored loss_scale", own["loss_scale"], 0, math.inf)
    for name in _COUNTS:
        own[name] = check_int(f"the stored {name}", own[name], 0, 2**63 - 1)
    drawn = own["seed"] not in (None, NOT_YET)
    own["seed"] = check_int("the stored seed", own["seed"], 0, 2**64 - 1) if drawn else None
    return own


def masters_of(
    own: Mapping[str, Any], parameters: Sequence[Tensor], keeps_masters: bool
) -> dict[Tensor, Master]:
    # `dcp.load` keeps the old entry under 0 and adds the loaded one under "0". The later one wins.
    steps, indices = (
        {int(index): number for index, number in own.get(name, {}).items()}
        for name in ("master_steps", "master_indices")
    )
    masters = {}
    for index, values in own["masters"].items():
        fits = index in range(len(parameters)) and index in steps
        if not (fits and isinstance(values, Tensor) and values.shape == parameters[index].shape):
            raise ValueError(
                f"the stored master weight {index} does not fit this optimizer's parameters"
            )
        p, step = parameters[index], steps[index]
        if check_int("a stored master's step", step, NOT_YET, 2**63 - 1) != NOT_YET:
            copy = values.detach().to(p.device, wide_dtype(p), copy=True)
            masters[p] = Master(copy, step, indices.get(index, index))
    if masters and not keeps_masters:
        raise ValueError("this optimizer state has master weights, so the optimizer needs master=")
    if keeps_masters and own["steps"] and not masters:
        warnings.warn(
            "this optimizer state has no master weights, so they start again from the weights",
            stacklevel=4,
        )
    return masters
