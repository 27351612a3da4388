"""Runs a module's forward under the mode that intercepts its operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .._eager import evaluated_while_tracing
from . import checkpointing
from .coverage import Sighting
from .listener import Listener
from .operators import HANDLERS
from .policy import Policy
from .site import Site

# Only the first argument of these gives the result its values.
_LIKE_ANOTHER = ("to", "type_as", "view_as", "expand_as", "reshape_as")


class Scope:
    """Stands in for a module's `forward`. Copies and pickles of the module get their own.

    Hooks would not do: an interrupt skips the one that must leave the mode.
    """

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self.shadowed = vars(module).get("forward")
        self.simulated = self.matched = self.strict = False
        self.policy: Policy | None = None
        self.listener: Listener | None = None
        self.sightings: dict[Sighting, None] = {}

    @property
    def label(self) -> str:
        return f"{self.name or 'the model'} ({type(self.module).__name__})"

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward. `inspect.signature` follows this."""
        return self.shadowed or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """torch.export reads this."""
        return type(self.module).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.listener is not None:
            return self.listener.run_module(self, args, kwargs)
        return self.run(self.forward, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.shadowed is not None:
            return self.shadowed(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mode = active_mode()
        if mode is None:
            if not torch.compiler.is_compiling():
                checkpointing.install(_resumer)
            with Interceptor(self):
                return function(*args, **kwargs)
        outer = mode.frame
        mode.frame = frame = Frame(self, mode)
        try:
            result = function(*args, **kwargs)
        finally:
            mode.frame = outer
        if isinstance(result, Tensor) and frame.is_weight(result):  # as from a parametrization
            outer.derived.append(result)
        return result

    def replicate(self) -> Module:
        """nn.DataParallel's shallow copy of the module needs a scope that calls that copy."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        scope = object.__new__(Scope)
        vars(scope).update(vars(self), module=replica)
        vars(replica)["forward"] = scope
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listener": None}


def attach(model: Module) -> list[Scope]:
    """A scope for each module that runs Python, which is the one that it has, if any."""
    scopes = []
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or _is_compiled_wrapper(module):
            continue
        scope = scope_of(module) or Scope(module, name)
        vars(module).update(forward=scope, _replicate_for_data_parallel=scope.replicate)
        scopes.append(scope)
    return scopes


def release(scope: Scope) -> None:
    """Takes a scope off its module, unless it is still simulating or being listened to."""
    attributes = vars(scope.module)
    if scope.simulated or scope.listener is not None or attributes.get("forward") is not scope:
        return
    del attributes["forward"], attributes["_replicate_for_data_parallel"]
    if scope.shadowed is not None:
        attributes["forward"] = scope.shadowed


def scope_of(module: Module) -> Scope | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Scope) else None


def _is_compiled_wrapper(module: Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


class Frame:
    """One call of a module."""

    def __init__(self, scope: Scope, mode: "Interceptor") -> None:
        self.scope, self.mode = scope, mode
        self.in_attention = False
        self.derived: list[Tensor] = []  # made from weights alone, as by a cast or a mask

    def resuming(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which runs in this scope whenever it is called."""
        scope, derived = self.scope, list(self.derived)

        def inside(*args: Any, **kwargs: Any) -> Any:
            active_mode().frame.derived += derived  # type: ignore[union-attr]
            return function(*args, **kwargs)

        return lambda *args, **kwargs: scope.run(inside, *args, **kwargs)

    def is_weight(self, x: Tensor) -> bool:
        if isinstance(x, Parameter):
            return True
        # Under torch.func, a module's parameters are plain tensors.
        return any(x is known for known in [*self.derived, *self.scope.module._parameters.values()])

    def follow(self, name: str, args: Any, result: Any) -> None:
        made = [x for x in _flatten([result]) if isinstance(x, Tensor)]
        if not made or name.startswith("new_") or name.endswith("_like"):
            return
        inputs = _flatten(args[:1] if name in _LIKE_ANOTHER else args)
        buffers, from_weight = self.scope.module._buffers.values(), False
        for x in inputs:
            if isinstance(x, Tensor) and self.is_weight(x):
                from_weight = True
            elif isinstance(x, Tensor) and not any(x is buffer for buffer in buffers):
                # An in-place operator may have mixed an activation in.
                self.derived = [known for known in self.derived if known is not result]
                return
        if from_weight:
            self.derived += made


def _flatten(values: Any) -> list[Any]:
    return [x for value in values for x in (value if type(value) in (list, tuple) else (value,))]


@evaluated_while_tracing
def _name_of(function: Any) -> str:
    # An operator of torch.ops, as an exported module calls, has its overload after a dot.
    if getattr(function, "namespace", "aten") not in ("aten", "higher_order"):
        return ""
    return getattr(function, "__name__", "").partition(".")[0]


class Interceptor(TorchFunctionMode):
    def __init__(self, scope: Scope) -> None:
        self.frame = Frame(scope, self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, frame, result = kwargs or {}, self.frame, None
        name = _name_of(func)
        if name == "unflatten" and not kwargs and torch.compiler.is_dynamo_compiling():
            func = torch.unflatten  # under a mode, the compiler cannot follow the method
        if name == "tag_activation_checkpoint":  # the compiler's form of a checkpoint
            args = (frame.resuming(args[0]), *args[1:])
        handler = HANDLERS.get(name)
        if handler is not None:
            site = Site(frame, name, func, args, kwargs)
            if kwargs.get("out") is not None or kwargs.get("out_dtype") is not None:
                result = site.unsupported("it was given out= or out_dtype=")
            else:
                result = handler(site, *args, **{k: v for k, v in kwargs.items() if k != "out"})
        if result is None:
            result = func(*args, **kwargs)
        frame.follow(name, args, result)
        return result


def active_mode() -> Interceptor | None:
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, Interceptor):
            return mode
    return None


def _resumer(function: Callable[..., Any]) -> Callable[..., Any]:
    mode = active_mode()
    return function if mode is None else mode.frame.resuming(function)
