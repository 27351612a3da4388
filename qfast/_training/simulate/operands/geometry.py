"""`Geometry`: which dimensions a product sums over, and how to write it as a matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from qfast._torch import evaluated_while_tracing

from .layout import Dims

# The three tensors of c = a b. Each product makes one of them, or its gradient, from the other two.
# An argument called `made` says which: C for the forward pass, and A or B for their gradients.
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
    def first(self, made: int) -> int:
        """The tensor that `lower` makes the left matrix from."""

    @abstractmethod
    def bias_gradient(self, gradient: Tensor, bias: Tensor) -> Tensor: ...

    @abstractmethod
    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor: ...

    @abstractmethod
    def description(self) -> tuple[Any, ...]:
        """A cache key: constructor arguments for a geometry with the same `summed_axes`."""

    def summed_axes(self) -> tuple[tuple[int, ...], ...]:
        """The summed dimensions of both operands: in the forward pass, then for each gradient."""
        return _summed_axes(type(self), self.description())

    def keeps_blocks(self, operand: int, made: int) -> bool:
        """Whether `lower` keeps each block of the operand in one run along the sum."""
        return True

    def misalignment(self, operand: int, made: int, tensors: list[Tensor]) -> str | None:
        """Why no order of the sum runs through this operand's blocks and the other's together."""
        return None

    def taps(self, made: int, tensors: list[Tensor]) -> int:
        """How far apart `lower` puts the neighbours in a block."""
        return 1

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
