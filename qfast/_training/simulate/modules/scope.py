"""Puts wrappers on a module that make its forward run under the interceptor, and takes them off.

Hooks would not do: an interrupt skips the one that must leave the mode, and so does a direct call
of `forward`. Other tools replace `forward` too, and may drop the wrapper there, so a second one
sits in the module's `__call__`. One that a tool keeps after removal just calls through.

The wrappers are methods and partial functions, since the compiler would make a graph for each
instance of any other class that it saw called. Pickled modules name the things in this file.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, update_wrapper, wraps
from types import FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from qfast import _torch
from qfast._torch import CALL, REPLICATE

from ..frames.attachment import Attachment, attachment_of
from ..frames.held import plain_attributes
from ..policies.record import OPERATOR
from ..policies.rules import Assignment, Rule, Rules
from . import checkpointing, routine
from .calls import enter, run_hooks

Function = Callable[..., Any]

_REDUCE = "__reduce_ex__"
lock = threading.RLock()  # for changes to any module's attachment


@contextmanager
def attached(module: Module) -> Iterator[Attachment]:
    """The module's attachment. Afterwards its wrappers come off, unless it is still in use."""
    with lock:
        attachment = attachment_of(module) or _attach(module)
        attachment.users += 1
    try:
        yield attachment
    finally:
        with lock:
            attachment.users -= 1
            if not (attachment.users or attachment.is_in_use()):
                _unwrap(module)
                for name in (CALL, REPLICATE, _REDUCE):
                    del vars(module)[name]


def _attach(module: Module) -> Attachment:
    _unwrap(module)
    attachment, attributes = Attachment(), vars(module)
    attachment.attributes = plain_attributes(module)
    attributes.setdefault("forward", _own_forward(module))
    _install(module, attachment)
    if not _is_method(attributes["forward"]):
        attributes["forward"] = Scope(module, attachment, attributes["forward"])
    return attachment


def _install(module: Module, attachment: Attachment) -> None:
    _follow_checkpoints()
    attributes, own = vars(module), _own_forward(module)
    # A tool that has wrapped the forward keeps the original in an attribute, and will put it back.
    for name, value in list(attributes.items()):
        if _is_method(value) or (isinstance(value, MethodType) and value == own):
            attributes[name] = _method_for(module)
    for name, function in ((CALL, _call), (REPLICATE, _replicate), (_REDUCE, _reduce)):
        attributes[name] = partial(function, module, attachment)


def _unwrap(module: Module) -> None:
    attributes = vars(module)
    for name, value in list(attributes.items()):
        if isinstance(value, Scope) and value.args[0] is module:
            attributes[name] = value = value.args[2] or _method_for(module)
        if _is_method(value) and value.__self__ is module:
            attributes[name] = _own_forward(module)
            if name == "forward":
                del attributes[name]


@cache
def _follow_checkpoints() -> None:
    _torch.check_module_calls()
    _torch.wrap_checkpoints(partial(checkpointing.recomputing, attached))


# The wrappers


def _own_forward(module: Module) -> Function:
    return type(module).forward.__get__(module)


