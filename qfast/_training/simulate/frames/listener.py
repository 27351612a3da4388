"""Callbacks through which `observe` and `round_weights` see tensors before they are rounded."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from qfast._training.casts.cast import Cast

from ..operands.layout import Dims
from ..policies.policy import Policy
from ..products.product import Product

if TYPE_CHECKING:
    from .frame import Frame
    from .site import Site


class Listener:
    """This one does nothing. A method that returns a tensor returns the same values."""

    has_tensor_scale = False  # whether it needs to be shown each expert apart

    def run_module(
        self, frame: "Frame", forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        return frame.run(forward, *args, **kwargs)

    def derived(self, weights: list[Tensor], call: Callable[..., Any], *arguments: Any) -> None:
        """`call` has made these weights from others. `arguments` are its args and kwargs."""

    def operand(
        self, site: "Site", op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        return x

    def bias(self, site: "Site", op: str, cast: Cast | None, bias: Tensor) -> None:
        pass

    def result(self, site: "Site", op: str, policy: Policy, y: Tensor, dims: Dims | None) -> Tensor:
        """`dims` are those of its gradient, if that is a product's operand."""
        return y

    def mixed(self, frame: "Frame", weight: Tensor) -> None:
        """An operator that is not a product has made an activation from this weight."""

    def fused_attention(
        self, site: "Site", call: Callable[..., Tensor], qkv: list[Tensor]
    ) -> Tensor:
        return call(*qkv)
