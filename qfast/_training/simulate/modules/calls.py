"""Opens a frame for each call of a module, and records that it ran."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.utils.parametrize import ParametrizationList

from qfast._torch import (
    backward_pass_id,
    is_rounding,
    never_compiled_alone,
    own_children,
    show_modes_in_graphs,
    with_side_effects,
)
from qfast._training.casts.state.binding import end_step

from ..frames.attachment import Attachment, assignment_of, attachment_of, can_attach
from ..frames.frame import Frame
from ..frames.held import held_by, hold, hold_all, may_hold, plain_attributes
from ..frames.origins import tensors_in
from ..policies.coverage import coverage_of, matrices_of
from ..policies.record import ALONE, RAN
from ..policies.rules import Assignment, Rules, label, warn
from .headroom import FEWEST_MODULES, with_headroom
from .interceptor import active_mode, is_needed, run_in

Function = Callable[..., Any]


@never_compiled_alone(calls=False)
def enter(
    module: Module,
    attachment: Attachment | None,
    opener: str,
    function: Function,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Calls `function` as the module's forward. `opener` names the kind of wrapper that asks."""
    frame = None if attachment is None else _open(module, attachment, opener, args, kwargs)
    if frame is None:
        return function(*args, **kwargs)
    listener = attachment.listener  # type: ignore[union-attr]
    if listener is not None:
        result = listener.run_module(frame, function, args, kwargs)
    elif not is_dynamo_compiling() and _is_large_model(frame.assignment):
        result = with_headroom(run_in, frame, function, *args, **kwargs)
    else:
        result = run_in(frame, function, *args, **kwargs)
    _close(frame, result)
    return result


@never_compiled_alone(calls=True)
def _is_large_model(assignment: Assignment | None) -> bool:
    if assignment is None or not assignment.is_root:
        return False
    return len(assignment.rules.members) >= FEWEST_MODULES


