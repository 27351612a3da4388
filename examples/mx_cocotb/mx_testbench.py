"""A cocotb testbench for mxfp4_quantizer.v. Its scoreboard is qref, which needs no torch."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, FallingEdge, RisingEdge
from numpy.typing import NDArray

import qref

LANES = 32
LONGEST_LATENCY = 8  # in clocks
NAN_SCALE = 0xFF

Block = NDArray[np.int64]  # bfloat16 codes


def blocks(random: np.random.Generator) -> Iterator[Block]:
    """Each exponent of amax, with amax in each lane in turn, and then the special blocks."""
    values = np.array([value for value in qref.get_format("e2m1").values() if value >= 0])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    # The lowest exponents come several times, since the scale stops there and inputs are subnormal.
    for count, exponent in enumerate([*range(255), *[0, 1, 2, 3] * 4]):
        # The element's values and ties under this block's scale, and the inputs beside them.
        scale = 2.0 ** (max(exponent - 2, 0) - 127)
        block = qref.encode(random.choice(points, LANES) * scale, "bfloat16").astype(np.int64)
        block += random.integers(-1, 2, LANES)
        block[random.integers(LANES)] = random.integers((exponent << 7) + 1)
        if count % 2:  # amax is then alone in its binade, so that a lane left out of it shows
            block[block >> 7 >= exponent] = 0
        block = np.clip(block, 0, exponent << 7 | 0x7F)
        block[count // 2 % LANES] = exponent << 7 | random.integers(0x80)
        yield block
    yield np.zeros(LANES, np.int64)
    for special in (0x7F80, 0x7F81, 0x7FC0):  # infinity and two NaNs
        yield random.permutation([special, *random.integers(0x7F80, size=LANES - 1)])


def as_bus(block: Block) -> int:
    return int.from_bytes(block.astype("<u2").tobytes(), "little")


def check(block: Block, scale: int, bus: int) -> None:
    expected = qref.pack(qref.decode(block, "bfloat16"), "mxfp4")
    assert expected.scales is not None
    inputs = " ".join(f"{code:04x}" for code in block)
    assert scale == expected.scales[0], f"scale {scale}, not {expected.scales[0]}, for {inputs}"
    if scale == NAN_SCALE:  # the specification leaves this block's elements open
        return
    for lane, right in enumerate(expected.codes):
        code = bus >> 4 * lane & 0xF
        assert code == right, f"lane {lane} has code {code:x}, not {right:x}, for {inputs}"


async def scoreboard(dut: Any, waiting: deque[Block]) -> None:
    """Checks each answer against the oldest block that has none. An X or a Z raises an error."""
    while True:
        await FallingEdge(dut.clk)
        if int(dut.out_valid.value):
            assert waiting, "an answer came with no block to answer"
            check(waiting.popleft(), int(dut.out_scale.value), int(dut.out_codes.value))


@cocotb.test()
async def every_block_equals_qref(dut: Any) -> None:
    random = np.random.default_rng(cocotb.RANDOM_SEED)
    Clock(dut.clk, 10, "ns").start(start_high=False)
    dut.reset.value, dut.in_valid.value = 1, 0
    await ClockCycles(dut.clk, 2)
    dut.reset.value = 0

    waiting: deque[Block] = deque()
    cocotb.start_soon(scoreboard(dut, waiting))
    # Shuffled blocks and junk between them show any state that leaks from one to the next.
    stimuli = random.permutation(list(blocks(random)))
    for block in stimuli | random.integers(2, size=stimuli.shape) << 15:
        while random.random() < 0.2:
            dut.in_valid.value = 0
            dut.in_values.value = as_bus(random.integers(1 << 16, size=LANES))
            await RisingEdge(dut.clk)
        dut.in_valid.value, dut.in_values.value = 1, as_bus(block)
        waiting.append(block)
        await RisingEdge(dut.clk)
    dut.in_valid.value = 0
    await ClockCycles(dut.clk, LONGEST_LATENCY)
    assert not waiting, f"{len(waiting)} blocks got no answer"
    cocotb.log.info("%d blocks equal qref's", len(stimuli))
