"""The random bits that a stochastic device is given."""

import numpy as np

from qref import Scaled

from ..answers import expected
from ..codes import Codes
from ..operation import Operation


def with_noise(operation: Operation, operands: Codes, random: np.random.Generator) -> Codes:
    """A row that can go either way is given twice: with the last R that rounds down, and with the
    first that rounds up. An accumulator's noise is drawn, since each sum depends on the last."""
    top, shape = (1 << operation.random_bits) - 1, (len(operands), len(operation.noises))
    drawn = random.integers(0, top, shape, np.uint64, endpoint=True)
    if operation.accumulator is not None or not operation.stochastic:
        return np.hstack([operands, drawn])
    is_block = isinstance(operation.format, Scaled)

    def results(rows: Codes, noise: Codes) -> Codes:
        codes = expected(operation, np.hstack([rows, noise])).codes
        return codes[:, -operation.length :] if is_block else codes[:, :1]

    low, high = np.zeros(shape, np.uint64), np.full(shape, top, np.uint64)
    down = results(operands, low)
    either = (down != results(operands, high)).any(1)
    rows, down, low, high = operands[either], down[either], low[either], high[either]
    for _ in range(operation.random_bits):
        middle = (low + high) // 2
        stays = results(rows, middle) == down
        low, high = np.where(stays, middle, low), np.where(stays, high, middle)
    if is_block:  # its elements go different ways, so that a lane with another's noise shows
        swapped = random.random(low.shape) < 0.5
        low, high = np.where(swapped, high, low), np.where(swapped, low, high)
    noise = np.stack([drawn, drawn], 1)
    noise[either] = np.stack([low, high], 1)
    kept = np.column_stack([np.ones_like(either), either])
    return np.hstack([np.repeat(operands, 1 + either, 0), noise[kept]])
