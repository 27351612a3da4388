"""Callbacks through which `observe` and `round_weights` see tensors before they are rounded."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module

from qfast._training.casts.cast import Cast

from ..operands.layout import Dims
from ..policies.policy import Policy
from ..products.product import Product
from .origins import Origin


class ModuleCall(Protocol):
    """The part of a `Frame` that a listener may use."""

    module: Module
    listener_name: str

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def origin(self, x: Tensor) -> Origin: ...

    def label(self) -> str: ...


class Listener:
    """The defaults do nothing. An override that returns a tensor must not change its values."""

    # If true, a stack of experts is split into one product for each, so each has its own scale.
    has_tensor_scale = False

    def run_module(
        self, frame: ModuleCall, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        return frame.run(forward, *args, **kwargs)

    def derived(self, weights: list[Tensor], call: Callable[..., Any], *arguments: Any) -> None:
        """`call` has made these weights from others. `arguments` are its args and kwargs."""

    def operand(
        self, frame: ModuleCall, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        return x

    def bias(self, frame: ModuleCall, op: str, cast: Cast | None, bias: Tensor) -> None:
        pass

    def result(
        self, frame: ModuleCall, op: str, policy: Policy, name: str, y: Tensor, dims: Dims | None
    ) -> Tensor:
        """`dims` says how the gradient of `y` enters the backward products, if there are any."""
        return y

    def mixed(self, frame: ModuleCall, weight: Tensor) -> None:
        """An operator that is not a product has made an activation from this weight."""

    def fused_attention(
        self, frame: ModuleCall, call: Callable[..., Tensor], qkv: list[Tensor]
    ) -> Tensor:
        """Attention that no policy covers, and that therefore runs as one kernel."""
        return call(*qkv)
