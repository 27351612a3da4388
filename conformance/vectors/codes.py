"""Arrays of codes, in any unscaled format. qfast's own stop at 32 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import qfast
import qref
from qfast._ops.codes.elements import MAX_CODE_BITS
from qref import Format

from ..cases.inputs import in_use
from ..expected.intervals import Floats

Codes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def values_of(codes: Codes, fmt: Format) -> Floats:
    """NaN for a code that is not in use."""
    used = in_use(codes, fmt)
    values = np.full(codes.shape, np.nan)
    if fmt.bits > MAX_CODE_BITS:
        values[used] = qref.decode(codes[used], fmt)
    else:
        values[used] = qfast.decode(codes[used].astype(np.uint32), fmt, np.float64)
    return values


def codes_near(values: Floats, fmt: Format, rounding: str = "nearest_even") -> Codes:
    """Of the format's finite values. None of `values` may be NaN."""
    limited = np.clip(values, fmt.min, fmt.max)
    encode: Any = qref.encode if fmt.bits > MAX_CODE_BITS else qfast.encode
    return encode(limited, fmt, rounding, overflow="saturate").astype(np.uint64)
