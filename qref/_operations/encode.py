"""From values to codes."""

from typing import Any, Unpack

import numpy as np

from .._core.exact import Exact
from .._formats import Format, Unscaled, family_of, short_name
from .._rounding.modes import Draw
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
    family = family_of(request.fmt)

    def finish(value: Exact, draw: Draw) -> int:
        return code_of(request.round(value, draw), family)

    return request.evaluate(lambda _, value: value, [x], finish, code_dtype(family))


def code_dtype(fmt: Format) -> np.dtype[Any]:
    return np.min_scalar_type((1 << fmt.bits) - 1)


def code_of(x: Exact, fmt: Unscaled) -> int:
    if x.is_nan:
        if not fmt.has_nan:
            raise ValueError(f"{short_name(fmt)} has no code for NaN")
    elif not (fmt.has_infinity if x.is_infinite else fmt._lowest <= x.value <= fmt._highest):
        raise ValueError(
            f"{fmt} has no code for a result past its range: use another overflow rule"
        )
    return fmt._encode(x)
