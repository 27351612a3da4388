"""One step of a wrapped optimizer, and the roundings that must follow it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qfast._torch import STEP_HOOKS, step_without_hooks, version_of

from .working_copies import Substitution


class Update:
    """A step that is interrupted cannot be undone, since no copy of the state is kept. So what it
    has changed by then is rounded as usual, and the rest is left alone.

    Args:
        working: for each parameter, the tensor that takes its update. It may be the parameter.
        publish: sets a parameter from its working copy.
        round_state: rounds a parameter's state.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        working: Mapping[Tensor, Tensor],
        publish: Callable[[Tensor], None],
        round_state: Callable[[Tensor], None],
    ) -> None:
        self._optimizer, self._working = optimizer, working
        self._publish, self._round_state = publish, round_state
        self._copies = {p: copy for p, copy in working.items() if copy is not p}
        self._substitution = Substitution(optimizer, self._copies, STEP_HOOKS)
        self._versions = [version_of(copy) for copy in working.values()]
        self._evaluations = 0
        self._computing = False  # whether the optimizer has gradients, so may change its state
        self._returned = False
        self._roundings: list[tuple[Callable[[Tensor], None], Tensor]] | None = None
        self.taken = False  # whether any weight has moved, or the step ran to its end

    def run(self, evaluate: Callable[[int], Any] | None) -> Any:
        """`evaluate` is the closure. It is given how many times it has been called."""
        try:
            loss = self._substitution.run(partial(self._step, evaluate))
            self._finish()
        except BaseException:
            with torch.no_grad():
                self._finish()
            raise
        return loss

    def _step(self, evaluate: Callable[[int], Any] | None) -> Any:
        step = step_without_hooks(self._optimizer)
        self._computing = evaluate is None
        loss = step() if evaluate is None else step(partial(self._evaluate, evaluate))
        self._returned = True
        return loss

    def _evaluate(self, evaluate: Callable[[int], Any]) -> Any:
        self._substitution.undo()
        try:
            with torch.no_grad():
                if self._evaluations:  # as in L-BFGS, the optimizer has moved the weights
                    for p in self._working:
                        self._publish(p)
                loss = evaluate(self._evaluations)
        finally:
            self._substitution.apply()
        self._evaluations, self._computing = self._evaluations + 1, True
        return loss

    def _finish(self) -> None:
        """Rounds what the step changed. After an interrupt, a second call does what is left."""
        for copy in self._copies.values():
            copy.grad = None
        if self._roundings is None:
            moved = list(self._working) if self._returned else self._moved()
            self.taken = self._returned or bool(moved)
            roundings = [(self._publish, p) for p in moved]
            if self._computing or self._returned:
                roundings += [(self._round_state, p) for p in self._working]
            self._roundings = roundings[::-1]
        while self._roundings:
            rounding, p = self._roundings[-1]
            rounding(p)
            self._roundings.pop()

    def _moved(self) -> list[Tensor]:
        # A fused kernel does not bump a tensor's version, so assume that it has written.
        fused = {
            p
            for group in self._optimizer.param_groups
            if self._computing and group.get("fused")
            for p in group["params"]
        }
        return [
            p
            for (p, copy), version in zip(self._working.items(), self._versions, strict=True)
            if version_of(copy) != version or p in fused
        ]
