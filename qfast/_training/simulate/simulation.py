"""`simulate`, and the handle that it returns."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor
from torch.nn import Module, Parameter

from ..casts.quantizer import Quantizer
from ..casts.state import stored
from ..casts.state.calibration import Loss, calibrate_stores
from ..casts.state.slots import LearnedSlot
from ..casts.state.store import Table
from ..text_table import printable
from .frames.attachment import assignment_of
from .modules.calls import survey
from .modules.membership import dismiss, enrol
from .modules.scope import lock
from .operands.cache import WeightCache, can_cache
from .policies.coverage import Coverage, coverage_of
from .policies.policy import Policies
from .policies.record import RAN
from .policies.rules import Assignment, Rules, is_opaque, label, match, warn_of_overridden
from .policies.state import may_learn_more, store_for
from .rounded import warn_if_rounded


class Simulation:
    """What `simulate` returns. As a context manager, it removes itself on exit."""

    def __init__(self, model: Module, rules: Rules) -> None:
        self._model, self._rules = model, rules
        self._final: Coverage | None = None

    def coverage(self) -> Coverage:
        """Each operator that has run, with its operands' casts and axes or why it has none."""
        if self._final is not None:
            return self._final
        members = self._named_members()
        idle = [rule.complaint() for rule in self._rules.rules if rule.is_idle()]
        return coverage_of(members, idle)

    def _named_members(self) -> list[tuple[str, Module | None, Assignment]]:
        if self._final is None:
            survey(self._model)
        # Another tool may have moved a module since, as PEFT does.
        names = {module: name for name, module in self._model.named_modules()}
        return [(names.get(m, own.name), m, own) for m, own in self._members()]

    def calibrate(self, batches: Iterable[Any], loss: Loss | None = None) -> None:
        """`qfast.calibrate` for this simulation's model."""
        if self._final is not None:
            raise RuntimeError("this simulation has been removed, so it cannot be calibrated")
        calibrate(self._model, batches, loss)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the policies' scales with state. A `Quantizer`'s is in the model's own."""
        return stored.saved(self._tables())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all the state. If it does not fit, this raises ValueError and changes nothing."""
        stored.load(self._tables(), state)
        _forget_scales(own for _, own in self._members())

    def _tables(self) -> dict[str, Table]:
        """By their modules' names, as they would be without `torch.compile`."""
        inside = set(self._model.modules())
        return {
            ".".join(part for part in name.split(".") if part != "_orig_mod"): own.scales
            for name, module, own in self._named_members()
            if own.scales is not None and own.scales.casts and module in inside
        }

    def parameters(self) -> Iterator[Parameter]:
        """The policies' `Learned` scales, in a fixed order, for an optimizer.

        Those of torch's linear and convolution layers exist from the start. Others are made when
        their products first run or are loaded, and asking before either raises RuntimeError.
        """
        store, tables = self._rules.scales, self._tables()
        if store is None:
            return iter(())
        slots = [table.slots[key] for table in tables.values() for key in sorted(table.slots)]
        members = self._named_members()
        has_run = any(own.record.facts(RAN) for *_, own in members)
        if not has_run and not any(slot.stored().any() for slot in slots):
            for name, module, own in members:
                if module is not None and may_learn_more(module, own.policy):
                    raise RuntimeError(
                        f"the Learned scales of {label(name, module)} do not exist until it has "
                        "run. Call calibrate([batch]) or load_state_dict before parameters()"
                    )
        store.gave_parameters = True
        return iter([slot.parameter for slot in slots if isinstance(slot, LearnedSlot)])

    def remove(self) -> None:
        """Restore the model. Doing so again does nothing."""
        if self._end() and not self._rules.judged:  # only parts of the model were called
            self._rules.check()

    def _end(self) -> bool:
        """Takes the simulation off its modules. Returns whether any still had it."""
        with lock:
            if self._final is not None:
                return False
            try:
                self._final = self.coverage()
            finally:
                mine = [
                    m for m, own in self._members() if m is not None and assignment_of(m) is own
                ]
                for module in mine:
                    dismiss(module)
                # A checkpoint that is recomputed later must not fill the cache again.
                self._rules.cache = None
                for _, own in self._members():
                    own.repeats.clear()
            return bool(mine)

    def _members(self) -> list[tuple[Module | None, Assignment]]:
        return [(member(), assignment) for member, assignment in list(self._rules.members)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *exception: Any) -> None:
        if kind is None:
            self.remove()
        else:
            self._end()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"members": self._members()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _from_version_1(state) if "_scopes" in state else dict(state)
        members = state.pop("members")
        vars(self).update(state)
        self._rules.members = [(weakref.ref(m), own) for m, own in members if m is not None]


