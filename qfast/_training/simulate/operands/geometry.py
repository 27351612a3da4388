"""What every kind of product tells about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from qfast._torch import evaluated_while_tracing

from .layout import Dims

# The three tensors of c = a b. Each product makes one of them, or its gradient, from the other two.
A, B, C = range(3)


class Lowered(NamedTuple):
    """A product as `finish(left @ right)`. `first` says which tensor the left matrix came from."""

    left: Tensor
    right: Tensor
    first: int
    finish: Callable[[Tensor], Tensor]


def others(made: int) -> tuple[int, int]:
    return ((B, C), (A, C), (A, B))[made]


class Geometry(ABC):
    """`tensors` holds a, b, and c's gradient. Of the one being made, only the shape counts."""

    kernel = "matmul"  # torch's name for its setting of float32 precision

    @abstractmethod
    def dims(self, operand: int, made: int) -> Dims: ...

    @abstractmethod
    def lower(self, made: int, tensors: list[Tensor]) -> Lowered: ...

    @abstractmethod
    def bias_gradient(self, gradient: Tensor, bias: Tensor) -> Tensor: ...

    @abstractmethod
    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor: ...

    @abstractmethod
    def description(self) -> tuple[Any, ...]:
        """Arguments for its class, in plain values, that give the same `dims` once unsplit."""

    def summed_axes(self) -> tuple[tuple[int, ...], ...]:
        """Of both operands, in the forward pass and then in each gradient's."""
        return _summed_axes(type(self), self.description())

    def keeps_blocks(self, operand: int, made: int) -> bool:
        """Whether an operand's summed dimensions are all that `lower` lays along the sum."""
        return True

    def gradient(self, made: int, tensors: list[Tensor]) -> Tensor:
        lowered = self.lower(made, tensors)
        return lowered.finish(lowered.left @ lowered.right)


@evaluated_while_tracing
def _summed_axes(kind: Any, description: tuple[Any, ...]) -> tuple[tuple[int, ...], ...]:
    return _derived_once(kind, description)


@lru_cache(maxsize=256)
def _derived_once(kind: Any, description: tuple[Any, ...]) -> tuple[tuple[int, ...], ...]:
    geometry = kind(*description)
    return tuple(geometry.dims(i, made).unsplit() for made in (C, A, B) for i in others(made))
