"""Level 1's calls for a scaled format. Blocks are whole, since few kernels take a short one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

import qref
from qref import Scaled
from qref._formats import STOCHASTIC_MODES

from ..cases.inputs import generator_for, nan_codes
from ..cases.scaled.block_inputs import block_rows
from ..cases.scaled.hard_blocks import hard_blocks
from ..cases.suite import Case
from ..expected.answers import block_answers
from ..expected.intervals import Floats
from ..expected.steps import LONGEST_BLOCK
from .grading import Question
from .reading import in_blocks
from .subject import MOST_ELEMENTS

BLOCKS_IN_A_ROW = 4

_LONGEST_SIDE = 128  # of a tile
_LINE = 32  # the length of a block that has none of its own
_LONGEST_FULL_BLOCK = 128  # a longer one holds a hard block of `_LINE` elements, among zeros
_ROOM = 1 << 18  # elements, for each set of blocks
_MOST_TENSORS = 192  # for each set, where a block is a whole tensor


def block_questions(
    blank: Case, dtype: torch.dtype, seed: int, suspects: list[list[float]]
) -> Iterator[Question]:
    fmt, rounding, overflow, bits = blank.fmt, blank.rounding, blank.overflow, blank.random_bits
    yield from _standard_questions(fmt, rounding, overflow, bits, dtype, seed)
    if suspects:
        yield from _questions(blank, np.array(suspects), dtype, generator_for(seed, "suspects"))


@lru_cache(maxsize=2)
def _standard_questions(
    fmt: Scaled, rounding: str, overflow: str, bits: int, dtype: torch.dtype, seed: int
) -> list[Question]:
    """Kept, since a test suite judges many subjects in one format."""
    blank = Case(torch.empty(0), fmt, rounding, overflow, torch.float64, bits)
    random = generator_for(seed, fmt, rounding, "subject")
    return [
        question
        for rows in _sets_of_blocks(fmt, dtype, seed, random)
        for part in _apart_from_nan(fmt, rows)
        for question in _questions(blank, part, dtype, random)
    ]


def _block_shape(fmt: Scaled) -> tuple[int, int]:
    """A block that is longer than the limits is cut short by the end of the tensor."""
    if isinstance(fmt.block, tuple):
        return min(fmt.block[0], _LONGEST_SIDE), min(fmt.block[1], _LONGEST_SIDE)
    if isinstance(fmt.block, int):
        return 1, min(fmt.block, LONGEST_BLOCK)
    return {"axis": (1, _LINE), "channel": (_LINE, 1), "tensor": (4, _LINE // 4)}[fmt.block]


def _sets_of_blocks(
    fmt: Scaled, dtype: torch.dtype, seed: int, random: np.random.Generator
) -> Iterator[Floats]:
    """Each has a block in each row. Under a two-level rule, each is built to be one tensor."""
    height, width = _block_shape(fmt)
    length = height * width
    most = _MOST_TENSORS if fmt.block == "tensor" else max(_ROOM // length, 32)

    def spread(rows: Floats) -> Floats:
        rows = rows[np.sort(random.permutation(len(rows))[:most])]
        if rows.shape[1] == length:
            return rows
        wide = np.zeros((len(rows), length))
        for block, row in zip(wide, rows, strict=True):
            block[random.choice(length, len(row), replace=False)] = row
        return wide

    full = length if length <= _LONGEST_FULL_BLOCK else _LINE
    yield spread(random.standard_normal((16, full)) * 2.0 ** random.integers(-6, 7, (16, 1)))
    # A kernel that takes several blocks at a time leaves the last few to other code.
    yield from (spread(random.standard_normal((count, full))) for count in (1, 3, 7))
    yield from (spread(x.double().numpy()) for x in block_rows(fmt, dtype, seed))

    # Each lane in turn holds an amax far above the rest. A large tile does so along a diagonal.
    turns = np.arange(length if length <= LONGEST_BLOCK else max(height, width))
    lanes = turns if length <= LONGEST_BLOCK else turns % height * width + turns % width
    rows = np.full((len(lanes), length), 0.3)
    rows[turns, lanes] = random.choice([-5.0, 5.0], len(lanes))
    yield rows * 2.0 ** random.integers(-3, 4, (len(lanes), 1))

    source = qref.get_format(str(dtype).removeprefix("torch."))
    rows, tensor_amax = (part[:most] for part in hard_blocks(fmt, source, full, seed))
    if not fmt._rule._has_tensor_scale:
        yield spread(rows)
        return
    for amax in np.unique(tensor_amax):
        group = rows[tensor_amax == amax]
        holder = np.eye(1, full, int(random.integers(full))) * amax * random.choice([-1, 1])
        yield spread(np.insert(group, random.integers(len(group) + 1), holder, 0)[-most:])


def _apart_from_nan(fmt: Scaled, rows: Floats) -> list[Floats]:
    """A NaN can spoil a kernel's tensor scale, so few sound blocks share a tensor with one."""
    sound = np.isfinite(rows).all(1)
    if sound.all() or not sound.any() or not fmt._rule._has_tensor_scale:
        return [rows]
    return [rows[sound], rows[~sound | (np.cumsum(sound) <= BLOCKS_IN_A_ROW)]]


