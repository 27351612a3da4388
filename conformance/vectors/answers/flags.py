"""qref's exception flags, for a batch of rows."""

from collections.abc import Callable

import numpy as np

from qref import Fixed, Flags, Float
from qref._rounding.flags import signals

from ...expected.intervals import Floats
from ..codes import Codes
from ..operation import Operation


def of_operation(operation: Operation, given: Codes, operands: Floats, x: Floats) -> Codes:
    """`x` is the result before rounding."""
    invalid = np.isnan(x) & ~np.isnan(operands).any(1)
    for column, fmt in enumerate(operation.operand_formats.values()):
        invalid |= signals(given[:, column], fmt)
    if operation.op in ("fma", "dot"):
        length = operands.shape[1] // 2
        a, b = operands[:, :length], operands[:, length : 2 * length]
        invalid |= (np.isnan(a * b) & ~np.isnan(a) & ~np.isnan(b)).any(1)
    pole = np.isinf(x) & ~np.isinf(operands).any(1)
    return (invalid * int(Flags.INVALID) + pole * int(Flags.DIVIDE_BY_ZERO)).astype(np.uint64)


def of_rounding(
    operation: Operation, x: Floats, result: Floats, unbounded: Callable[[Floats], Floats]
) -> Codes:
    """`unbounded` rounds as if the range had no end."""
    fmt, rounded = operation.format, unbounded(x)
    # An unsigned Float gives NaN for a negative result.
    outside = ~((fmt.min <= rounded) & (rounded <= fmt.max)) & ~(np.abs(rounded) < fmt.tiny) | (
        (rounded < 0) & (fmt.min >= 0)
    )
    unheld = isinstance(fmt, Fixed) | ((x < 0) & (fmt.min >= 0)) | (np.isinf(x) & np.isnan(result))
    tiny = isinstance(fmt, Float) & (np.abs(x) < fmt.tiny)
    if operation.tininess == "after":
        tiny &= (
            (np.abs(result) < fmt.tiny)
            | (2 * np.abs(x) < fmt.tiny)
            | (np.abs(unbounded(4 * x)) / 4 < fmt.tiny)
        )
    cases = [
        (np.isnan(x), 0 if fmt.has_nan else Flags.INVALID),
        (result == x, 0),
        (outside & unheld, Flags.INVALID),
        (outside, Flags.OVERFLOW | Flags.INEXACT),
        (tiny, Flags.UNDERFLOW | Flags.INEXACT),
    ]
    conditions, flags = [case for case, _ in cases], [int(raised) for _, raised in cases]
    return np.select(conditions, flags, int(Flags.INEXACT)).astype(np.uint64)
