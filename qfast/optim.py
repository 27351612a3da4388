"""Wraps any `torch.optim` optimizer in low precision."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qref._formats import check_seed

from ._torch import FOUND_INF, GRAD_SCALE, not_compiled
from ._training.casts.cast import (
    Cast,
    CastSpec,
    as_cast,
    is_stochastic,
    refuse_state,
    warn_if_unsigned,
)
from ._training.optim import stored
from ._training.optim.gradients import Gradients
from ._training.optim.loss_scale import DynamicScale, Factor, LossScale
from ._training.optim.rounder import Rounder
from ._training.optim.update import Update
from ._training.optim.weights import Master, Weights
from ._training.optim.working_copies import wide_dtype
from ._training.optim.wrapper import SCALAR_STATE, Wrapper

__all__ = ["DynamicScale", "QuantizedOptimizer"]


class _OverflowError(Exception):
    """Carries a closure's loss out of a step that must be skipped."""


def _checked_cast(role: str, spec: CastSpec | None) -> Cast | None:
    cast = as_cast(role, spec)
    refuse_state(role, cast, "the optimizer")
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

    _KEY, _BY_PARAMETER = stored.KEY, stored.BY_PARAMETER
    _SERVES_GRAD_SCALER = True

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
        self._gradients = Gradients(self._grad, self._scale, self._round)
        warn_if_unsigned("weight", self._weights.weight)
        warn_if_unsigned("master", self._weights.master)

    def __repr__(self) -> str:
        state = self._named_state or self._all_state
        casts: dict[str, Any] = {"weight": self._weights.weight, "grad": self._grad, "state": state}
        casts["master"] = self._weights.master
        casts["loss_scale"] = self._scale.dynamic or self.loss_scale
        options = "".join(f", {name}={value!r}" for name, value in casts.items() if value)
        return f"QuantizedOptimizer({self.optimizer!r}{options})"

    def __getstate__(self) -> dict[str, Any]:
        # A copied parameter has no gradient, so what is known about the gradients is left out.
        return {k: v for k, v in super().__getstate__().items() if k != "_gradients"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gradients = Gradients(self._grad, self._scale, self._round)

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
        """The loss to call `backward` on. Optimizers that share a loss scale it only once."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss must be a tensor, got {type(loss).__name__}")
        self._gradients.awaits_scaled_loss = False
        scaled, factor = self._scale.apply(loss)
        if not (self._scale.is_used and scaled.requires_grad):
            return scaled
        if torch.compiler.is_compiling() or (
            scaled.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            self._gradients.sees_every_pass = False
        else:
            scaled.register_hook(partial(self._before_backward, factor))
        return scaled

    @not_compiled
    @torch.no_grad()
    def unscale_(self) -> None:
        """Round and unscale the gradients now, as for clipping. `step` will not do so again."""
        self._gradients.unscale(list(self._parameters()), self._steps)

    @torch.no_grad()
    def _prepare_for_hooks(self) -> None:
        if vars(self).get(GRAD_SCALE) is None and not vars(self).get(FOUND_INF):
            self._gradients.unscale(list(self._parameters()), self._steps, keeps_wide=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._gradients.forget()

    def _before_backward(self, factor: Factor, _: Tensor) -> None:
        if torch.compiler.is_compiling():  # by compiled autograd
            self._gradients.sees_every_pass = False
        else:
            self._gradients.reopen((p for _, p in self._parameters()), factor.value)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        try:
            loss = self._update_or_skip(closure)
            self._gradients.close()
        except BaseException:
            self._gradients.close(failed=True)
            raise
        return loss

    def _update_or_skip(self, closure: Callable[[], Any] | None) -> Any:
        if vars(self).get(FOUND_INF):
            return None
        try:
            if closure is None and self._round_gradients(0):
                raise _OverflowError(None)
            loss = self._update(closure)
        except _OverflowError as skipped:
            self._scale.back_off()
            self._scale.skipped_steps += 1
            return skipped.args[0]
        self._check_state_names()
        return loss

    def _round_gradients(self, evaluation: int) -> bool:
        chosen, outer_scale = self._parameters(with_gradients=True), vars(self).get(GRAD_SCALE)
        return self._gradients.round(chosen, self._steps, evaluation, outer_scale)

    def _update(self, closure: Callable[[], Any] | None) -> Any:
        # A closure makes the gradients later, so any parameter that could get one takes part.
        indices = {
            p: index
            for index, p in self._parameters()
            if p.grad is not None or (closure and p.requires_grad)
        }
        if (self._weights.weight or self._weights.master) and any(p.is_complex() for p in indices):
            raise TypeError("a complex parameter cannot be rounded. Give it another optimizer")
        working = {p: self._weights.working_copy(p, index) for p, index in indices.items()}
        for p, copy in working.items():
            if copy.dtype != p.dtype:
                self._widen_state(p, copy.dtype)
        step = self._steps

        def publish(p: Tensor) -> None:
            if p.grad is not None:
                self._weights.publish(p, working[p], indices[p], step)

        def round_state(p: Tensor) -> None:
            if p.grad is not None:
                self._round_state(self.optimizer.state.get(p, {}), step, indices[p])

        def evaluate(closure: Callable[[], Any], evaluation: int) -> Any:
            loss = self._evaluate(closure, evaluation)
            self._gradients.hand_over(working)
            return loss

        update = Update(self.optimizer, working, publish, round_state)
        if closure is None:
            self._gradients.hand_over(working)
        try:
            loss = update.run(partial(evaluate, closure) if closure else None)
            self._steps = step + 1
            self._scale.count_good_step()
        except BaseException:
            # The random bits of this step have been used, so the next must have others.
            self._steps = step + update.taken
            raise
        return loss

    def _evaluate(self, closure: Callable[[], Any], evaluation: int) -> Any:
        """Calls the closure. An overflow in the first evaluation skips the step. By a later one the
        weights have moved, so the closure is tried again at a lower scale."""
        if evaluation:
            self._gradients.close()
        while True:
            with torch.enable_grad():
                loss = closure()
            if not self._round_gradients(evaluation):
                return loss
            if evaluation == 0:
                raise _OverflowError(loss)
            if not self._scale.back_off():
                return loss
            self._gradients.close()

    def _update_dtype(self, p: Tensor) -> torch.dtype:
        return wide_dtype(p)

    def _widen_state(self, p: Tensor, dtype: torch.dtype) -> None:
        """Some optimizers make their state when they are built, in the parameter's dtype."""
        state = self.optimizer.state.get(p, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dtype == p.dtype:
                state[name] = value.to(dtype)

    def _round_state(self, state: dict[str, Any], step: int, index: int) -> None:
        for name, value in state.items():
            cast = self._named_state.get(name, None if name in SCALAR_STATE else self._all_state)
            if cast is None:
                continue
            tensors = value if isinstance(value, list) else [value]
            for place, x in enumerate(tensors):
                if isinstance(x, Tensor) and x.is_floating_point():
                    tensors[place] = self._round(cast, x, (step, index, name, place), out=x)
            state[name] = tensors if isinstance(value, list) else tensors[0]

    def _check_state_names(self) -> None:
        if not self._named_state or not any(p.grad is not None for _, p in self._parameters()):
            return
        known = {name for state in self.optimizer.state.values() for name in state}
        if unknown := [name for name in self._named_state if name not in known]:
            raise ValueError(
                f"state= names {', '.join(map(repr, unknown))}, but the state of "
                f"{type(self.optimizer).__name__} has: {', '.join(sorted(known)) or 'nothing'}. "
                "This step was taken with the other casts"
            )

    def _has_own_state(self) -> bool:
        casts = (self._weights.weight, self._grad, self._all_state, *self._named_state.values())
        return bool(self._weights.master or self._scale.dynamic or any(map(is_stochastic, casts)))

    def _own_state(self, complete: bool) -> dict[str, Any]:
        masters = {}
        frozen = [p for p in self._weights.masters if not p.requires_grad]
        if frozen and self._spreads_state():
            warnings.warn(
                f"torch.distributed.checkpoint keeps nothing of a frozen parameter, so the masters "
                f"of {len(frozen)} are lost. To keep them, save the optimizer's own state_dict()",
                stacklevel=2,
            )
        for index, p in self._parameters():
            if p in self._weights.masters:
                masters[index] = self._weights.masters[p]
            elif complete and p.requires_grad and self._weights.master is not None:
                masters[index] = Master(torch.zeros_like(p, dtype=wide_dtype(p)), stored.NOT_YET)
        seed = stored.NOT_YET if complete and self._round.seed is None else self._round.seed
        return stored.to_stored(self._steps, seed, self._scale, masters, self._spreads_state())

    def _read_own_state(self, own: Any) -> Callable[[], None]:
        masters = {}
        if own is not None:
            own, parameters = stored.checked(own), [p for _, p in self._parameters()]
            masters = stored.masters_of(own, parameters, self._weights.master is not None)

        def take() -> None:
            self._weights.masters = masters
            if own is not None:
                self._steps, self._round.seed = own["steps"], own["seed"]
                self._scale.resume(own["loss_scale"], own["good_steps"], own["skipped_steps"])

        return take
