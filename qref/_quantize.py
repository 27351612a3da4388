"""Rounding to a format."""

from typing import Any

import numpy as np

from ._formats import Format
from ._request import Request
from ._store import STORAGE


def quantize(
    x: Any,
    fmt: Format | str,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    random_bits: int = 32,
    seed: int | None = None,
    offset: int = 0,
    noise: Any = None,
    dtype: Any = None,
) -> Any:
    """Round `x` to `fmt`, once, from its exact value.

    An int, float, Fraction or mpf gives a float, and an array or a list gives an array. NaN stays
    NaN, infinity follows `overflow`, and -0 is kept where the format has it.

    A stochastic mode needs a `seed`, or `noise` with each element's R, taken modulo
    2^random_bits. The result is stored in `dtype`: by default a floating-point array's own, and
    otherwise float64. NumPy has no bfloat16, so that name gives its values as float32.
    """
    request = Request(
        fmt,
        rounding,
        overflow=overflow,
        random_bits=random_bits,
        seed=seed,
        offset=offset,
        noise=noise,
    )
    if dtype is None:
        dtype = x.dtype if _dtype_name(getattr(x, "dtype", "")) in STORAGE else "float64"
    name = _dtype_name(dtype)
    if name not in STORAGE:
        raise TypeError(f"dtype must be one of {', '.join(STORAGE)}, got {name}")
    if not isinstance(dtype, np.dtype | type):
        dtype = "float32" if name == "bfloat16" else name
    return request.map(lambda draw, value: request.round_and_store(value, draw, name), [x], dtype)


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, np.dtype | type):
        return str(np.dtype(dtype).name)
    return str(dtype).removeprefix("torch.")
