"""IEEE 754's exception flags."""

import math
import struct
from collections.abc import Sequence
from enum import IntFlag

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact
from .._formats import Fixed, Float, Format, short_name
from .modes import Draw, round_unbounded

TININESS = ("after", "before")


class Flags(IntFlag):
    """The exceptions that an operation signals, in the order of TestFloat and RISC-V."""

    INEXACT = 1
    UNDERFLOW = 2
    OVERFLOW = 4
    DIVIDE_BY_ZERO = 8
    INVALID = 16


class SignallingNaN(float):
    """What a signalling NaN's code decodes to. Its bits are quiet, so NumPy does not warn of it."""


def check_has_flags(fmt: Format) -> Float | Fixed:
    if not isinstance(fmt, Float | Fixed):
        raise ValueError(
            f"IEEE 754 defines flags for a Float or a Fixed, and none for {short_name(fmt)}"
        )
    return fmt


def signals(codes: NDArray[np.uint64] | int, fmt: Format) -> NDArray[np.bool_] | bool:
    """Whether each code is a signalling NaN. Only `specials="ieee"` has those."""
    if not (isinstance(fmt, Float) and fmt.specials == "ieee"):
        return codes != codes
    magnitude, infinity = codes & (1 << fmt.exp_bits + fmt.man_bits) - 1, fmt._top_code + 1
    return (magnitude > infinity) & (magnitude < infinity + (1 << fmt.man_bits - 1))


def holds_signalling(array: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Floats are read by their bits, since converting them would make them quiet."""
    if array.dtype.kind == "f" and array.itemsize <= 8:
        info = np.finfo(array.dtype.name)
        codes = array.view(array.dtype.str.replace("f", "u")).astype(np.uint64)
        return np.asarray(signals(codes, Float(info.nexp, info.nmant)))
    if array.dtype.name == "bfloat16":  # from ml_dtypes
        return np.asarray(signals(array.view(np.uint16).astype(np.uint64), Float(8, 7)))
    return np.array(list(map(_is_signalling, array.flat)), bool).reshape(array.shape)


def _is_signalling(x: object) -> bool:
    if isinstance(x, float) and math.isnan(x):
        return isinstance(x, SignallingNaN) or not struct.pack(">d", x)[1] & 0x08
    return isinstance(x, np.float16 | np.float32) and bool(holds_signalling(np.asarray(x)))


def of_operation(
    x: Exact, operands: Sequence[Exact], factors: Sequence[tuple[Exact, Exact]] = ()
) -> Flags:
    """From an operation's exact result. Zero times infinity is invalid even beside a NaN."""
    if any((a.is_zero and b.is_infinite) or (a.is_infinite and b.is_zero) for a, b in factors):
        return Flags.INVALID
    if x.is_nan and not any(operand.is_nan for operand in operands):
        return Flags.INVALID
    if x.is_infinite and not any(operand.is_infinite for operand in operands):
        return Flags.DIVIDE_BY_ZERO
    return Flags(0)


def of_rounding(
    x: Exact, result: Exact, fmt: Float | Fixed, rounding: str, tininess: str, draw: Draw
) -> Flags:
    """From rounding `x`, which gave `result`. A result that the format cannot express at all is
    invalid, as in IEEE 754's conversion to an integer."""
    if x.is_nan:
        return Flags(0) if fmt.has_nan else Flags.INVALID
    if result[1:] == x[1:] and (x.is_zero or result.negative == x.negative):
        return Flags(0)
    unbounded = round_unbounded(x, fmt, rounding, draw)
    # overflow="ignore" keeps a result that is past the range, and then it has not overflowed.
    if result != unbounded and not _stays_inside(unbounded, fmt):
        unheld = isinstance(fmt, Fixed) or (x.negative and not fmt.signed)
        if unheld or (x.is_infinite and result.is_nan):
            return Flags.INVALID
        return Flags.OVERFLOW | Flags.INEXACT
    if isinstance(fmt, Float) and _is_tiny(x, result, fmt, rounding, tininess, draw):
        return Flags.UNDERFLOW | Flags.INEXACT
    return Flags.INEXACT


def _stays_inside(unbounded: Exact, fmt: Float | Fixed) -> bool:
    if unbounded.is_infinite:
        return False
    flushed = isinstance(fmt, Float) and fmt.zero and unbounded.magnitude < fmt.smallest_subnormal
    return flushed or fmt._lowest <= unbounded.value <= fmt._highest


def _is_tiny(x: Exact, result: Exact, fmt: Float, rounding: str, tininess: str, draw: Draw) -> bool:
    normal = fmt.smallest_normal
    if x.magnitude >= normal:
        return False
    if tininess == "before" or result.magnitude < normal or 2 * x.magnitude < normal:
        return True
    # Two binades up, x rounds as it would with no lower limit on the exponent.
    raised = round_unbounded(Exact(x.negative, 4 * x.magnitude), fmt, rounding, draw)
    return raised.magnitude / 4 < normal
