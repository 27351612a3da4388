"""The calibrated, delayed and learned scales that a model's simulation now has."""

import re

from torch import Tensor
from torch.nn import Module

from ..casts.cast import Cast
from ..casts.state import stored
from ..casts.state.slots import LearnedSlot, Slot, StaticSlot
from ..casts.state.store import GRADIENTS, Table, role_in
from ..simulate.frames.attachment import assignment_of, can_attach
from ..simulate.modules.calls import survey
from ..simulate.policies.policy import Policy
from ..simulate.policies.rules import label
from ..simulate.uses import Weight
from ..text_table import printable

_WEIGHT_KEY = re.compile(r"(?:hook:)?(.*?)(?:\+([0-9]+))?(?:#[0-9]+)?/weight")


class Scales:
    def __init__(self, model: Module, policies: dict[Module, Policy]) -> None:
        self._model = model
        self._tables: dict[str, Table] = {}
        survey(model)
        for name, module in model.named_modules():
            if not (can_attach(module) and (wanted := _state_in(policies.get(module)))):
                continue
            own = assignment_of(module)
            if own is None or own.scales is None or _state_in(own.policy) != wanted:
                raise ValueError(
                    f"the policy of {label(name, module)} has a scale with state, and the model is "
                    "not being simulated with it. Call save_model inside `with qfast.simulate("
                    "model, policies) as sim`, after sim.calibrate or sim.load_state_dict"
                )
            self._tables[name] = own.scales
        static = [
            slot.scale
            for table in self._tables.values()
            for key, slot in table.slots.items()
            if isinstance(slot, StaticSlot) and role_in(key) not in GRADIENTS
        ]
        if static and not any(static):
            raise ValueError("the Static scales have no values. Call sim.calibrate first")

    def state_dict(self) -> dict[str, Tensor] | None:
        """As the simulation's own."""
        if not self._tables:
            return None
        return stored.saved(
            {
                ".".join(part for part in name.split(".") if part != "_orig_mod"): table
                for name, table in self._tables.items()
            }
        )

    def for_input(self, layer: str, cast: Cast) -> Cast:
        """The cast of a linear layer's input, with a number for any scale that has state."""
        if cast._state is None:
            return cast
        return _given(cast, [self._tables[layer].slots.get("weight/input")], "its input")

    def for_weight(self, weight: Weight) -> Weight:
        """Likewise for each part of a weight."""
        if all(use.cast is None or use.cast._state is None for use in weight.uses):
            return weight
        named = self._model.named_parameters(remove_duplicate=False)
        names = {name for name, parameter in named if parameter is weight.parameter}
        by_offset: dict[int, list[Slot | None]] = {}
        for module, table in self._tables.items():
            for key, slot in table.slots.items():
                match = _WEIGHT_KEY.fullmatch(key)
                if match and (match[1] in names or f"{module}.{match[1]}" in names):
                    by_offset.setdefault(int(match[2] or 0), []).append(slot)
        if by_offset.keys() - {use.part.offset for use in weight.uses}:
            raise ValueError("its parts have scales of their own. Give a batch that shows them")
        uses = [
            use._replace(cast=_given(use.cast, by_offset.get(use.part.offset, [None]), use.where))
            if use.cast is not None and use.cast._state is not None
            else use
            for use in weight.uses
        ]
        return weight._replace(uses=uses)


def _state_in(policy: Policy | None) -> dict[str, object]:
    """All that a scale's meaning depends on, or nothing if no scale has state."""
    if policy is None:
        return {}
    roles = vars(policy).items()
    casts = {role: c for role, c in roles if isinstance(c, Cast) and c._state is not None}
    basis = (policy.rotation, policy.hadamard, policy.hadamard_seed)
    return {**casts, "basis": basis} if casts else {}


def _given(cast: Cast, slots: list[Slot | None], where: str) -> Cast:
    scales = {
        abs(float(slot.stored())) if isinstance(slot, LearnedSlot) else getattr(slot, "scale", 0.0)
        for slot in slots
    }
    if 0 in scales:
        raise ValueError(
            f"the scale for {printable(where)} has no value. Calibrate on batches that reach it"
        )
    if len(scales) > 1:
        raise ValueError(f"{printable(where)} rounds one weight with several scales")
    return cast._given(scales.pop())