def _method(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the forward of the module's class."""
    forward = partial(type(module).forward, module)
    return enter(module, attachment_of(module), "method", forward, args, kwargs)


def _method_for(module: Module) -> MethodType:
    """`_method`, bound to the module and with its forward's signature, which libraries inspect."""
    function = FunctionType(_method.__code__, globals())
    update_wrapper(function, type(module).forward, ("__doc__",), ())
    function.__name__ = "forward"
    return MethodType(function, module)


def _is_method(value: Any) -> bool:
    is_function = isinstance(value, MethodType) and isinstance(value.__func__, FunctionType)
    return is_function and value.__func__.__code__ is _method.__code__


class Scope(partial):  # type: ignore[type-arg]
    """Wraps a forward that another tool had put on the module."""

    def __new__(cls, *arguments: Any) -> "Scope":
        """Takes the first three arguments of `_scoped`, or none when it is being unpickled."""
        return super().__new__(cls, _scoped, *arguments)

    def __reduce__(self) -> Any:
        return Scope, (), (_scoped, self.args, {}, None)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            state = _scoped, _from_version_1(state), {}, None
        super().__setstate__(state)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Function:
        """`inspect.signature` follows this."""
        return self.args[2] or _own_forward(self.args[0])

    @property
    def __code__(self) -> Any:
        """torch.export reads this."""
        return type(self.args[0]).forward.__code__

    @property
    def __func__(self) -> Function:
        """accelerate wraps this, and can later unwrap only a forward that has it."""
        named = wraps(type(self.args[0]).forward)
        return named(lambda _, /, *args, **kwargs: self(*args, **kwargs))

    def replicate(self) -> Module:
        """Pickles of version 1 name this."""
        return _replicate(*self.args[:2])


def _scoped(
    module: Module, attachment: Attachment, previous: Any, /, *args: Any, **kwargs: Any
) -> Any:
    forward = partial(type(module).forward, module) if previous is None else previous
    return enter(module, attachment, "scope", forward, args, kwargs)


def _call(module: Module, attachment: Attachment, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the method that runs a module's hooks and its forward."""
    forward: Any = module.forward
    if not is_dynamo_compiling() and _is_method(forward) and forward.__self__ is module:
        result = routine.run(module, attachment, args, kwargs)
        if result is not routine.DECLINED:
            return result
    call = _torch.with_hooks(module)
    if isinstance(forward, partial):
        is_wrapped = forward.func is _scoped and forward.args[1] is attachment
    else:
        is_wrapped = _is_method(forward)
    has_hooks = _torch.has_forward_hooks(module)
    if has_hooks and not is_wrapped and attachment.is_in_use() and not is_dynamo_compiling():
        # Only a wrapper between the hooks and the forward can tell their operators apart.
        vars(module)["forward"], is_wrapped = Scope(module, attachment, forward), True
    if not is_wrapped:
        return enter(module, attachment, "call", call, args, kwargs)
    return run_hooks(module, attachment, call, args, kwargs) if has_hooks else call(*args, **kwargs)


# Copies


def _replicate(module: Module, attachment: Attachment) -> Module:
    replica, parameters = _torch.replica_of(module), _torch.own_parameters(module)
    if parameters:
        attachment.replicated = tuple(parameters)
    _rebind(replica, attachment)
    return replica


def _reduce(module: Module, attachment: Attachment, protocol: int) -> Any:
    """Has a copy's wrappers rebound to the copy once its state is set, or they would run the
    original. `copy.copy` has no hook for that but `__reduce_ex__`."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, arguments, *rest = reduced
    return (_awaiting_state, (make, arguments), *rest) if any(rest[:1]) else (make, arguments)


def _awaiting_state(make: Function, arguments: tuple[Any, ...]) -> Module:
    module: Module = make(*arguments)
    vars(module)["__setstate__"] = partial(_set_state, module)
    return module


def _set_state(module: Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    original, attachment = getattr(vars(module).get(CALL), "args", ()) or (None, Attachment())
    if original is module:  # a pickle has turned each method into the class's own
        _install(module, attachment)
    elif original is not None:  # a shallow copy, which shares its casts' generators and scales
        attachment = copy.copy(attachment)
        own = attachment.assignment
        holders = [] if own is None else [own, *own.rules.rules]
        shared = {id(each.policy): each.policy for each in holders if each.policy is not None}
        attachment.assignment = copy.deepcopy(own, shared)
        _rebind(module, attachment)


def _rebind(module: Module, attachment: Attachment) -> None:
    """Gives a shallow copy wrappers of its own."""
    for name, value in list(vars(module).items()):
        if isinstance(value, Scope):
            original, _, previous = value.args
            if isinstance(previous, MethodType) and previous.__self__ is original:
                previous = MethodType(previous.__func__, module)
            vars(module)[name] = Scope(module, attachment, previous)
    _install(module, attachment)


def _from_version_1(state: dict[str, Any]) -> tuple[Any, ...]:
    """A `Scope`'s arguments, from its state as qfast 0.1.0 pickled it. The module may not have its
    own state yet."""
    attachment = Attachment()
    # A removed Simulation keeps its old scopes, which must not displace those of a newer one.
    if state["simulated"] or attachment_of(state["module"]) is None:
        _install(state["module"], attachment)
    if state["simulated"]:
        rule = Rule("", state["policy"]) if state["matched"] else None
        attachment.assignment = Assignment(Rules([], state["strict"]), rule, state["name"])
        attachment.assignment.is_root = not state["name"]
        for operator in state["sightings"]:
            attachment.assignment.record.add(OPERATOR, *operator)
    return state["module"], attachment, state["shadowed"]
