"""A use of a weight as a stack of matrices, whose columns are in the order that GPTQ takes them."""

import math

from torch import Tensor

from qref._formats import Scaled

from ..simulate.uses import Use


class Matrices:
    """The stack has the dimensions (matrix, tap, row, line), and blocks run along a line.

    A matrix is an expert, or a convolution's group. Its columns are each tap's line in turn. There
    is one tap, unless a convolution has blocks along its channels, which then lie side by side.
    """

    def __init__(self, use: Use) -> None:
        assert use.dims is not None
        assert use.cast is not None
        dims, fmt = use.dims, use.cast.fmt
        self.use, sizes = use, list(use.part.sizes)
        if dims.groups is not None:
            d, groups = dims.groups
            sizes[d : d + 1] = groups, sizes[d] // groups
        taps, line = dims.window, dims.summed
        if not isinstance(fmt, Scaled) or fmt.block in ("channel", "tensor"):
            taps, line = (), line + taps
        stack = tuple(d for d in range(len(sizes)) if d not in taps + dims.kept + line)
        self._sizes, self._order = sizes, stack + taps + dims.kept + line
        self.shape = tuple(
            math.prod(sizes[d] for d in run) for run in (stack, taps, dims.kept, line)
        )
        self.count, self.taps, self.rows, self.line = self.shape
        self.columns = self.taps * self.line

    def by_columns(self, x: Tensor) -> Tensor:
        """From the shape of the use to (matrix, column, row)."""
        stack = x.reshape(self._sizes).permute(self._order).reshape(self.shape)
        return stack.mT.reshape(self.count, self.columns, self.rows)

    def stacked(self, columns: Tensor) -> Tensor:
        """From (matrix, column, row) to the stack."""
        return columns.unflatten(1, (self.taps, self.line)).mT

    def restore(self, stack: Tensor) -> Tensor:
        """From the stack to the shape of the use."""
        permuted = stack.reshape([self._sizes[d] for d in self._order])
        inverse = [self._order.index(d) for d in range(len(self._order))]
        return permuted.permute(inverse).reshape(self.use.part.sizes)
