"""Blocks, and the dense grid that has one scale for each."""

from collections.abc import Sequence

from qref._formats import Format, Scaled


def block_lengths(
    fmt: Format, shape: Sequence[int], axis: int, given: Sequence[int] | None
) -> list[int]:
    """How many elements share a scale along each dimension. `given` is the shape of `scale=`."""
    if isinstance(fmt, Scaled):
        return fmt._block_shape(shape, axis)
    sizes = [1] * (len(shape) - len(given or ())) + list(given or ())
    return [whole // size for whole, size in zip(shape, sizes, strict=True)]


def grid_shape(shape: Sequence[int], lengths: Sequence[int]) -> tuple[int, ...]:
    """How many blocks lie along each dimension."""
    return tuple(-(-size // length) for size, length in zip(shape, lengths, strict=True))


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for d in reversed(range(len(shape) - 1)):
        strides[d] = strides[d + 1] * shape[d + 1]
    return strides


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, whole) for size, whole in sizes)
