"""Reads what a subject returned as values, or as codes and scales."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qref import Format, Scaled
from qref._formats import display_name

from ..expected.decoding import decoded
from ..expected.intervals import Floats
from .hosts.calling import Reply
from .subject import Results, SubjectError
from .terms import Terms

Shape = tuple[int, ...]


def in_blocks(array: NDArray[Any], fmt: Format) -> NDArray[Any]:
    """A matrix of whole blocks, rearranged to have one in each row."""
    if not isinstance(fmt, Scaled):
        return array
    height, width = fmt._block_shape(array.shape, -1)
    grid = array.reshape(-1, height, array.shape[1] // width, width)
    return grid.swapaxes(1, 2).reshape(-1, height * width)


def read(reply: Reply, fmt: Format, shape: Shape, terms: Terms) -> Results:
    """`shape` is the input's."""
    if terms.returns == "values":
        # A result of the input's own narrow dtype may be unable to hold the format's value.
        dtype = terms.dtype if reply.dtype == terms.input else torch.float32
        if reply.result.shape != shape:
            raise _misshapen(reply.result, shape)
        return Results(in_blocks(reply.result, fmt), dtype)
    codes = in_blocks(_codes(reply, fmt, shape), fmt)
    numbers, invalid = decoded(codes, fmt.element if isinstance(fmt, Scaled) else fmt)
    results = Results(numbers, torch.float64, codes, invalid)
    if not isinstance(fmt, Scaled):
        return results
    assert reply.scales is not None
    results = results._replace(scales=_column("scales", reply.scales, fmt.scale, fmt, shape))
    name, third = display_name(fmt), reply.third
    if fmt._rule._has_zero_point:
        if third is None:
            raise SubjectError(
                f"returned no zero points, which {name} has. Return (codes, scales, zero points)."
            )
        # A zero point has no sign of zero.
        zero_points = _column("zero points", third, fmt.element, fmt, shape) + 0
        return results._replace(zero_points=zero_points)
    if third is None:
        return results
    if not fmt._rule._has_tensor_scale:
        raise SubjectError(f"returned a tensor scale or zero points, which {name} does not have.")
    if third.size != 1:
        raise SubjectError(f"returned a tensor scale of shape {third.shape}, not one number.")
    return results._replace(tensor_scale=float(third.item()))


def _codes(reply: Reply, fmt: Format, shape: Shape) -> NDArray[Any]:
    codes = reply.result
    if "float" in reply.dtype and codes.itemsize != -(-fmt.bits // 8):
        raise SubjectError(
            f"returned {reply.dtype}, which does not hold codes of {fmt.bits} bits. Return "
            "integers, or judge its values."
        )
    if codes.shape == shape:
        return codes
    if fmt.bits > 4 or codes.itemsize > 1 or codes.shape != (*shape[:-1], -(-shape[-1] // 2)):
        raise _misshapen(codes, shape)
    pairs = codes.view(np.uint8)  # two to a byte, with the even element in the low half
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*shape[:-1], -1)[..., : shape[-1]]


def _column(what: str, given: NDArray[Any], kind: Format, fmt: Scaled, shape: Shape) -> Floats:
    """A value of `kind` for each block, or minus infinity for an integer that is no code of it."""
    grid = tuple(n // m for n, m in zip(shape, fmt._block_shape(shape, -1), strict=True))
    if given.squeeze().shape not in (tuple(n for n in grid if n > 1), (grid[0] * grid[1],)):
        raise SubjectError(
            f"returned {what} of shape {given.shape} for an input of shape {shape}, whose blocks "
            f"make a grid of {grid}."
        )
    column = given.reshape(-1, 1)
    if column.dtype.kind == "f":
        return column.astype(np.float64)
    values, invalid = decoded(column, kind)
    return np.where(invalid, -np.inf, values)


def _misshapen(result: NDArray[Any], shape: Shape) -> SubjectError:
    return SubjectError(f"returned the shape {result.shape} for an input of shape {shape}.")
