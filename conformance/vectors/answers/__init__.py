"""The right answer to each row of vectors.

qref defines it, and takes tens of microseconds a number. So rows go through qfast's kernels where
those are sure to give qref's bits, and a sample of each batch goes through qref as well. If any of
the sample differs, qref answers the whole batch.
"""

import numpy as np

from qref import Scaled

from ...cases.inputs import in_use
from ..codes import Codes, values_of
from ..operation import Operation
from .by_kernels import Expected, by_kernels
from .by_reference import by_reference

__all__ = ["BadRowError", "Expected", "expected"]

_AUDITED_EVERY = 256


class BadRowError(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index, self.cause = index, cause


def expected(operation: Operation, given: Codes) -> Expected:
    """`given` has a row of `operation.columns` for each vector."""
    with np.errstate(all="ignore"):
        _check_operands(operation, given)
        found, sure = by_kernels(operation, given)
    audited = np.flatnonzero(sure)[::_AUDITED_EVERY]
    reference = _from_qref(operation, given[audited])
    if not all(map(np.array_equal, reference, (part[audited] for part in found))):
        sure[:] = False
    found.codes[~sure], found.defined[~sure] = _from_qref(operation, given[~sure])
    return found


def _from_qref(operation: Operation, given: Codes) -> Expected:
    found = Expected.blank(operation, len(given))
    for index, row in enumerate(given.tolist()):
        try:
            codes = by_reference(operation, row)
        except ValueError as error:  # an argument past one of qref's limits
            raise BadRowError(index, str(error)) from None
        found.codes[index] = [code or 0 for code in codes]
        found.defined[index] = [code is not None for code in codes]
    return found


def _check_operands(operation: Operation, given: Codes) -> None:
    formats = operation.operand_formats
    used = np.stack([in_use(given[:, i], fmt) for i, fmt in enumerate(formats.values())], 1)
    for index, column in np.argwhere(~used)[:1].tolist():
        name, code = operation.operands[column], int(given[index, column])
        raise BadRowError(index, f"{name} is {code:#x}, which is not a code of its format")
    if isinstance(operation.format, Scaled) and "tensor_amax" in formats:
        x = values_of(given[:, : len(formats)], formats["tensor_amax"])
        amax = np.where(np.isfinite(x), np.abs(x), 0).max(1)
        for index in np.flatnonzero(x[:, -1] != amax)[:1].tolist():
            raise BadRowError(index, "tensor_amax must be finite, and at least the block's amax")
