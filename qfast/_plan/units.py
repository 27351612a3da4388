"""The constants of a matrix `Unit`, which csrc/core/constants.h describes in the same order."""

import math
from enum import IntEnum
from typing import NamedTuple

from qref._formats import (
    ExactCore,
    FlooredCore,
    Format,
    FusedCore,
    GroupedCore,
    InterleavedCore,
    MatrixUnit,
    PairwiseCore,
    Scaled,
    TensorCore,
)

from .dtypes import FLOAT64, Dyadic

LONGEST_SUM = 1 << 29  # a quire's digits have room for this many carries
_NO_FLOOR = -600  # below every product


class Kind(IntEnum):
    none = 0
    aligned = 1
    interleaved = 2
    grouped = 3
    exact = 4
    pairwise = 5
    floored = 6
    fused = 7


class Unit(NamedTuple):
    kind: Kind = Kind.none
    block: int = 0
    fraction_bits: int = 0
    lowest: tuple[int, int, int] = (0, 0, 0)
    least_top: int = 0
    scale_block: int = 0


def scale_blocks(how: MatrixUnit) -> list[int]:
    """How many elements of a, and of b, share a scale. It is empty if they have none."""
    blocks = [fmt.block for fmt in how.inputs or () if isinstance(fmt, Scaled)]
    return [min(block, LONGEST_SUM) for block in blocks if isinstance(block, int)]


def _power(exponent: int) -> int:
    return FLOAT64.pattern(Dyadic(1, exponent))


def unit_for(how: MatrixUnit) -> Unit:
    def unit(
        kind: Kind, formats: tuple[Format, ...], fraction_bits: int = 0, floor: int | None = None
    ) -> Unit:
        a, b, c = (_power(Dyadic.of(fmt.smallest_normal).scale) for fmt in (*formats, how.output))
        least_top = _power(_NO_FLOOR if floor is None else floor)
        scale_block = math.gcd(*scale_blocks(how))
        return Unit(kind, how.block, fraction_bits, (a, b, c), least_top, scale_block)

    match how:
        case TensorCore():
            return unit(Kind.aligned, how.elements, how.fraction_bits, how.min_exponent)
        case InterleavedCore():
            return unit_for(how.core)._replace(kind=Kind.interleaved)
        case GroupedCore():
            scales = tuple(fmt.scale for fmt in how.inputs if isinstance(fmt, Scaled))
            return unit(Kind.grouped, scales, how.fraction_bits, how.min_exponent)
        case ExactCore():
            return unit(Kind.exact, how.elements)
        case PairwiseCore():
            return unit(Kind.pairwise, how.elements)
        case FlooredCore():
            return unit(Kind.floored, how.elements)
        case FusedCore():
            return unit(Kind.fused, how.elements)
    raise ValueError(f"qfast has no kernel for the matrix unit {type(how).__name__}")
