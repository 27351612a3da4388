"""Reads an operand of a matrix product, which is an array or is packed."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact, exact
from .._formats import Format, Operand, Scaled
from .._formats.units.base import ONE, scale_block
from .._operations.decode import decode
from .._operations.pack import Packed
from .._rounding.request import unmasked


class Factor(NamedTuple):
    """Arrays of exact numbers, both in the operand's shape."""

    elements: NDArray[np.object_]
    scales: NDArray[np.object_]
    tensor_scale: Exact = ONE


def described(name: str, x: Any) -> Operand:
    if not isinstance(x, Packed):
        if type(x).__name__ == "Packed":
            raise TypeError(f"{name} was packed by qfast. For qref.matmul, use qref.pack")
        array = unmasked(name, x)
        return Operand(None, array.dtype.name, ndim=array.ndim)
    if x.format is None:
        raise ValueError(f"{name} is a Packed with no format")
    if np.ndim(x.codes) == 0:
        raise ValueError(f"{name} needs at least one dimension")
    return Operand(x.format, "", x.axis, np.ndim(x.codes), x.has_given_scale)


def factor(name: str, x: Any) -> Factor:
    if not isinstance(x, Packed):
        return _unscaled(unmasked(name, x))
    fmt, codes = x.format, np.asarray(x.codes)
    assert fmt is not None
    if not isinstance(fmt, Scaled):
        return _unscaled(_decoded(codes, fmt))
    places = np.arange(codes.shape[x.axis]) // scale_block(fmt)
    grid = list(codes.shape)
    grid[x.axis] = -(-len(places) // scale_block(fmt))
    if x.scales is None or list(np.shape(x.scales)) != grid:
        raise ValueError(f"the scales of {name} should have the shape {tuple(grid)}")
    # The hardware's scales are unsigned, and it ignores the bit where e4m3 has its sign.
    scales = exact_array(np.abs(_decoded(x.scales, fmt.scale)))
    return Factor(
        exact_array(_decoded(codes, fmt.element)),
        np.take(scales, places, x.axis),
        ONE if x.tensor_scale is None else exact(x.tensor_scale),
    )


def _unscaled(array: NDArray[Any]) -> Factor:
    ones = np.empty(array.shape, object)
    ones.fill(ONE)
    return Factor(exact_array(array), ones)


def exact_array(array: NDArray[Any]) -> NDArray[np.object_]:
    numbers = np.empty(array.size, object)
    for i, number in enumerate(array.ravel().tolist()):
        numbers[i] = exact(number)
    return numbers.reshape(array.shape)


def _decoded(codes: Any, fmt: Format) -> NDArray[np.float64]:
    distinct, places = np.unique(codes, return_inverse=True)
    return np.asarray(decode(distinct, fmt)[places]).reshape(np.shape(codes))
