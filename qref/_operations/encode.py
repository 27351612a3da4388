"""From values to codes."""

from bisect import bisect_left
from typing import Any, Unpack

import numpy as np

from .._core.exact import Exact
from .._formats import Float, Format, Posit, Table, short_name
from .._rounding.neighbours import neighbours
from .._rounding.request import Keywords, Request


def encode(
    x: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """Round as `quantize` does, and return the code: an int, or an array of unsigned integers.

    A result that has no code is refused: NaN in a format without one, or what
    `overflow="ignore"` keeps past the range. Where NaN has many codes, this is the positive one
    with only the top mantissa bit set.
    """
    request = Request(fmt, rounding, **options)
    dtype = np.min_scalar_type((1 << request.fmt.bits) - 1)
    return request.map(
        lambda draw, value: _code(request.round(value, draw), request.fmt), [x], dtype
    )


def _code(x: Exact, fmt: Format) -> int:
    if x.is_nan:
        return _nan_code(fmt)
    if isinstance(fmt, Table):
        return bisect_left(fmt._values, x.value)
    if x.is_infinite and fmt.has_infinity:
        code = fmt._top_code + 1
    elif x.is_infinite or not fmt._lowest <= x.value <= fmt._highest:
        raise ValueError(
            f"{fmt} has no code for a result past its range: use another overflow rule"
        )
    else:
        code = neighbours(fmt, x.magnitude).code
    if not x.negative:
        return code
    if isinstance(fmt, Float):
        return code | 1 << (fmt.bits - 1)
    return -code % (1 << fmt.bits)  # two's complement


def _nan_code(fmt: Format) -> int:
    if isinstance(fmt, Posit):
        return 1 << (fmt.bits - 1)
    if not (isinstance(fmt, Float) and fmt.has_nan):
        raise ValueError(f"{short_name(fmt)} has no code for NaN")
    if fmt._nan_is_sign_bit:
        return 1 << (fmt.bits - 1)
    if fmt.specials == "ieee":
        return fmt._top_code + 1 + (1 << (fmt.man_bits - 1))
    return (1 << (fmt.exp_bits + fmt.man_bits)) - 1
