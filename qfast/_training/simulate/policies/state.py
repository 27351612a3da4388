"""Which of a module's roles have scales with state."""

from collections.abc import Iterable
from dataclasses import fields

import torch
from torch import nn

from qfast._torch import own_parameters
from qfast._training.casts.cast import Cast
from qfast._training.casts.state.store import Store, Table
from qfast._training.casts.stateful import Learned

from .policy import ROLES, Policy

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Forwards that make one product, with the module's `weight`.
_LAYERS = {nn.Linear.forward: "linear"} | {c.forward: "conv" for c in _CONVOLUTIONS + _TRANSPOSED}


def _with_state(policy: Policy | None) -> dict[str, Cast]:
    values = {field.name: getattr(policy, field.name) for field in fields(policy)} if policy else {}
    return {role: c for role, c in values.items() if isinstance(c, Cast) and c._state is not None}


def store_for(policies: Iterable[Policy | None]) -> Store | None:
    casts = [each for policy in policies for each in _with_state(policy).items()]
    return Store(casts, True) if casts else None


def table_for(store: Store, name: str, module: nn.Module, policy: Policy | None) -> Table:
    """The state of torch's own layers is made at once, so an optimizer can have it before a run."""
    devices = (p.device for p in module.parameters() if not p.is_meta)
    table = Table(store, name, _with_state(policy), next(devices, torch.device("cpu")))
    if policy is not None and (size := policy.rotation or policy.hadamard):
        option = "rotation" if policy.rotation else "hadamard"
        table.basis = f" {option}={size} seed={policy.hadamard_seed}"
    if policy is not None and _is_plain_layer(module, policy):
        has_bias = getattr(module, "bias", None) is not None
        for role in table.casts:
            if role in ROLES and (role != "bias" or has_bias):
                table.slot(f"weight/{role}").is_foreseen = True
    return table


def with_static_scales(table: Table, policy: Policy) -> Policy | None:
    """The policy of one of torch's own layers with numbers for its scales, if they are all static
    and known. It holds until the next calibration or load."""
    slots = {role: table.slots.get(f"weight/{role}") for role in table.casts if role in ROLES}
    casts = {role: getattr(slot, "ready", None) for role, slot in slots.items()}
    is_layer = bool(slots) and all(slot and slot.is_foreseen for slot in slots.values())
    is_rotated = policy.rotation or policy.hadamard  # a backward pass then has scales of its own
    if is_layer and all(casts.values()) and table.store.seen is None and not is_rotated:
        return policy._replacing(casts)
    return None


def _is_plain_layer(module: nn.Module, policy: Policy) -> bool:
    return _LAYERS.get(type(module).forward) in policy.ops and "weight" in own_parameters(module)


def may_learn_more(module: nn.Module, policy: Policy | None) -> bool:
    """Whether running the module is likely to make learned scales that `table_for` has not."""
    roles = [role for role, cast in _with_state(policy).items() if isinstance(cast.scale, Learned)]
    if policy is None or not roles:
        return False
    if type(module).forward in _LAYERS:
        return _LAYERS[type(module).forward] in policy.ops and not _is_plain_layer(module, policy)
    has_weights = any(getattr(p, "ndim", 0) > 1 for p in own_parameters(module).values())
    has_weights = has_weights and not isinstance(module, nn.Embedding)
    of_others = roles != ["weight"] and not {*policy.ops} <= {"linear", "conv"}
    return has_weights or of_others or not {*roles} <= {*ROLES}
