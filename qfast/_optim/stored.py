"""The optimizer's own part of a state dict."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .loss_scale import LossScale
from .weights import Master

KEY, VERSION = "qfast", 1
_FIELDS = ("steps", "seed", "loss_scale", "good_steps", "skipped_steps", "masters", "master_steps")


def to_stored(
    steps: int, seed: int | None, scale: LossScale, masters: dict[int, Master]
) -> dict[str, Any]:
    """Masters go by their parameter's index, as torch's own state does."""
    return {
        "version": VERSION,
        "steps": steps,
        "seed": seed,
        "loss_scale": scale.value,
        "good_steps": scale.good_steps,
        "skipped_steps": scale.skipped_steps,
        "masters": {index: master.values.detach() for index, master in masters.items()},
        "master_steps": {index: master.step for index, master in masters.items()},
    }


def checked(stored: Any, parameters: list[Tensor], keeps_masters: bool) -> Mapping[str, Any]:
    if not isinstance(stored, Mapping) or stored.get("version") != VERSION:
        version = stored.get("version") if isinstance(stored, Mapping) else None
        raise ValueError(
            f"this optimizer state has version {version!r}, and this qfast reads version "
            f"{VERSION}. Upgrade qfast"
        )
    if missing := [name for name in _FIELDS if name not in stored]:
        raise ValueError(f"this optimizer state lacks {', '.join(missing)}")
    if stored["masters"] and not keeps_masters:
        raise ValueError("this optimizer state has master weights, so the optimizer needs master=")
    for index, values in stored["masters"].items():
        fits = index in range(len(parameters)) and values.shape == parameters[index].shape
        if not fits or index not in stored["master_steps"]:
            raise ValueError(
                f"the stored master weight {index} does not fit this optimizer's parameters"
            )
    return stored
