"""Tensors and arrays as the kernels see them, and whether one is safe to write to."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# Deciding overlap exactly can take exponential time. Past this effort, views count as overlapping.
_OVERLAP_EFFORT: Any = 1_000_000


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int


def view_of(x: torch.Tensor | NDArray[Any]) -> View:
    if isinstance(x, np.ndarray):
        return View(x.ctypes.data, x.shape, x.strides, x.itemsize)
    itemsize = x.itemsize
    return View(x.data_ptr(), x.shape, in_bytes(x.stride(), itemsize), itemsize)


def in_bytes(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple([step * itemsize for step in strides])


def check_writable(out: View, x: View, others: dict[str, Any]) -> None:
    """Refuse an output that would be written twice, or before an input under it is read."""
    if 0 in out.shape:
        return
    dims = _moving_dims(out)
    span = out.itemsize
    for size, stride in sorted(dims, key=lambda dim: abs(dim[1])):
        if abs(stride) < span:
            raise ValueError(
                "out's elements overlap or interleave, as in an expanded tensor. Clone it first"
            )
        span += abs(stride) * (size - 1)
    in_place = (x.address, x.itemsize, _moving_dims(x)) == (out.address, out.itemsize, dims)
    if not in_place and overlap(out, x):
        raise ValueError(
            "out partly overlaps the input. It must be the input itself, or apart from it"
        )
    for name, other in others.items():
        if other is not None and overlap(out, view_of(other)):
            raise ValueError(f"out overlaps {name}")


def _moving_dims(view: View) -> list[tuple[int, int]]:
    return [dim for dim in zip(view.shape, view.strides, strict=True) if dim[0] > 1]


def _bounds(view: View) -> tuple[int, int]:
    low = high = view.address
    for size, stride in _moving_dims(view):
        low += min(stride, 0) * (size - 1)
        high += max(stride, 0) * (size - 1)
    return low, high + view.itemsize


def overlap(a: View, b: View) -> bool:
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a_high <= b_low or b_high <= a_low:
        return False
    # Views may interleave without touching, as two columns of a matrix do.
    try:
        return bool(np.shares_memory(_as_array(a), _as_array(b), max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


def _as_array(view: View) -> NDArray[Any]:
    dims = _moving_dims(view)
    interface = {
        "version": 3,
        "data": (view.address, True),
        "typestr": f"|V{view.itemsize}",
        "shape": tuple(size for size, _ in dims),
        "strides": tuple(stride for _, stride in dims),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
