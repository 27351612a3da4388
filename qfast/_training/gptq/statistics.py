"""Sums x x^T over the inputs of each of a weight's matrices, whatever product they meet in."""

from collections import defaultdict

import torch
from torch import Tensor

from ..simulate.operands.geometry import C, Geometry
from ..simulate.packing import laid_out_as
from .matrices import Matrices

# The sums are symmetric, so only the panels of this many rows from the diagonal on are computed.
_PANEL = 256


class Squares:
    """x x^T, summed. It keeps the last, since a block's layers often share their input."""

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor] | None = None

    def of(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """`inputs` has one in each row. Only the upper triangle of the result counts."""
        last = self._last
        if last is not None and last[1].dtype == dtype and _is_same(last[0], inputs):
            return last[1]
        self._last = last = None
        x, size = inputs.to(dtype, copy=True), inputs.shape[1]
        square = x.new_zeros(size, size)
        for start in range(0, size, _PANEL):
            panel = slice(start, start + _PANEL)
            torch.mm(x[:, panel].T, x[:, start:], out=square[panel, start:])
        self._last = x, square
        return square


def _is_same(kept: Tensor, x: Tensor) -> bool:
    return kept.device == x.device and kept.shape == x.shape and torch.equal(kept, x.to(kept.dtype))


class Statistics:
    """`sums` has a (matrix, column, column) tensor for each use. Upper triangles alone count.

    Each element of the weight has a label, which names its matrix and its column. Putting the
    labels through the steps that the weight went through shows which sums an input belongs to.
    """

    def __init__(self, parameter: Tensor, stacks: list[Matrices]) -> None:
        self._dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.sums = [
            parameter.new_zeros(each.count, each.columns, each.columns, dtype=self._dtype)
            for each in stacks
        ]
        self._each = [matrix for stack in self.sums for matrix in stack]
        self._width = max(each.columns for each in stacks)
        is_small = len(self._each) * self._width < 2**31
        self.labels = laid_out_as(parameter, torch.int32 if is_small else torch.int64)
        first = 0
        for each in stacks:
            numbers = torch.arange(first, first + each.count, device=parameter.device)
            labels = numbers[:, None] * self._width + torch.arange(each.columns).to(numbers.device)
            stack = each.stacked(labels[:, :, None].expand(-1, -1, each.rows))
            each.use.part.of(self.labels).copy_(each.restore(stack))
            first += each.count

    def add(
        self, geometry: Geometry, index: int, labels: Tensor, x: Tensor, squares: Squares
    ) -> None:
        """`labels` stands for the operand `index` of a product, and `x` is the other."""
        left, right, first, _ = geometry.lower(C, [x, labels, x] if index else [labels, x, x])
        labels, inputs = (left, right.mT) if first == index else (right.mT, left)
        inputs = inputs.reshape(-1, *inputs.shape[-2:])
        row = labels[..., 0, :].reshape(len(inputs), -1).long()
        column = labels[..., 0].reshape(len(inputs), -1).long()
        mixes = (row // self._width != row[:, :1] // self._width).any()
        if mixes or (column % self._width != row[:, :1] % self._width).any():
            raise ValueError("a later batch sums it along another axis than the first did")
        # A gathered weight has a product for each token, and one expert's are taken together.
        products: dict[tuple[int, ...], list[int]] = defaultdict(list)
        pairs = zip((column // self._width).tolist(), (row % self._width).tolist(), strict=True)
        for product, (matrices, columns) in enumerate(pairs):
            for matrix in set(matrices):
                products[matrix, *columns].append(product)
        for (matrix, *columns), chosen in products.items():
            own = inputs if len(chosen) == len(inputs) else inputs[chosen]
            _add(self._each[matrix], columns, squares.of(own.flatten(0, 1), self._dtype))


def _add(sums: Tensor, columns: list[int], square: Tensor) -> None:
    if columns == list(range(len(sums))):
        sums += square
    else:
        places = torch.tensor(columns, device=sums.device)
        sums.index_put_(
            (places[:, None], places), square.triu() + square.triu(1).T, accumulate=True
        )
