"""Cuts a tensor into boxes of bounded size, which hold whole blocks where they can."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor

Box = tuple[slice, ...]

# Elements at a time. A CPU wants its temporaries in the cache, and other devices want few launches.
CPU_CHUNK, DEVICE_CHUNK = 1 << 17, 1 << 22


def chunk_for(x: Tensor) -> int:
    return CPU_CHUNK if x.is_cpu else DEVICE_CHUNK


def extents(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def cut(box: Box, lengths: Sequence[int], order: Sequence[int], limit: int) -> Iterator[Box]:
    """Boxes of up to `limit` elements, or of one block. `order` lists dimensions, fastest first.

    A short last block has a box of its own, so the blocks in a box are all alike.
    """
    sizes = extents(box)
    steps = list(map(min, lengths, sizes))
    for d in order:
        steps[d] = min(steps[d] * max(limit // math.prod(steps), 1), sizes[d])
    sides = []
    for side, length, step in zip(box, lengths, steps, strict=True):
        ragged = side.stop - (side.stop - side.start) % length
        starts = sorted({*range(side.start, ragged, step), ragged, side.stop})
        sides.append(list(map(slice, starts, starts[1:])))
    return product(*sides)


def by_blocks(x: Tensor, box: Box, lengths: Sequence[int]) -> Tensor:
    """A view of a box's elements, with each dimension split into blocks and places in a block."""
    return x[box].view(split_shape(box, lengths))


def of_grid(grid: Tensor, box: Box, lengths: Sequence[int]) -> Tensor:
    """A view of a box's entries in a grid of blocks, which broadcasts with `by_blocks`."""
    sides = zip(box, lengths, strict=True)
    part = grid[tuple(slice(side.start // n, -(-side.stop // n)) for side, n in sides)]
    return part.view([size for count in part.shape for size in (count, 1)])


def split_shape(box: Box, lengths: Sequence[int]) -> list[int]:
    sides = zip(extents(box), lengths, strict=True)
    return [size for extent, n in sides for size in (max(extent // n, 1), min(extent, n))]
