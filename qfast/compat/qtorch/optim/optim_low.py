"""`OptimLP`, whose roundings are the caller's own functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qfast._training.optim.update import Update
from qfast._training.optim.wrapper import SCALAR_STATE, Wrapper

__all__ = ["OptimLP"]

Quant = Callable[[Tensor], Tensor]

_VERSION = 1


class OptimLP(Wrapper):
    """Rounds gradients, weights, momentum and a wider copy of each weight around `optim`'s step.

    A gradient is multiplied by `grad_scaling` before `grad_quant` rounds it, and not at all without
    one.
    """

    _KEY, _BY_PARAMETER = "qfast_optim_lp", ("accumulators", "weights")

    def __init__(
        self,
        optim: Optimizer,
        weight_quant: Quant | None = None,
        grad_scaling: float = 1.0,
        grad_quant: Quant | None = None,
        momentum_quant: Quant | None = None,
        acc_quant: Quant | None = None,
    ) -> None:
        super().__init__(optim)
        if not grad_scaling > 0:
            raise ValueError(f"grad_scaling must be positive, got {grad_scaling}")
        if not all(
            callable(f) or f is None for f in (weight_quant, grad_quant, momentum_quant, acc_quant)
        ):
            raise TypeError("each *_quant must be a function from a tensor to a tensor, or None")
        self.optim, self.grad_scaling = optim, grad_scaling
        self.weight_quant, self.grad_quant = weight_quant, grad_quant
        self.momentum_quant, self.acc_quant = momentum_quant, acc_quant
        # The names of the state that `momentum_quant` rounds. None means all of it.
        self.momentum_keys = (
            ["exp_avg", "exp_avg_sq"] if isinstance(optim, torch.optim.Adam) else None
        )
        self.weight_acc: dict[Tensor, Tensor] = {}
        self._given: dict[Tensor, Tensor] = {}  # each parameter's value after its last step
        self._accumulators()

    def __repr__(self) -> str:
        return f"LP Optimizer: {self.optim!r}"

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        working = {p: p for p in self._trainable()} | self._accumulators()
        given = {p: p.grad for p in working if closure is None}

        def evaluate(_: int) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._round_gradients(working)
            return loss

        update = Update(self.optim, working, self._round_weight, self._round_momentum)
        try:
            if closure is None:
                self._round_gradients(working)
            return update.run(evaluate if closure else None)
        except BaseException:
            for p, gradient in given.items():  # restored, or a retry would scale them twice
                working[p].grad, p.grad = None, gradient
            raise

    def _has_own_state(self) -> bool:
        return self.acc_quant is not None

    def _own_state(self, complete: bool) -> dict[str, Any]:
        own: dict[str, Any] = {"version": _VERSION}
        for name, tensors in (("accumulators", self.weight_acc), ("weights", self._given)):
            own[name] = {index: tensors[p] for index, p in self._parameters() if p in tensors}
            if complete and self.acc_quant is not None:
                # Until its first step, a parameter is its own accumulator.
                new = [(i, p) for i, p in self._parameters() if p not in self._given]
                own[name] |= {i: p.detach().clone() for i, p in new if p.requires_grad}
        return own

    def _read_own_state(self, own: Any) -> Callable[[], None]:
        """A state from QPyTorch has no accumulators, so they start again from the weights."""
        if own is None:
            own = {"version": _VERSION, "accumulators": {}, "weights": {}}
        if own.get("version") != _VERSION:
            raise ValueError(
                f"this OptimLP state has version {own.get('version')!r}. Upgrade qfast"
            )
        loaded = [
            {
                p: own[name][index].to(p, copy=True)
                for index, p in self._parameters()
                if index in own[name]
            }
            for name in ("accumulators", "weights")
        ]
        if any(p.shape != tensor.shape for tensors in loaded for p, tensor in tensors.items()):
            raise ValueError("the stored accumulators do not fit this optimizer's parameters")

        def take() -> None:
            self.weight_acc, self._given = loaded

        return take

    def _trainable(self) -> list[Tensor]:
        return [p for _, p in self._parameters() if p.requires_grad or p.grad is not None]

    def _accumulators(self) -> dict[Tensor, Tensor]:
        """Where a parameter has been loaded or changed, its accumulator takes the new value."""
        if self.acc_quant is None:
            return {}
        for p in self._trainable():
            now = p.detach()
            if p in self._given:
                self.weight_acc[p] = torch.where(
                    now == self._given[p].to(p), self.weight_acc[p].to(p), now
                )
            else:
                self.weight_acc[p] = now.clone()
        return {p: self.weight_acc[p] for p in self._trainable()}

    def _round_gradients(self, working: dict[Tensor, Tensor]) -> None:
        for p, copy in working.items():
            if self.grad_quant is not None and p.grad is not None:
                p.grad = self.grad_quant(p.grad * self.grad_scaling)
            copy.grad = p.grad

    def _round_weight(self, p: Tensor) -> None:
        if self.acc_quant is not None:
            p.copy_(self.weight_acc[p].copy_(self.acc_quant(self.weight_acc[p])))
        if self.weight_quant is not None:
            p.copy_(self.weight_quant(p.detach()))
        if self.acc_quant is not None:
            self._given[p] = p.detach().clone()

    def _round_momentum(self, p: Tensor) -> None:
        if self.momentum_quant is None or p.grad is None:
            return
        state = self.optim.state.get(p, {})
        for key in self.momentum_keys or [key for key in state if key not in SCALAR_STATE]:
            if isinstance(state.get(key), Tensor):
                state[key] = self.momentum_quant(state[key])
