"""The `qfast` layout: each weight is the state of a `Packed`, whose plain values go in JSON."""

from typing import Any

from torch import Tensor

from qfast._ops.codes.packed import Packed

from ..documents import mapping, naming, sequence, text
from .blocks import Tensors


def _key(name: str, part: str) -> str:
    """The codes take the weight's own name. So a reader that does not know this layout stops at
    their shape, where it might pass over a weight that was missing."""
    return name if part == "data" else f"{name}.{part}"


def write_own(tensors: Tensors, packed: dict[str, Packed]) -> dict[str, Any]:
    """Puts the packed weights in `tensors`, and returns their descriptions."""
    described = {}
    for name, weight in packed.items():
        state = weight.state_dict()
        parts = [part for part, value in state.items() if isinstance(value, Tensor)]
        tensors |= {_key(name, part): state.pop(part) for part in parts}
        described[name] = state | {"tensors": parts}
    return described


def read_own(tensors: Tensors, described: Any) -> None:
    for name, description in mapping(described).items():
        with naming(name):
            state = dict(mapping(description))
            for part in map(text, sequence(state.pop("tensors", None))):
                if _key(name, part) not in tensors:
                    raise ValueError(f"{_key(name, part)} is missing")
                state[part] = tensors.pop(_key(name, part))
            tensors[name] = Packed.from_state_dict(state).unpack()
