"""From codes to values."""

from typing import Any

import numpy as np

from .._core.exact import NAN, Exact, finite, infinity
from .._formats import Fixed, Float, Format, Table, check_int, check_unscaled, get_format
from .._rounding.request import as_array, is_array


def decode(codes: Any, fmt: Format | str) -> Any:
    """The value of a code as a float, or of an array of codes as a float64 array.

    A code is an unsigned integer of `fmt.bits` bits. NaR is NaN. With `subnormals=False` a
    subnormal's code decodes as zero. A code past a table's end, or that `symmetric` drops, is
    refused.
    """
    fmt = check_unscaled(get_format(fmt), "decode")
    if not is_array(codes):
        return float(_value(codes, fmt))
    array = as_array(codes)
    values = [float(_value(code, fmt)) for code in array.ravel().tolist()]
    return np.array(values, dtype=np.float64).reshape(array.shape)


def _value(code: Any, fmt: Format) -> Exact:
    if isinstance(fmt, Table):
        return finite(fmt._magnitude(check_int("a code of the table", code, 0, fmt._top_code)))
    code = check_int(f"a code of {fmt}", code, 0, (1 << fmt.bits) - 1)
    sign_bit = 1 << (fmt.bits - 1)
    if isinstance(fmt, Float):
        if fmt._nan_is_sign_bit and code == sign_bit:
            return NAN
        negative = fmt.signed and code >= sign_bit
        return _float_value(negative, code - sign_bit if negative else code, fmt)
    if code < sign_bit or (isinstance(fmt, Fixed) and not fmt.signed):
        return finite(fmt._magnitude(code))
    if code == sign_bit and fmt.has_nan:
        return NAN
    value = -fmt._magnitude((1 << fmt.bits) - code)  # two's complement
    if value < fmt._lowest:
        raise ValueError(f"{code} is not a code of {fmt}")
    return finite(value)


def _float_value(negative: bool, code: int, fmt: Float) -> Exact:
    if code <= fmt._top_code:
        magnitude = fmt._magnitude(code)
        return Exact(negative and (magnitude != 0 or fmt.has_negative_zero), magnitude)
    if code == fmt._top_code + 1 and fmt.has_infinity:
        return infinity(negative)
    return NAN
