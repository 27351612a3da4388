"""Carries a wrapper's own state through `torch.distributed.checkpoint`.

Its `get_state_dict` and `set_state_dict` keep only "state" and "param_groups", and offer no hook.
So when they are the caller, and only then, the wrapper's own state goes in an entry of each
parameter's state. There it is named, sharded and gathered along with the momentum.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from qfast._torch import called_from


def in_get_or_set_state_dict() -> bool:
    return called_from("torch.distributed.checkpoint.state_dict")


def in_any_call() -> bool:
    """Whether torch.distributed.checkpoint is the caller. It loads only the entries that a new
    optimizer's state dict already has, so each must then be there, if only as a placeholder."""
    return called_from("torch.distributed.checkpoint")


def with_entry(state: Mapping[Tensor, Any], key: str) -> dict[Tensor, Any]:
    """`state` with an empty entry under `key` for each parameter. A flattened checkpoint is read
    back only for the names that `optimizer.state` has."""
    return defaultdict(lambda: {key: {}}, {p: {**entry, key: {}} for p, entry in state.items()})


def spread(
    state_dict: dict[str, Any], key: str, own: Mapping[str, Any], indices: Sequence[int]
) -> dict[str, Any]:
    """Puts `own` into each parameter's state. A field that is a dict is split by parameter index,
    and any other field is repeated for every parameter."""
    state = dict(state_dict["state"])
    by_index = {name: value for name, value in own.items() if isinstance(value, dict)}
    for index in indices:
        entry = {name: value for name, value in own.items() if name not in by_index}
        entry |= {name: values[index] for name, values in by_index.items() if index in values}
        state[index] = {**state.get(index, {}), key: entry}
    return state_dict | {"state": state}


def gathered(state_dict: dict[str, Any], key: str, by_parameter: Sequence[str]) -> dict[str, Any]:
    """The inverse of `spread`. The state may be keyed by parameter names instead of indices."""
    if "state" not in state_dict:  # some optimizers have a layout of their own
        return dict(state_dict)
    state = dict(state_dict["state"])
    names = [name for group in state_dict.get("param_groups", ()) for name in group["params"]]
    shared: dict[str, Any] = {}
    by_index: dict[str, dict[int, Any]] = {field: {} for field in by_parameter}
    for index, name in enumerate(names):
        if not isinstance(state.get(name), Mapping) or key not in state[name]:
            continue
        rest = dict(state.pop(name))
        for field, value in rest.pop(key).items():
            if field in by_parameter:
                by_index[field][index] = value
            else:
                shared.setdefault(field, value)
        if rest:
            state[name] = rest
    own = {key: shared | by_index} if shared else {}
    return own | state_dict | {"state": state}
