"""From codes to values."""

from typing import Any

import numpy as np

from .._core.exact import Exact
from .._formats import (
    Format,
    Unscaled,
    check_int,
    check_unscaled,
    family_of,
    get_format,
    short_name,
)
from .._rounding.flags import SignallingNaN, signals
from .._rounding.request import as_array, is_array


def decode(codes: Any, fmt: Format | str) -> Any:
    """The value of a code as a float, or of an array of codes as a float64 array.

    A code is an unsigned integer of `fmt.bits` bits. NaR is NaN. In a Float with no subnormals,
    their codes decode as zero. A code past a table's end, or that `symmetric` drops, is
    refused.
    """
    family = family_of(check_unscaled(get_format(fmt), "decode"))
    if not is_array(codes):
        value = float(_value(codes, family))
        return SignallingNaN(value) if value != value and signals(int(codes), family) else value
    array = as_array(codes)
    values = [float(_value(code, family)) for code in array.ravel().tolist()]
    return np.array(values, dtype=np.float64).reshape(array.shape)


def _value(code: Any, fmt: Unscaled) -> Exact:
    number = check_int("a code of the format", code, 0, (1 << fmt.bits) - 1)
    if (value := fmt._decode(number)) is None:
        raise ValueError(f"{number} is not a code of {short_name(fmt)}")
    return value
