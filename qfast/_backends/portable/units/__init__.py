"""One step of each matrix unit: a running sum plus a block of products."""

from torch import Tensor

from qfast._plan.summing import Summing
from qref._formats import (
    ExactCore,
    FlooredCore,
    FusedCore,
    GroupedCore,
    InterleavedCore,
    PairwiseCore,
    TensorCore,
)

from . import amd, nvidia, x86
from .terms import Terms


def add_block(k: Summing, terms: Terms, c: Tensor, is_first: bool) -> Tensor:
    """`is_first` says that no earlier block has added to c."""
    match unit := k.how:
        case TensorCore():
            return nvidia.add_aligned(unit, terms, c, k)
        case InterleavedCore():
            return nvidia.add_interleaved(unit, terms, c, k)
        case GroupedCore():
            return nvidia.add_grouped(unit, terms, c, k)
        case ExactCore():
            return amd.add_exactly(terms, c, k)
        case PairwiseCore():
            return amd.add_pairwise(unit, terms, c, k, is_first)
        case FlooredCore():
            return amd.add_floored(unit, terms, c, k)
        case FusedCore():
            return x86.add_fused(unit, terms, c)
    raise NotImplementedError(f"the portable backend has no kernel for {unit!r}")
