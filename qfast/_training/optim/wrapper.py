"""The base of the optimizers that wrap another: `QuantizedOptimizer` and `OptimLP`."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from qfast._torch import (
    FOUND_INF,
    GRAD_SCALE,
    HAS_STEPPED,
    LOAD_HOOKS,
    SAVE_HOOKS,
    STEP_HOOKS,
    UNSCALES_ITSELF,
    has_step_pre_hooks,
    not_compiled,
    step_without_hooks,
)

from . import checkpoint
from .working_copies import Substitution

# torch keeps these counters and coefficients as tensors, but they are not per-element state.
SCALAR_STATE = ("step", "eta", "mu", "mu_product", "t", "H_diag")

_SHARED = ("param_groups", "state", "defaults")
_HOOKS = (*STEP_HOOKS, *SAVE_HOOKS, *LOAD_HOOKS)
# Schedulers and GradScaler leave these on the optimizer that they were given.
_NOTES = (HAS_STEPPED, GRAD_SCALE, FOUND_INF)


class Wrapper(Optimizer):
    """Shares the wrapped optimizer's groups, state and hooks, even after a load has replaced them.

    The wrapper runs the hooks, around all of its own work. A subclass must define the methods that
    raise NotImplementedError here.
    """

    # The key of the wrapper's own state in a state dict, and its fields that are per parameter.
    _KEY: ClassVar[str]
    _BY_PARAMETER: ClassVar[tuple[str, ...]]
    # Whether `_step` does GradScaler's work, as a fused optimizer's step does.
    _SERVES_GRAD_SCALER: ClassVar[bool] = False

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Wrapper):
            raise TypeError(f"give a torch.optim optimizer to wrap, not {type(optimizer).__name__}")
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        hidden = name in _NOTES or (name == UNSCALES_ITSELF and not self._SERVES_GRAD_SCALER)
        if hidden or name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        if name in _HOOKS and not hasattr(self.optimizer, name):  # as in accelerate's wrapper
            return vars(self).setdefault(name, OrderedDict())
        if name == "state" and self._spreads_state():
            return checkpoint.with_entry(self.optimizer.state, self._KEY)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED:
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, a copy has no hooks, and not the step that a scheduler has wrapped.
        return {name: value for name, value in vars(self).items() if name not in ("step", *_HOOKS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    @not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Under dynamic scaling, a step whose gradients overflowed changes only the scale."""
        if closure is not None:
            return self._step_with_hooks(closure)
        if has_step_pre_hooks(self) and not checkpoint.in_get_or_set_state_dict():
            self._prepare_for_hooks()
        return self._step_with_hooks()

    def _prepare_for_hooks(self) -> None:
        """Gives the gradients the values that a hook would see on a plain optimizer."""

    @Optimizer.profile_hook_step
    def _step_with_hooks(self, closure: Callable[[], Any] | None = None) -> Any:
        setattr(self.optimizer, HAS_STEPPED, True)  # for a scheduler of the wrapped optimizer
        recording = torch.is_grad_enabled()
        try:
            with torch.no_grad():
                if not self.optimizer.state and checkpoint.in_get_or_set_state_dict():
                    return self._make_state()
                return self._step(closure)
        except BaseException:
            torch.set_grad_enabled(recording)
            # GradScaler would multiply its next scale by the one that it left here.
            for name in (GRAD_SCALE, FOUND_INF):
                vars(self).pop(name, None)
            raise

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with one more key. It loads with `weights_only=True`."""
        before, after = (getattr(self, name) for name in SAVE_HOOKS)
        for hook in list(before.values()):
            hook(self)
        state_dict = Substitution(self.optimizer, {}, SAVE_HOOKS).run(self.optimizer.state_dict)
        own = self._own_state(complete=checkpoint.in_any_call())
        if self._spreads_state():
            indices = [index for index, p in self._parameters() if p.requires_grad]
            state_dict = checkpoint.spread(state_dict, self._KEY, own, indices)
        return self._through(after, state_dict | {self._KEY: own})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of a plain torch optimizer too. One that is refused changes nothing."""
        before, after = (getattr(self, name) for name in LOAD_HOOKS)
        state_dict = self._through(before, dict(state_dict))
        state_dict = checkpoint.gathered(state_dict, self._KEY, self._BY_PARAMETER)
        own = state_dict.pop(self._KEY, None)
        if own is None and self._spreads_state():
            warnings.warn(
                "this checkpoint holds only a plain optimizer's state, so master weights, random "
                "bits and the loss scale do not resume from it",
                stacklevel=2,
            )
        take_own = self._read_own_state(own)
        # torch casts the state to each parameter's dtype, which must be the update's here.
        copies = {
            p: torch.empty_like(p, dtype=self._update_dtype(p))
            for _, p in self._parameters()
            if p.dtype != self._update_dtype(p)
        }
        load = partial(self.optimizer.load_state_dict, state_dict)
        Substitution(self.optimizer, copies, LOAD_HOOKS).run(load)
        take_own()
        for hook in list(after.values()):
            hook(self)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        raise NotImplementedError

    def _has_own_state(self) -> bool:
        """Whether later steps depend on anything that the wrapped optimizer does not store."""
        raise NotImplementedError

    def _own_state(self, complete: bool) -> dict[str, Any]:
        """If `complete`, each trainable parameter has every entry, and no value is None."""
        raise NotImplementedError

    def _read_own_state(self, own: Any) -> Callable[[], None]:
        """Checks the stored state, and returns a function that applies it, so that a refused load
        changes nothing. `own` is None in a plain optimizer's state dict."""
        raise NotImplementedError

    def _update_dtype(self, p: Tensor) -> torch.dtype:
        return p.dtype

    def _spreads_state(self) -> bool:
        return checkpoint.in_get_or_set_state_dict() and self._has_own_state()

    def _through(self, hooks: dict[int, Any], state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in list(hooks.values()):
            changed = hook(self, state_dict)
            state_dict = state_dict if changed is None else changed
        return state_dict

    def _make_state(self) -> None:
        """torch.distributed.checkpoint steps a new optimizer with zero gradients, only to see its
        state. That is no step of training, so it runs on copies and rounds nothing."""
        copies = {}
        for _, p in self._parameters(with_gradients=True):
            copies[p] = p.detach().to(self._update_dtype(p), copy=True)
            copies[p].grad = torch.zeros_like(copies[p])
        Substitution(self.optimizer, copies, STEP_HOOKS).run(step_without_hooks(self.optimizer))

    def _parameters(self, with_gradients: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Each with its index in a state dict."""
        everything = enumerate(p for group in self.optimizer.param_groups for p in group["params"])
        return ((i, p) for i, p in everything if not with_gradients or p.grad is not None)
