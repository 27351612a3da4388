"""The state as a dict of tensors, which `torch.load` reads with `weights_only=True`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qref._formats import display_name

from .slots import Slot, new_slot
from .store import Key, Table

_VERSION = 1


def _name(module: str, table: Table, key: Key, slot: Slot) -> str:
    """A scale means nothing with another format, zero point or rotation, so the name has them."""
    fmt, zero_point = display_name(slot.cast.fmt).replace("/", "_"), slot.cast.zero_point
    shift = f" zero_point={float(zero_point)!r}" if zero_point else ""
    return "/".join((module, key, fmt + shift + table.basis, slot.field))


def saved(tables: Mapping[str, Table]) -> dict[str, Tensor]:
    """`tables` are by the names of their modules."""
    state = {
        _name(module, table, key, slot): slot.stored().clone()
        for module, table in tables.items()
        for key, slot in table.slots.items()
    }
    return {"version": torch.tensor(_VERSION, device="cpu")} | dict(sorted(state.items()))


def load(tables: Mapping[str, Table], state: Mapping[str, Any]) -> None:
    """Checks all of `state` before it changes anything."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not the state_dict() of a Simulation: it has no 'version'")
    version: object = torch.as_tensor(state["version"]).tolist()
    if version != _VERSION:
        raise ValueError(
            f"this state has version {version!r}, and this qfast reads version {_VERSION}. "
            "Upgrade qfast"
        )
    values: dict[tuple[Table, Key], Tensor] = {}
    for name in [name for name in state if name != "version"]:
        module, *parts = str(name).rsplit("/", 4)
        table, key = tables.get(module), "/".join(parts[:2])
        cast = table.cast_of(key) if table is not None and len(parts) == 4 else None
        if table is None or cast is None:
            raise ValueError(
                f"the state has {name!r}, but this simulation gives that operand no scale with "
                "state. Simulate the same model with the same policies"
            )
        like = new_slot(cast, torch.device("cpu"))
        if name != (own := _name(module, table, key, like)):
            raise ValueError(f"the state has {name!r}, where this simulation has {own!r}")
        values[table, key] = checked(name, state[name], like)
    every = [(m, t, key, slot) for m, t in tables.items() for key, slot in t.slots.items()]
    for module, table, key, slot in every:
        if slot.is_foreseen and (table, key) not in values:
            raise ValueError(
                f"the state lacks {_name(module, table, key, slot)!r}. Simulate the same model "
                "with the same policies"
            )
    # An operand that had not run when the state was saved starts again.
    unset = {(table, key): torch.zeros_like(slot.stored()) for _, table, key, slot in every}
    for (table, key), value in (unset | values).items():
        table.slot(key).load(value)


def checked(name: str, value: Any, slot: Slot) -> Tensor:
    shape = tuple(slot.stored().shape)
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape == shape):
        got = f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else value
        raise ValueError(
            f"{name!r} must be a real tensor of shape {shape}, for {slot.cast._state!r}, got {got}"
        )
    # Training may take a learned scale below zero.
    if not (value.isfinite().all() and (hasattr(slot, "parameter") or (value >= 0).all())):
        raise ValueError(f"{name!r} must be finite and not negative, got {value.tolist()}")
    return value.detach()