Simulation.__module__ = "qfast"


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    scopes = state["_scopes"]
    members = [(scope.args[0], scope.args[1].assignment) for scope in scopes]
    members = [(module, assignment) for module, assignment in members if assignment is not None]
    rules = members[0][1].rules if members else Rules([], False)
    for _, assignment in members:
        assignment.rules = rules
    model = scopes[0].args[0] if scopes else Module()
    return {"_model": model, "_rules": rules, "_final": state["_final"], "members": members}


def simulate(
    model: Module, policies: Policies, *, strict: bool = False, cache_weights: bool = False
) -> Simulation:
    """Round the operators that run inside `model`, from now until the result is removed.

    `policies` maps patterns to a `Policy`, or to None for no rounding. A pattern is a glob over the
    names in `named_modules()`, and covers the modules inside those that it matches. Later patterns
    win. One policy alone means {"*": policy}.

    With `strict`, a product that no policy covers raises ValueError when it runs, unless its policy
    skips it or is None. So does a pattern whose casts round nothing, which otherwise warns.

    With `cache_weights`, the forward pass rounds each parameter once and keeps the copy. That is
    dropped when torch can see that the parameter changed. The caller promises not to change it in
    any other way, such as in place through `.data`.
    """
    patterns, matched = match(model, policies)
    warn_of_overridden(model, patterns, matched)
    warn_if_rounded(model, matched, "Leave `weight` out of the policies")
    return start(model, policies, strict, cache_weights)


def start(
    model: Module, policies: Policies, strict: bool = False, cache_weights: bool = False
) -> Simulation:
    """`simulate` with no advice, for the functions that only look at a model through it."""
    patterns, matched = match(model, policies)
    rules = Rules(patterns, strict)
    rules.scales = store_for(rule.policy for rule in patterns)
    if not isinstance(cache_weights, bool):
        raise TypeError(f"cache_weights must be True or False, got {cache_weights!r}")
    if cache_weights:
        if not any(rule.policy and can_cache(rule.policy.weight) for rule in matched.values()):
            raise ValueError(
                "cache_weights=True would keep nothing: no policy has a `weight` cast that is "
                "deterministic and no function, with any scale on the CPU or Static. Leave "
                "cache_weights out"
            )
        rules.cache = WeightCache()
    with lock:
        for name, module in model.named_modules():
            if (own := assignment_of(module)) and not own.is_removed:
                raise ValueError(
                    f"{label(own.name, module)} is already simulated. Remove that simulation "
                    "first, with its remove() or with qfast.remove_simulation(model)"
                )
            if strict and is_opaque(module, matched.get(module)):
                raise ValueError(
                    f"strict=True, but {printable(name) or 'the model'} is TorchScript"
                )
        for name, module in model.named_modules():
            enrol(module, Assignment(rules, matched.get(module), name))
        # What `torch.compile` returns only wraps the model.
        for _, assignment in rules.members:
            if assignment.name in ("", "_orig_mod"):
                assignment.is_root = True
    return Simulation(model, rules)


def calibrate(model: Module, batches: Iterable[Any], loss: Loss | None = None) -> None:
    """Set each `Static` scale that `batches` reach, in the model's policies and its quantizers.

    A batch is a tensor, a tuple of arguments or a dict of keyword arguments. The model runs on each
    in evaluation mode, and the casts that are being calibrated round nothing meanwhile. With `loss`
    it stays in its mode, and runs `loss(model, batch)` and that loss's backward pass, which reaches
    the casts of gradients too. `Delayed` and `Learned` scales are set only if they have no value.

    The model's parameters, gradients and buffers stay as they were. So do all scales, if it fails.
    """
    if not isinstance(model, Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    survey(model)
    assignments = [own for own in map(assignment_of, model.modules()) if own is not None]
    stores = [own.scales.store for own in assignments if own.scales is not None]
    stores += [m._scales.store for m in model.modules() if isinstance(m, Quantizer) and m._scales]
    if not stores:
        raise ValueError(
            "there is nothing to calibrate: no cast in the model's policies or quantizers has a "
            "Static, Delayed or Learned scale"
        )
    _forget_scales(assignments)
    calibrate_stores(model, list(dict.fromkeys(stores)), batches, loss)


def _forget_scales(assignments: Iterable[Assignment]) -> None:
    """Drops all that was made with the static scales as they are. Calibration makes none of it."""
    for own in assignments:
        own.repeats.clear()
        if own.rules.cache is not None:
            own.rules.cache.clear()


def remove_simulation(model: Module) -> None:
    """Restore a model whose `Simulation` is not at hand, such as a copy or one that was loaded."""
    for module in model.modules():
        dismiss(module)
