"""What every kind of product tells about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .operands import Dims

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

    def keeps_blocks(self, operand: int, made: int) -> bool:
        """Whether an operand's summed dimensions are all that `lower` lays along the sum."""
        return True

    def gradient(self, made: int, tensors: list[Tensor]) -> Tensor:
        lowered = self.lower(made, tensors)
        return lowered.finish(lowered.left @ lowered.right)
