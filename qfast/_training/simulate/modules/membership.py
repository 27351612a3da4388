"""Takes modules into a simulation or an observation, and out again."""

import weakref
from collections.abc import Callable

from torch.nn import Module

from ..frames.attachment import assignment_of, attachment_of, can_attach
from ..frames.listener import Listener
from ..policies.rules import Assignment, Rule, Rules, is_opaque, label
from ..policies.state import table_for
from . import checkpointing
from .scope import attached, lock


def enrol(module: Module, assignment: Assignment) -> None:
    with lock:
        rules = assignment.rules
        if not can_attach(module) and any(member() is module for member, _ in rules.members):
            return
        if rules.strict and is_opaque(module, assignment.rule):
            raise ValueError(f"strict=True, but {label(assignment.name, module)} is TorchScript")
        if rules.scales is not None:
            name = label(assignment.name, module)
            assignment.scales = table_for(rules.scales, name, module, assignment.policy)
        rules.members.append((weakref.ref(module), assignment))
        if can_attach(module):
            _assign(module, assignment)


def adopt(module: Module, parent: Assignment, name: str) -> None:
    """Enrols a module that was put into a simulated one, unless it has a simulation of its own."""
    with lock:
        rules, own = parent.rules, assignment_of(module)
        if own is not None and (own.rules is rules or own.rules.token != rules.token):
            return
        if checkpointing.is_replaying():
            return
        if any(removed() is module for removed in rules.removed):
            assignment = Assignment(rules, Rule("", None), name)
            assignment.is_removed = True
        elif own is None:
            assignment = Assignment(rules, rules.for_newcomer(name, parent.rule), name)
        else:  # a copy of a module of this simulation
            same = (rule for rule in rules.rules if own.rule and rule.pattern == own.rule.pattern)
            assignment = Assignment(rules, next(same, own.rule), name)
        enrol(module, assignment)
        if own is not None and own.scales is not None and assignment.scales is not None:
            assignment.scales.copy_from(own.scales)


# The wrappers call `adopt`, and `adopt` installs wrappers, so neither file can import the other.
Rules.adopt = adopt


def dismiss(module: Module) -> None:
    """Takes a module out of its simulation. In a model that stays simulated, it then counts as
    having the policy None."""
    with lock:
        if (own := assignment_of(module)) is not None:
            own.rules.removed.append(weakref.ref(module))
            if own.rules.cache is not None:
                own.rules.cache.clear()
        if attachment_of(module) is not None:
            _assign(module, None)


def _assign(module: Module, assignment: Assignment | None) -> None:
    with attached(module) as attachment:
        checkpointing.note_change(module, attachment.assignment)
        attachment.assignment = assignment


def listen(model: Module, listener: Listener, borrows: bool = False) -> Callable[[], None]:
    """Shows `listener` the operators of `model`, until the result is called.

    With `borrows` it replaces any other listener until then. Without, another one is an error.
    """
    before: dict[Module, tuple[Listener | None, str]] = {}
    modules = {module: name for name, module in model.named_modules() if can_attach(module)}
    with lock:
        for module, name in modules.items():
            if not borrows and getattr(attachment_of(module), "listener", None) is not None:
                raise ValueError(
                    f"{label(name, module)} is already observed. Remove that observation first"
                )
        for module, name in modules.items():
            with attached(module) as attachment:
                before[module] = attachment.listener, attachment.listener_name
                attachment.listener, attachment.listener_name = listener, name

    def stop() -> None:
        for module in modules:
            with attached(module) as attachment:
                attachment.listener, attachment.listener_name = before[module]

    return stop
