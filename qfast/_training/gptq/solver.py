"""GPTQ for one stack of matrices, given the sum of x x^T for each."""

import torch
from torch import Tensor

from qfast._ops.codes.packed import Packed
from qref._formats import short_name

from .columns import Columns

DAMPING = 0.01

# Errors reach this many columns in one matrix product, and those among them one at a time.
_AT_A_TIME = 32


def feedback(sums: Tensor) -> Tensor:
    """U, the upper Cholesky factor of the damped sums' inverse, with each row over its diagonal.

    Only the upper triangle of `sums` is read. With no input at all, U is the identity.
    """
    for dtype in dict.fromkeys((sums.dtype, torch.float64)):
        # With rows and columns reversed, the factor of H is the inverse of U, so H is not inverted.
        h = sums.flip(-2, -1).to(dtype)
        diagonal = h.diagonal(0, -2, -1)
        largest = diagonal.amax(-1)[:, None, None]
        h /= torch.where(largest > 0, largest, 1)
        mean = diagonal.mean(-1, keepdim=True)
        diagonal += torch.where(mean > 0, DAMPING * mean, 1)
        lower, failed = torch.linalg.cholesky_ex(h)
        if not failed.any():
            lower /= lower.diagonal(0, -2, -1)[:, None].clone()
            h.zero_().diagonal(0, -2, -1).fill_(1)
            torch.linalg.solve_triangular(lower, h, upper=False, unitriangular=True, out=h)
            return h.flip(-2, -1).to(sums.dtype)
    raise ValueError("its inputs' statistics have no Cholesky factor, even with damping")


def solve(columns: Columns, sums: Tensor) -> Packed:
    """Each column takes the earlier columns' errors only when it is needed: at the start of its
    block, whose scale depends on it, and again when its own turn comes."""
    shares, weights = feedback(sums).mT, columns.weights  # each column's share of each error
    errors = weights  # a column's error takes its place once it is rounded

    def catch_up(start: int, end: int, since: int) -> Tensor:
        ahead = weights[:, start:end]
        if since < start:
            ahead.baddbmm_(shares[:, start:end, since:start], errors[:, since:start], alpha=-1)
        return ahead

    for block, block_end in columns.blocks():
        columns.fix_scales(catch_up(block, block_end, 0))
        for start in range(block, block_end, _AT_A_TIME):
            end = min(start + _AT_A_TIME, block_end)
            catch_up(start, end, block)
            for i in range(start, end):
                x = catch_up(i, i + 1, start)
                x -= columns.round(i, x)
    if not (columns.has_codes and errors.sum(1).isfinite().all()):
        raise ValueError(
            f"a value is past the range of {short_name(columns.cast.fmt)}. Give its cast a scale, "
            "or overflow='saturate'"
        )
    return columns.packed()
