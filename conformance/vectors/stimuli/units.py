"""Operands for a matrix unit: the hard dot products of a conformance run."""

import numpy as np

from qref import MatrixUnit

from ...cases.units.hard import hard_dots, ordinary_dots
from ...expected.intervals import Floats
from ..operation import Operation


def unit_rows(operation: Operation, count: int, random: np.random.Generator) -> Floats:
    """Values, in the order of the operation's operands."""
    unit, ordinary = operation.accumulator, count // 8 + 1
    assert isinstance(unit, MatrixUnit)
    parts = []
    for dots in (
        hard_dots(unit, count, operation.length, random),
        ordinary_dots(unit, ordinary, operation.length, random),
    ):
        addend = [] if operation.addend is None else [dots.c]
        if operation.addend is not None and not operation.addend.has_nan:
            addend = [np.nan_to_num(dots.c)]
        parts.append(np.column_stack([dots.a, dots.b, *(dots.scales or ()), *addend]))
    return random.permutation(np.vstack(parts))[:count]
