"""Takes jagged nested tensors apart into dense ones, and puts results together again."""

import torch
from torch import Tensor

from qfast._torch import ragged_dim


def is_jagged(x: object) -> bool:
    """Whether it is jagged with no holes between sequences. Holes would enter scales and sums."""
    return isinstance(x, Tensor) and x.layout == torch.jagged and x.lengths() is None  # type: ignore[attr-defined]


def has_dense_rows(x: Tensor) -> bool:
    """Whether it is jagged, and its `values()` keep its last dimension as it is."""
    return is_jagged(x) and ragged_dim(x) < x.ndim - 1


def from_values(values: Tensor, like: Tensor) -> Tensor:
    offsets = like.offsets()  # type: ignore[attr-defined]
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=ragged_dim(like))


def sequences(x: Tensor) -> tuple[Tensor, ...]:
    """Each sequence as a dense tensor. This reads their lengths back from the device."""
    return x.values().split(x.offsets().diff().tolist(), ragged_dim(x) - 1)  # type: ignore[attr-defined]


def from_sequences(parts: list[Tensor], like: Tensor) -> Tensor:
    return from_values(torch.cat(parts, ragged_dim(like) - 1), like)
