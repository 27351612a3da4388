"""`simulate`, and the handle that it returns."""

from typing import Any, Self

import torch
from torch.nn import Module

from .coverage import Coverage, LeftOut, coverage_of
from .policy import Policies, assign
from .scope import Scope, attach, release, scope_of


class Simulation:
    """What `simulate` returns. As a context manager, it removes itself on exit."""

    def __init__(self, scopes: list[Scope], hidden: list[LeftOut]) -> None:
        self._scopes, self._hidden = scopes, hidden
        self._final: Coverage | None = None

    def coverage(self) -> Coverage:
        """Each operator that has run, with its operands' casts and axes or why it has none."""
        return self._final or coverage_of(self._scopes, self._hidden)

    def remove(self) -> None:
        """Restore the model. Doing so again does nothing."""
        if self._final is None:
            self._final = self.coverage()
            _stop(self._scopes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()


Simulation.__module__ = "qfast"


def simulate(model: Module, policies: Policies, *, strict: bool = False) -> Simulation:
    """Round the operators that run inside `model`, from now until the result is removed.

    `policies` maps patterns to a `Policy`, or to None for no rounding. A pattern is a glob over the
    names in `named_modules()`, and covers the modules inside those that it matches. Later patterns
    win. One policy alone means {"*": policy}.

    With `strict`, a product that no policy covers raises ValueError when it runs, unless its module
    has the policy None.
    """
    assigned = assign(model, policies)
    hidden = []
    for name, module in model.named_modules():
        if (scope := scope_of(module)) and scope.simulated:
            raise ValueError(
                f"{scope.label} is already simulated. Remove that simulation first, with its "
                "remove() or with qfast.remove_simulation(model)"
            )
        if isinstance(module, torch.jit.ScriptModule):
            hidden.append(LeftOut(name, "", "", "qfast cannot see inside TorchScript"))
            if strict and assigned.get(module, True) is not None:
                raise ValueError(f"strict=True, but {name or 'the model'} is TorchScript")
    names = {module: name for name, module in model.named_modules()}
    scopes = attach(model)
    for scope in scopes:
        scope.name, scope.simulated, scope.strict = names[scope.module], True, strict
        scope.matched, scope.policy = scope.module in assigned, assigned.get(scope.module)
    return Simulation(scopes, hidden)


def remove_simulation(model: Module) -> None:
    """Restore a model whose `Simulation` is not at hand, such as a copy or one that was loaded."""
    _stop([scope for scope in map(scope_of, model.modules()) if scope])


def _stop(scopes: list[Scope]) -> None:
    for scope in scopes:
        scope.simulated = scope.matched = scope.strict = False
        scope.policy, scope.sightings = None, {}
        release(scope)
