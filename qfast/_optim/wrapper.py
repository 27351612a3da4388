"""An optimizer that stands in front of another."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# torch keeps these counters and coefficients as tensors, but they are not per-element state.
SCALAR_STATE = ("step", "eta", "mu", "mu_product", "t", "H_diag")


class Wrapper(Optimizer):
    """It shares the other's groups, state and hooks, even after a load has replaced them."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Wrapper):
            raise TypeError(f"give a torch.optim optimizer to wrap, not {type(optimizer).__name__}")
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__") or name == "_opt_called":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name != "step"
        }  # a scheduler's

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def _parameters(self, with_gradients: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Each with its index in a state dict."""
        everything = enumerate(p for group in self.param_groups for p in group["params"])
        return ((i, p) for i, p in everything if not with_gradients or p.grad is not None)