def _questions(
    blank: Case, rows: Floats, dtype: torch.dtype, random: np.random.Generator
) -> Iterator[Question]:
    fmt, bits = blank.fmt, blank.random_bits
    assert isinstance(fmt, Scaled)
    for matrix in _matrices(fmt, rows):
        x = torch.from_numpy(matrix).to(dtype).contiguous()
        finite = in_blocks(x.isfinite().numpy(), fmt).all(1, keepdims=True)
        if not fmt.has_nan:
            x = x.nan_to_num(0, 0, 0)
        _vary_nans(x, random)
        noise = None
        if blank.rounding in STOCHASTIC_MODES:
            noise = random.integers(0, 1 << bits, x.shape)
            # A zero gets the least or the greatest draw, so qref is asked about few of them.
            noise = np.where(matrix == 0, noise % 2 * ((1 << bits) - 1), noise)
        blocks = in_blocks(x.double().numpy(), fmt)
        draws = None if noise is None else in_blocks(noise, fmt)
        answers = block_answers(fmt, blocks, blank.rounding, bits, draws)
        undefined = np.broadcast_to(~finite & (not fmt.has_nan), blocks.shape)
        yield Question(replace(blank, x=x, noise=noise), answers, undefined, draws)


def _vary_nans(x: torch.Tensor, random: np.random.Generator) -> None:
    """A kernel that tests bits may miss a NaN that is negative or signalling."""
    bits, nan = x.view(torch.int16 if x.itemsize == 2 else torch.int32).numpy(), x.isnan().numpy()
    codes = nan_codes(qref.get_format(str(x.dtype).removeprefix("torch.")))
    bits[nan] = random.choice(codes, nan.sum()).astype(bits.dtype)


def _matrices(fmt: Scaled, rows: Floats) -> Iterator[Floats]:
    """Lays blocks out several to a row and in several rows, as far as the format allows."""
    height, width = _block_shape(fmt)
    # The format's own block, in a tensor that is too large to cut it.
    tall, wide = fmt._block_shape((2 * height, 2 * width), -1)
    stacks, adjoins = tall == height, wide == width
    per_call = MOST_ELEMENTS // (2 * height * width) if stacks or adjoins else 1
    for start in range(0, len(rows), per_call):
        part = rows[start : start + per_call]
        across = 1 if not adjoins else BLOCKS_IN_A_ROW if stacks else len(part)
        across = 1 if stacks and len(part) < 2 * BLOCKS_IN_A_ROW else across
        part = np.resize(part, (len(part) + -len(part) % across, height * width))
        yield part.reshape(-1, across, height, width).swapaxes(1, 2).reshape(-1, across * width)
