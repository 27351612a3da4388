"""How a product's operands broadcast."""

from typing import NamedTuple

import torch
from torch import Tensor

from qfast._plan.geometry import broadcasts_to
from qfast._plan.units import LONGEST_SUM


class Shapes(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    length: int
    columns: int
    result: tuple[int, ...]  # without the dimension of an operand that is a vector


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]


def checked_shapes(a: Tensor, b: Tensor, c: Tensor | None) -> Shapes:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("a and b need at least one dimension each")
    left, right = as_matrices(a, b)
    both = f"a has shape {tuple(a.shape)} and b has {tuple(b.shape)}"
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"{both}, so the lengths to sum over differ")
    if left.shape[-1] > LONGEST_SUM:
        raise ValueError(f"{both}, but a sum may have 2^29 products at most")
    try:
        batch = tuple(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    except RuntimeError:
        raise ValueError(f"{both}, whose leading dimensions do not broadcast") from None
    rows, length, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    result = (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
    if c is not None and not broadcasts_to(c.shape, result):
        raise ValueError(
            f"c has shape {tuple(c.shape)}, which does not broadcast to the result's {result}"
        )
    return Shapes(batch, rows, length, columns, result)
