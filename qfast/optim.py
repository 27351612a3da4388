"""Wraps any `torch.optim` optimizer in low precision."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qref._formats import check_seed

from ._cast import Cast, CastSpec, as_cast
from ._optim import stored
from ._optim.loss_scale import DynamicScale, LossScale
from ._optim.rounder import Rounder
from ._optim.shadows import inverse, standing_in, wide_dtype
from ._optim.weights import Master, Weights
from ._optim.wrapper import SCALAR_STATE, Wrapper
from ._saturation import saturates
from ._sharded import local_part, on_any_rank

__all__ = ["DynamicScale", "QuantizedOptimizer"]

_UNBOUNDED = Cast("float64")


class _OverflowError(Exception):
    """Carries a closure's loss out of a step that must be skipped."""


def _checked_cast(role: str, spec: CastSpec | None) -> Cast | None:
    cast = as_cast(role, spec)
    if cast is not None and cast.generator is not None:
        raise ValueError(f"{role}: the optimizer has its own random stream. Give it seed= instead")
    return cast


class QuantizedOptimizer(Wrapper):
    """Rounds what `optimizer` reads and writes. It shares that optimizer's groups, state and hooks.

    A step rounds each gradient while it is still scaled, unscales it, makes the update in float32
    or wider, and rounds the state, the master weight and the weight.

    Args:
        weight, grad: casts for the parameters and their gradients.
        state: one cast for every state tensor, or a dict from their names to casts.
        master: the cast of a copy of each parameter that takes the updates. None keeps no copy.
        loss_scale: a number, "dynamic" or a `DynamicScale`. Then call `scale(loss).backward()`.
        seed: of the stochastic casts. By default it is drawn from torch's generator at first use,
            or is 0 under torch.distributed, so that replicas agree.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        weight: CastSpec | None = None,
        grad: CastSpec | None = None,
        state: CastSpec | Mapping[str, CastSpec | None] | None = None,
        master: CastSpec | None = None,
        loss_scale: float | str | DynamicScale | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(optimizer)
        self._round = Rounder(check_seed(seed, 0)[0])
        self._weights = Weights(
            _checked_cast("weight", weight), _checked_cast("master", master), self._round
        )
        self._grad = _checked_cast("grad", grad)
        named = state if isinstance(state, Mapping) else {}
        self._named_state = {
            name: _checked_cast(f"state[{name!r}]", spec) for name, spec in named.items()
        }
        self._all_state = None if isinstance(state, Mapping) else _checked_cast("state", state)
        self._scale = LossScale(loss_scale)
        self._steps = 0
        self._overflowed: bool | None = None  # known once this step's gradients are rounded
        self._unscaled = False

    def __repr__(self) -> str:
        state = self._named_state or self._all_state
        casts: dict[str, Any] = {"weight": self._weights.weight, "grad": self._grad, "state": state}
        casts["master"] = self._weights.master
        casts["loss_scale"] = self._scale.dynamic or self.loss_scale
        options = "".join(f", {name}={value!r}" for name, value in casts.items() if value)
        return f"QuantizedOptimizer({self.optimizer!r}{options})"

    @property
    def loss_scale(self) -> float:
        """What `scale` multiplies by now."""
        return self._scale.value

    @property
    def skipped_steps(self) -> int:
        return self._scale.skipped_steps

    def master_weight(self, parameter: Tensor) -> Tensor | None:
        """None until the parameter's first update, or if there is no `master` cast."""
        master = self._weights.masters.get(parameter)
        return master.values.detach() if master else None

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss must be a tensor, got {type(loss).__name__}")
        return self._scale.apply(loss)

    @torch.no_grad()
    def unscale_(self) -> None:
        """Round and unscale the gradients now, as for clipping. `step` will not do so again."""
        self._round_gradients()
        if not self._unscaled and self.loss_scale != 1:
            for _, p in self._parameters(with_gradients=True):
                p.grad.div_(self.loss_scale)  # type: ignore[union-attr]
        self._unscaled = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._forget_gradients()
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Under dynamic scaling, a step whose gradients overflowed changes only the scale."""
        try:
            if closure is None and self._round_gradients():
                raise _OverflowError(None)
            loss = self._update(closure)
        except _OverflowError as skipped:
            self._scale.back_off()
            self._scale.skipped_steps += 1
            return skipped.args[0]
        finally:
            self._forget_gradients()
        self._scale.count_good_step()
        self._steps += 1
        self._check_state_names()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with one more key. It loads with `weights_only=True`."""
        masters = self._weights.masters
        indexed = {index: masters[p] for index, p in self._parameters() if p in masters}
        own = stored.to_stored(self._steps, self._round.seed, self._scale, indexed)
        return self.optimizer.state_dict() | {stored.KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of a plain torch optimizer too."""
        parameters, own = [p for _, p in self._parameters()], state_dict.get(stored.KEY)
        if own is not None:
            own = stored.checked(own, parameters, self._weights.master is not None)
        # torch casts the state to each parameter's dtype, which must be the update's here.
        wide = {
            p: torch.empty_like(p, dtype=wide_dtype(p))
            for p in parameters
            if p.dtype != wide_dtype(p)
        }
        with standing_in(self.optimizer, wide):
            self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != stored.KEY})
        self._weights.masters = {}
        if own is None:
            return
        self._steps, self._round.seed = own["steps"], own["seed"]
        self._scale.good_steps, self._scale.skipped_steps = own["good_steps"], own["skipped_steps"]
        if self._scale.dynamic:
            self._scale.value = own["loss_scale"]
        for index, values in own["masters"].items():
            p = parameters[index]
            copy = values.to(p.device, wide_dtype(p), copy=True)
            self._weights.masters[p] = Master(copy, own["master_steps"][index])

    def _forget_gradients(self) -> None:
        self._overflowed, self._unscaled = None, False
        self._scale.stop_watching()

    def _round_gradients(self, evaluation: int = 0) -> bool:
        """Once for each set of gradients. Returns whether the step must be skipped."""
        if self._overflowed is not None:
            return self._overflowed
        chosen = list(self._parameters(with_gradients=True))
        if chosen and not self._scale.applied and (self._scale.dynamic or self.loss_scale != 1):
            raise RuntimeError("with a loss_scale, call optimizer.scale(loss).backward()")
        flags: dict[Any, list[Tensor]] = {}
        for index, p in chosen:
            gradient: Any = p.grad
            if self._scale.dynamic:
                flag = saturates(self._grad or _UNBOUNDED, local_part(gradient))
                flags.setdefault((p.device, getattr(p, "device_mesh", None)), [p]).append(flag)
            if self._grad is not None:
                place = (self._steps, index, "grad", evaluation)
                p.grad = self._round(self._grad, gradient, place, out=gradient)
        found = [on_any_rank(torch.stack(each).any(), p) for p, *each in flags.values()]
        self._overflowed = any(found)
        return self._overflowed

    def _update(self, closure: Callable[[], Any] | None) -> Any:
        # A closure makes the gradients later, so any parameter that could get one takes part.
        chosen = [
            (i, p)
            for i, p in self._parameters()
            if p.grad is not None or (closure and p.requires_grad)
        ]
        working = {p: self._weights.working_copy(p, index) for index, p in chosen}
        shadows = {p: copy for p, copy in working.items() if copy is not p}
        for p, shadow in shadows.items():
            self._widen_state(p, shadow.dtype)
        evaluations = 0

        def publish() -> None:
            for index, p in chosen:
                if p.grad is not None:
                    self._weights.publish(p, working[p], index, self._steps)

        def evaluate(closure: Callable[[], Any]) -> Any:
            nonlocal evaluations
            with standing_in(self.optimizer, inverse(shadows)), torch.no_grad():
                if evaluations:  # as in L-BFGS, the optimizer has moved the weights
                    publish()
                loss = self._evaluate(closure, evaluations)
                self._hand_over_gradients(working)
            evaluations += 1
            return loss

        try:
            if closure is None:
                self._hand_over_gradients(working)
            with standing_in(self.optimizer, shadows):
                loss = self.optimizer.step(*([partial(evaluate, closure)] if closure else []))
        finally:
            for shadow in shadows.values():
                shadow.grad = None
        publish()
        for index, p in chosen:
            if p.grad is not None:
                self._round_state(self.state.get(p, {}), index)
        return loss

    def _evaluate(self, closure: Callable[[], Any], evaluation: int) -> Any:
        """Once the weights have moved a step cannot be skipped, so it is tried at a lower scale."""
        while True:
            self._forget_gradients()
            with torch.enable_grad():
                loss = closure()
            if not self._round_gradients(evaluation):
                return loss
            if evaluation == 0:
                raise _OverflowError(loss)
            if not self._scale.back_off():
                return loss

    def _hand_over_gradients(self, working: dict[Tensor, Tensor]) -> None:
        divides = not self._unscaled and self.loss_scale != 1
        for p, copy in working.items():
            # A narrow gradient is widened first, or unscaling would make it underflow after all.
            gradient = None if p.grad is None else p.grad.to(copy.dtype)
            copy.grad = (
                gradient.div_(self.loss_scale) if divides and gradient is not None else gradient
            )
        self._unscaled = True

    def _widen_state(self, p: Tensor, dtype: torch.dtype) -> None:
        """Some optimizers make their state when they are built, in the parameter's dtype."""
        state = self.state.get(p, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dtype == p.dtype != dtype:
                state[name] = value.to(dtype)

    def _round_state(self, state: dict[str, Any], index: int) -> None:
        for name, value in state.items():
            cast = self._named_state.get(name, None if name in SCALAR_STATE else self._all_state)
            if cast is None:
                continue
            tensors = value if isinstance(value, list) else [value]
            for place, x in enumerate(tensors):
                if isinstance(x, Tensor) and x.is_floating_point():
                    tensors[place] = self._round(cast, x, (self._steps, index, name, place), out=x)
            state[name] = tensors if isinstance(value, list) else tensors[0]

    def _check_state_names(self) -> None:
        if not self._named_state or not any(p.grad is not None for _, p in self._parameters()):
            return
        known = {name for state in self.state.values() for name in state}
        if unknown := [name for name in self._named_state if name not in known]:
            raise ValueError(
                f"state= names {', '.join(map(repr, unknown))}, but the state of "
                f"{type(self.optimizer).__name__} has: {', '.join(sorted(known)) or 'nothing'}. "
                "This step was taken with the other casts"
            )
