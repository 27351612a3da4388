"""The torch function mode that sees each operator of a simulated or observed module."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from qfast._torch import (
    TracedMode,
    evaluated_while_tracing,
    function_modes,
    in_traced_backward,
    never_compiled_alone,
    run_under,
    with_side_effects,
)

from ..frames import origins
from ..frames.frame import Frame
from ..frames.origins import NOT_TENSORS, is_activation, starts_with_activation
from ..frames.scales import placed
from ..frames.site import Site
from ..operators import repeats
from ..operators.arithmetic import handle_arithmetic
from ..operators.handlers import FOREIGN, HANDLERS, OPAQUE, handle
from ..policies import names
from ..policies.record import USED

# Namespaces whose operators move or round tensors, and multiply no matrices.
_HARMLESS = ("c10d", "_c10d_functional", "fsdp", "profiler", "prims", "_dtensor", "qfast")
_FACTORIES = ("arange", "eye", "rand", "randn", "ones_like", "empty_like", "full_like")
_CHECKPOINT = "tag_activation_checkpoint"  # the operator that the compiler makes of a checkpoint
_ARITHMETIC = "(arithmetic)"  # stands for a handler's key, under a policy that asks for arithmetic


# A function's name; the key of its handler, if it has one; whether it is a product; and whether
# activations alone make its result one, with nothing else to follow.
_Description = tuple[str, str, bool, bool]


def _derive(function: Any) -> _Description:
    name = getattr(function, "__name__", "")
    namespace = getattr(function, "namespace", None)
    if not isinstance(namespace, str):  # all of an operator's overloads, or a plain function
        module = getattr(function, "__module__", None) or ""
        namespace = module.rpartition(".")[2] if ".ops." in f"{module.replace('_', '')}" else "aten"
    name = name.partition(".")[0]  # an operator of torch.ops has its overload after a dot
    foreign = namespace not in ("aten", "higher_order")
    name = f"{namespace}::{name}" if foreign else name
    is_product = names.is_product(name)
    if name in HANDLERS or is_product:
        key = name if name in HANDLERS else OPAQUE
    else:
        key = FOREIGN if foreign and namespace not in _HARMLESS else ""
    return name, key, is_product, not (origins.is_in_place(name) or origins.ignores_values(name))


# Every torch function looks here, and a hit in `lru_cache` would cost more than one in a dict.
_described: dict[Any, _Description] = {}
_MOST_DESCRIBED = 2048


@evaluated_while_tracing
def _describe(function: Any) -> _Description:
    if len(_described) >= _MOST_DESCRIBED:
        _described.clear()
    description = _derive(function)
    with suppress(TypeError):  # it cannot be hashed
        _described[function] = description
    return description


def is_needed(name: str) -> bool:
    """Whether the mode must see the function with this name: to round it, or to follow it."""
    return name in HANDLERS or names.is_product(name) or name in _FACTORIES


class Interceptor(TracedMode):
    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    @never_compiled_alone(calls=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = self.frame
        if is_dynamo_compiling():
            return _traced(frame, func, args, kwargs or {})
        try:
            name, key, is_product, only_reads = _described[func]
        except (KeyError, TypeError):
            name, key, is_product, only_reads = _describe(func)
        form, policy = None, frame.policy
        if policy is not None and policy._has_arithmetic and (not key or name in names.SUMS):
            key = _ARITHMETIC
        elif key and (assignment := frame.assignment) is not None:
            sums_activation = name in names.SUMS and args and is_activation(args[0], frame.table)
            if sums_activation or (name in assignment.passed_over and frame.listener is None):
                key = ""
            elif func is linear and not kwargs:
                form = repeats.form_in(frame, args)
                if (repeat := assignment.repeats.get(form)) is not None:
                    return repeat.run(*args)
        if not key:
            result = func(*args, **kwargs) if kwargs else func(*args)
        elif key is _ARITHMETIC:
            result = handle_arithmetic(Site(frame, name, func, args, kwargs or {}))
        else:
            result = handle(key, Site(frame, name, func, args, kwargs or {}), is_product)
        # Most calls give a size or the like, or make an activation from another.
        if only_reads:
            if type(result) in NOT_TENSORS:
                return result
            values = args if not kwargs else () if "out" in kwargs else (*args, *kwargs.values())
            if starts_with_activation(values, frame.table):
                return result
            unseen = name in origins.MULTIPLY and frame.listener is None
            if unseen and origins.scales_activation(values, frame.table):
                return result
        _follow(frame, name, is_product, func, args, kwargs or {}, result)
        if form is not None:
            repeats.remember(frame, form, *args[:2])
        return result


def _traced(frame: Frame, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, key, is_product, _ = _describe(func)
    if name == "unflatten" and not kwargs:
        func = torch.unflatten  # under a mode, the compiler cannot follow the method
    if in_traced_backward():
        return func(*args, **kwargs)
    if name == _CHECKPOINT:
        return func(partial(run_in, frame, args[0]), *args[1:], **kwargs)
    policy = frame.policy
    if policy is not None and policy._has_arithmetic and (not key or name in names.SUMS):
        result = handle_arithmetic(Site(frame, name, func, args, kwargs))
    elif key:
        result = handle(key, Site(frame, name, func, args, kwargs), is_product)
    else:
        result = func(*args, **kwargs)
    _follow(frame, name, is_product, func, args, kwargs, result)
    return result


def _follow(
    frame: Frame, name: str, is_product: bool, func: Any, args: Any, kwargs: Any, result: Any
) -> None:
    """Gives the tensors that a call has made or written to their origin."""
    made = [result] if type(result) is torch.Tensor else origins.tensors_in([result])
    if not made and name != "__setitem__":
        return
    held, inputs = frame.held(), origins.inputs_of(name, args, kwargs)
    known = [origins.origin_of(x, held) for x in inputs]
    writes = origins.is_in_place(name) or kwargs.get("out") is not None
    if len(known) == 1 and known[0] is origins.OF_ACTIVATION and not writes:
        return
    origin = origins.combined(name, is_product, inputs, known)
    if origin.kind < origins.SELECTED:
        for i, each in enumerate(known):
            if each.kind >= origins.SELECTED:
                _note_use(frame, each.sources)
                if frame.listener is not None and not is_product:
                    frame.listener.mixed(frame, inputs[i])
    else:
        if made and frame.assignment is not None and frame.assignment.scales is not None:
            origin = placed(origin, made[0], inputs, known)
        if frame.listener is not None:
            frame.listener.derived(made, func, args, kwargs)
    if writes:
        for x in origins.tensors_in([kwargs.get("out")]) or origins.tensors_in(args[:1]):
            origins.mark_written(x, origin, held)
    if origin.kind != origins.ACTIVATION:
        for x in made:
            if origins.origin_of(x, held).kind != origin.kind:  # it may be an input, unchanged
                origins.mark(x, origin, held)


def _note_use(frame: Frame, parameters: tuple[torch.Tensor, ...]) -> None:
    for parameter in parameters:
        owner = frame.owner(parameter) if parameter.ndim > 1 else None
        if owner is not None:
            owner[0].record.add(USED, owner[1])


@never_compiled_alone(calls=True)
def active_mode() -> Interceptor | None:
    for mode in function_modes():
        if isinstance(mode, Interceptor):
            return mode
    return None


@never_compiled_alone(calls=False)
def run_in(frame: Frame, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = active_mode()
    if mode is None:
        return run_under(Interceptor(frame), function, *args, **kwargs)
    outer = mode.frame
    try:
        with_side_effects(setattr, mode, "frame", frame)
        return function(*args, **kwargs)
    finally:
        with_side_effects(setattr, mode, "frame", outer)
