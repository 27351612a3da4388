"""Chooses what a device is given.

Random operands almost never land on a tie, or one bit away from it, and that is where circuits go
wrong. So most rows are built backwards: from a hard result, to operands that give it.
"""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from qref import Scaled

from ...cases.inputs import generator_for
from ...cases.scaled.hard_blocks import hard_blocks
from ..answers import expected
from ..codes import Codes
from ..operation import Operation
from .noise import with_noise
from .operands import boundaries, drawn, encoded, every_input, special_rows

_EVERY_INPUT_BITS = 16
_BATCH = 2048
_MOST_REMEMBERED = 1 << 20
_MOST_BARREN_BATCHES = 8
_MOST_UNCODED = 1 << 17


def vectors(operation: Operation, wanted: int | None, seed: int) -> Iterator[Codes]:
    """Batches of rows: what a device is given, and then its expected outputs.

    A result with no code has no row. No row is repeated until new ones have run out.
    """
    random = generator_for(seed, *operation.settings().values())
    listed, more = _listed(operation, seed, random)
    if wanted is not None and wanted < len(listed) * (1 + operation.stochastic):
        listed = random.permutation(listed)
    if wanted is not None and more and operation.op != "convert":
        listed = listed[: wanted // 8]  # special values must not crowd out the rest
    step = min(max(wanted or _BATCH, 64), _BATCH)
    batches: Iterator[Codes] = (listed[i : i + step] for i in range(0, len(listed), step))
    if more:
        batches = _without_repeats(chain(batches, drawn(operation, step, random)))
    elif wanted:
        batches = chain(batches, _again(operation, listed, random))
    left = wanted or (len(listed) + more if more else math.inf)
    for rows in _answered(operation, batches, random):
        yield rows[: int(min(left, len(rows)))]
        if (left := left - len(rows)) <= 0:
            return


def _listed(operation: Operation, seed: int, random: np.random.Generator) -> tuple[Codes, int]:
    """The operands that come first, and how many rows follow them by default."""
    fmt, formats = operation.format, operation.operand_formats.values()
    if isinstance(fmt, Scaled):
        return _blocks(operation, fmt, seed), 0
    # Finding a row's noise takes a rounding for each random bit.
    if sum(each.bits for each in formats) <= _EVERY_INPUT_BITS - 4 * operation.stochastic:
        return every_input(operation), 0
    if operation.op == "dot":
        more = min(max(160_000 // operation.length, 2_000), 20_000)
        if operation.scale_formats:  # its drawn rows have the special values
            return np.empty((0, len(formats)), np.uint64), more
        return special_rows(operation, random), more // (1 + 3 * bool(operation.noises))
    if operation.op == "convert":
        return boundaries(operation, seed, random), 5_000 if operation.stochastic else 20_000
    listed = special_rows(operation, random)
    return listed, (10_000 if operation.stochastic else 30_000) - len(listed)


def _blocks(operation: Operation, fmt: Scaled, seed: int) -> Codes:
    found = hard_blocks(fmt, operation.operand_formats["x0"], operation.length, seed)
    values = np.column_stack(found)[:, : len(operation.operands)]
    return encoded(operation, values, generator_for(seed, fmt, "NaNs"))


def _again(operation: Operation, listed: Codes, random: np.random.Generator) -> Iterator[Codes]:
    """Fresh blocks, or else every input once more."""
    while True:
        if isinstance(operation.format, Scaled):
            yield _blocks(operation, operation.format, int(random.integers(2**63)))
        else:
            yield random.permutation(listed)


def _without_repeats(batches: Iterator[Codes]) -> Iterator[Codes]:
    seen: set[int] = set()
    barren = 0
    for rows in batches:
        # Hashes take less room than rows, and those of integers are the same in each run.
        places = {hash(tuple(row)): index for index, row in enumerate(rows.tolist())}
        fresh = sorted(index for key, index in places.items() if key not in seen)
        seen.update(places)
        barren = 0 if fresh else barren + 1
        if barren > _MOST_BARREN_BATCHES or len(seen) > _MOST_REMEMBERED:
            seen.clear()
        if fresh:
            yield rows[fresh]


def _answered(
    operation: Operation, batches: Iterator[Codes], random: np.random.Generator
) -> Iterator[Codes]:
    uncoded = 0
    for operands in batches:
        given = with_noise(operation, operands, random)
        codes, defined = expected(operation, given)
        uncoded = 0 if defined[:, 0].any() else uncoded + len(given)
        if uncoded > _MOST_UNCODED:
            return
        yield np.hstack([given, codes])[defined[:, 0]]