@never_compiled_alone(calls=False)
def run_hooks(
    module: Module, attachment: Attachment, call: Function, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Runs a module's hooks under its policy. `call` runs them and the forward, whose own wrapper
    opens another frame."""
    frame = _open(module, attachment, "", args, kwargs)
    if frame is None:
        return call(*args, **kwargs)
    result = run_in(frame, call, *args, **kwargs)
    _close(frame, result)
    return result


@never_compiled_alone(calls=True)
def _open(
    module: Module, attachment: Attachment, opener: str, args: Any, kwargs: dict[str, Any]
) -> Frame | None:
    if not attachment.is_in_use():
        return None
    mode, assignment = active_mode(), attachment.current()
    outer = None if mode is None else mode.frame
    if outer is None:
        frame = _outermost(module, assignment, args, kwargs)
    elif is_dynamo_compiling() and not outer.traced:
        show_modes_in_graphs(is_needed)
        held = outer.traced_table()
        with_side_effects(hold_all, held, list(module.modules()))
        frame = Frame(module, assignment, None, held, run_in)
    else:
        with_side_effects(hold, outer.held(), module)  # a hook may have replaced its tensors
        if opener and outer.module is module and outer.opener not in ("", opener):
            return None  # another of its wrappers has opened this call
        frame = outer.inside(module, assignment)
    frame.opener, frame.in_hooks = opener, not opener
    frame.listen(attachment)
    if assignment is not None and assignment.scales is not None:
        around = None if outer is None else outer.assignment
        frame.ends_step = around is None or around.rules is not assignment.rules
    if assignment is not None and assignment.is_root:
        with_side_effects(setattr, assignment.rules, "judged", True)
    return frame


@never_compiled_alone(calls=True)
def _close(frame: Frame, result: Any) -> None:
    module, assignment, outer = frame.module, frame.assignment, frame.outer
    hooks_follow = outer is not None and outer.in_hooks and outer.module is module
    if assignment is None or hooks_follow:
        return
    assignment.record.add(RAN)
    if frame.ends_step and assignment.scales is not None:
        end_step(assignment.scales, module.training, result)
    if not (is_dynamo_compiling() or assignment.is_root):
        assignment.has_run = True
    if assignment.rule is not None:
        with_side_effects(setattr, assignment.rule, "ran", True)
    if assignment.is_root:
        assignment.rules.check()
        if assignment.rules.strict and not is_dynamo_compiling():
            _warn_of_unrounded(module, assignment.rules)
        if assignment.rules.cache is not None and not is_dynamo_compiling():
            assignment.rules.cache.check()


def _warn_of_unrounded(model: Module, rules: Rules) -> None:
    """Warns once of weights that a strict run did not round. It refused no product, so they were
    used where the mode cannot see, or under another module's policy."""
    if rules.warned:
        return
    rules.warned = True
    members = ((name, module, assignment_of(module)) for name, module in model.named_modules())
    coverage = coverage_of([(name, m, own) for name, m, own in members if own is not None], ())
    if coverage.unrounded:
        warn(
            f"strict=True, but no product rounded {', '.join(coverage.unrounded)}. Give the module "
            "that multiplies such a weight a `weight` cast, or its holder the policy None"
        )


@never_compiled_alone(calls=True)
def _outermost(
    module: Module, assignment: Assignment | None, args: Any, kwargs: dict[str, Any]
) -> Frame:
    show_modes_in_graphs(is_needed)
    if is_dynamo_compiling():
        modules = holders = list(module.modules())
        _warn_of_newcomers(modules)
    elif is_rounding():
        raise RuntimeError(
            f"a simulated or observed {type(module).__name__} cannot run inside an arithmetic "
            "block. Call it outside the block, or remove the simulation"
        )
    else:
        modules, holders = survey(module)
        is_called = backward_pass_id() == -1 and not isinstance(module, ParametrizationList)
        if is_called and assignment is not None and not assignment.is_root:
            _note_called_alone(assignment)
    held = held_by(modules, holders, tensors_in([*args, *kwargs.values()]))
    return Frame(module, assignment, None, held, run_in)


def _note_called_alone(assignment: Assignment) -> None:
    """Records a call from outside the model's forward, as from a method such as `encode`. No
    wrapper sees that method's own operators."""
    if assignment.record.facts(ALONE):
        return
    assignment.record.add(ALONE)
    for member, own in assignment.rules.members if assignment.rules.strict else ():
        module, is_above = member(), not own.name or assignment.name.startswith(f"{own.name}.")
        if is_above and module is not None and own.policy is not None and matrices_of(module):
            warn(
                f"strict=True, but {assignment.name} was called from outside the forward of "
                f"{label(own.name, module)}, so any product with {matrices_of(module)[0]} there is "
                "not seen. Make such calls from the forward of a simulated module"
            )


def survey(model: Module) -> tuple[list[Module], list[Module]]:
    """Lists the modules, and those of them that `may_hold`. It brings any that were added to a
    simulated one under its patterns."""
    found: list[tuple[Module, Attachment | None]] = [(model, attachment_of(model))]
    modules, holders = {model: None}, []
    for module, attachment in found:
        parent = None
        if attachment is not None:
            attachment.attributes, parent = plain_attributes(module), attachment.assignment
        if attachment is None or may_hold(module, attachment):
            holders.append(module)
        for key, child in own_children(module).items():
            if child is None or child in modules:
                continue
            modules[child], attached = None, attachment_of(child)
            own = None if attached is None else attached.current()
            if parent is not None and (own is None or own.rules is not parent.rules):
                Rules.adopt(child, parent, f"{parent.name}.{key}" if parent.name else key)
                attached = attachment_of(child)
            found.append((child, attached))
    return list(modules), holders


def _warn_of_newcomers(modules: list[Module]) -> None:
    first = assignment_of(modules[0])
    for module in modules if first is not None and len(first.rules.rules) > 1 else ():
        if attachment_of(module) is None and can_attach(module):
            warn(
                f"a {type(module).__name__} was added to the model after simulate, and compiled "
                "code gives it its caller's policy. To have the patterns matched against it, call "
                "coverage() before the compiled model runs"
            )
