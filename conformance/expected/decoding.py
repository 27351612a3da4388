"""The values of the codes that a subject returns."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qref import Fixed, Format, ListedFormat, Posit
from qref._formats import family_of

from .intervals import Floats

_TABULATED_BITS = 16


def decoded(codes: NDArray[np.integer[Any]], fmt: Format) -> tuple[Floats, NDArray[np.bool_]]:
    """The values, and a mask of the integers that are no code of the format, whose value is NaN.

    An integer as wide as the code is read as bits. A wider one may hold a two's complement code
    with its sign extended.
    """
    count = 1 << fmt.bits
    if codes.dtype.kind == "i" and 8 * codes.itemsize == fmt.bits:
        codes = codes.view(f"u{codes.itemsize}")
    numbers = codes.astype(np.int64)
    if codes.dtype.kind == "i" and isinstance(fmt, Fixed | Posit) and fmt.min < 0:
        numbers[(numbers < 0) & (numbers >= -count // 2)] += count
    if codes.dtype.kind == "i" or 8 * codes.itemsize > fmt.bits:
        # As unsigned, a negative number is too wide as well. All of those become `count`.
        numbers = np.minimum(numbers.view(np.uint64), count).view(np.int64)
    if fmt.bits <= _TABULATED_BITS:
        values, invalid = _table(fmt)
    else:
        distinct, which = np.unique(numbers, return_inverse=True)
        (values, invalid), numbers = _decode(distinct.tolist(), fmt), which.reshape(codes.shape)
    return values.take(numbers), invalid.take(numbers)


@lru_cache(maxsize=8)
def _table(fmt: Format) -> tuple[Floats, NDArray[np.bool_]]:
    return _decode(list(range((1 << fmt.bits) + 1)), fmt)


def _decode(codes: list[int], fmt: Format) -> tuple[Floats, NDArray[np.bool_]]:
    values = [_value(code, fmt) for code in codes]
    return np.array(values, np.float64), np.array([value is None for value in values])


def _value(code: int, fmt: Format) -> float | None:
    family = family_of(fmt)
    value = None if code >> fmt.bits else family._decode(code)
    if value is None:
        return None
    # Without subnormals, their codes decode as zero. A converter that gives one has not flushed.
    if value.is_zero and not isinstance(family, ListedFormat) and family._encode(value) != code:
        return None
    return float(value)
