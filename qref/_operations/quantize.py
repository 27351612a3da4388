"""Rounding to a format."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact, exact
from .._formats import Format, Scaled, check_axis, check_scaling
from .._rounding.element import round_affine
from .._rounding.modes import Draw
from .._rounding.precision import Precision
from .._rounding.request import Request, is_array, unmasked
from .._rounding.store import STORAGE, store
from .blocks import round_blocks
from .given import given_block, given_scales, given_tensor_scale


def quantize(
    x: Any,
    fmt: Format | str,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    axis: int = -1,
    scale: Any = None,
    zero_point: Any = None,
    block: int | None = None,
    tensor_scale: Any = None,
    random_bits: int = 32,
    seed: int | None = None,
    offset: int = 0,
    noise: Any = None,
    dtype: Any = None,
    flags: bool = False,
    tininess: str = "after",
) -> Any:
    """Round `x` to `fmt`, once, from its exact value.

    An int, float, Fraction or mpf gives a float, and an array or a list gives an array. NaN stays
    NaN, infinity follows `overflow`, and -0 is kept where the format has it.

    A stochastic mode needs a `seed`, or `noise` with each element's R, taken modulo
    2^random_bits. The result is stored in `dtype`: by default a floating-point array's own, and
    otherwise float64. NumPy has no bfloat16, so that name gives its values as float32.

    `axis` is where a scaled format's blocks run. `scale` and `zero_point` broadcast to `x`, or with
    `block` they have one entry for each `block` elements along `axis`. `tensor_scale` takes the
    place of a two-level format's own. Scaling that rounds does so in float32 if `x` is narrower
    than float64, and otherwise in float64.

    With `flags`, it gives a pair: the result, and the `Flags` of rounding to a Float or a Fixed.
    `tininess` says whether underflow is detected "before" or "after" rounding.
    """
    request = Request(
        fmt,
        rounding,
        overflow=overflow,
        random_bits=random_bits,
        seed=seed,
        offset=offset,
        noise=noise,
        flags=flags,
        tininess=tininess,
        scaled=True,
    )
    check_axis(axis)
    check_scaling(request.fmt, scale is not None, zero_point is not None)
    precision, dtype = precision_of(x), _own_dtype(x) if dtype is None else dtype
    block = given_block(block, request.fmt, scale, zero_point)
    outer = given_tensor_scale(tensor_scale, request.fmt, precision)
    name = _dtype_name(dtype)
    if name not in STORAGE:
        raise TypeError(f"dtype must be one of {', '.join(STORAGE)}, got {name}")
    if not isinstance(dtype, np.dtype | type):
        dtype = "float32" if name == "bfloat16" else name
    if isinstance(request.fmt, Scaled):
        values = _scaled(x, request, request.fmt, axis, precision, name, outer)
        return values.astype(dtype) if is_array(x) else float(values)
    if given := given_scales(x, scale, zero_point, block, axis):
        if flags:
            raise ValueError("flags are those of one rounding, and so take no scale or zero_point")
        return _affine([x, *given], request, precision, name, dtype)
    finish = partial(request.round_and_store, dtype=name)
    return request.evaluate(lambda _, value: value, [x], finish, dtype)


def precision_of(x: Any) -> Precision:
    return Precision(_dtype_name(_own_dtype(x)))


def _own_dtype(x: Any) -> Any:
    return x.dtype if _dtype_name(getattr(x, "dtype", "")) in STORAGE else "float64"


def _scaled(
    x: Any,
    request: Request,
    fmt: Scaled,
    axis: int,
    precision: Precision,
    dtype: str,
    tensor_scale: Exact | None,
) -> NDArray[np.float64]:
    array = unmasked("the input", x)
    numbers = [exact(number) for number in array.ravel().tolist()]
    draws = request.draws(array.shape)
    blocks = round_blocks(
        numbers, array.shape, fmt, axis, request.rounding, draws, precision, tensor_scale
    )
    stored = [float(store(value, fmt, "ignore", dtype)) for value in blocks.values]
    return np.array(stored, dtype=np.float64).reshape(array.shape)


def _affine(
    operands: list[Any], request: Request, precision: Precision, name: str, dtype: Any
) -> Any:
    fmt, rounding, overflow = request.fmt, request.rounding, request.overflow

    def element(draw: Draw, value: Exact, scale: Exact, zero: Exact | None = None) -> float:
        _, result = round_affine(value, scale, zero, fmt, rounding, overflow, draw, precision)
        return float(store(result, fmt, "ignore", name))

    return request.map(element, operands, dtype)


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, np.dtype | type):
        return _numpy_name(np.dtype(dtype))
    return str(dtype).removeprefix("torch.")


@lru_cache(maxsize=64)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes as long to work it out as a number takes to round."""
    return str(dtype.name)
