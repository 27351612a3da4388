"""Has an optimizer work on copies in place of some of its parameters, and without its hooks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

Result = TypeVar("Result")


def wide_dtype(x: Tensor) -> torch.dtype:
    dtype = x.dtype
    return dtype if dtype is torch.float32 else torch.promote_types(dtype, torch.float32)


class Substitution:
    """Between `apply` and `undo`, each working copy replaces its parameter in the optimizer's
    groups and state. The hooks in the attributes that `hooks` names are off: the wrapper runs them.

    An interrupt may come between any two lines, so `undo` must work from any point of either.
    """

    def __init__(
        self, optimizer: Optimizer, copies: Mapping[Tensor, Tensor], hooks: Sequence[str]
    ) -> None:
        self._optimizer, self._copies = optimizer, copies
        self._parameters = {copy: p for p, copy in copies.items()}
        self._hooks = [getattr(optimizer, name, {}) for name in hooks]
        self._set_aside: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def run(self, work: Callable[[], Result]) -> Result:
        # A `finally` would not run again if the interrupt came inside it.
        try:
            self.apply()
            result = work()
            self.undo()
        except BaseException:
            self.undo()
            raise
        return result

    def apply(self) -> None:
        self._set_aside = [(hooks, hooks.copy()) for hooks in self._hooks if hooks]
        for hooks, _ in self._set_aside:
            hooks.clear()
        self._replace(self._copies)

    def undo(self) -> None:
        self._replace(self._parameters)
        for hooks, kept in self._set_aside:
            hooks.update(kept)
        self._set_aside = []

    def _replace(self, pairs: Mapping[Tensor, Tensor]) -> None:
        # Assigning to `.data` instead would cut a parameter off from DDP's hooks when its dtype
        # changed.
        if not pairs:
            return
        for group in self._optimizer.param_groups:
            group["params"][:] = [pairs.get(p, p) for p in group["params"]]
        state = self._optimizer.state
        for old, entry in list(state.items()):
            if (new := pairs.get(old)) is not None:
                state[new] = entry
                del state[old]
