"""Which matrix units a run checks, and on how many dot products."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

import qref
from qref import Format, MatrixUnit
from qref._formats import name_of, presets

from ..expected.intervals import Floats
from .inputs import generator_for
from .selection import Selection
from .suite import Case
from .units.dots import Dots
from .units.hard import hard_dots, ordinary_dots

# Rows of one block, for a unit that is checked thoroughly. Level 2 takes more.
_ROWS = 96
_LEVEL_2_TIMES = 8


class Hardware(NamedTuple):
    """The arguments of `tensor_core`. An oracle goes by these, and not by qref's unit."""

    gpu: str
    inputs: tuple[str, str]
    output: str
    instruction: str | None

    def unit(self, promote: int | None = None) -> MatrixUnit:
        return qref.tensor_core(*self[:3], instruction=self.instruction, promote=promote)


def hardware_for(fmt: Format, selection: Selection) -> list[Hardware]:
    """A unit is checked with the format of its first operand, or with mxfp4 if that has no name."""
    if not selection.covers("nearest_even", "standard"):
        return []
    return _by_format().get(fmt, [])


@cache
def _by_format() -> dict[Format, list[Hardware]]:
    found: dict[Format, list[Hardware]] = {}
    for hardware in map(Hardware._make, presets()):
        fmt = qref.get_format(hardware.inputs[0])
        found.setdefault(fmt if name_of(fmt) else qref.get_format("mxfp4"), []).append(hardware)
    return found


@lru_cache(maxsize=32)
def answered_dots(unit: MatrixUnit, seed: int, level: int) -> list[tuple[Dots, Floats]]:
    """Hard sums of one block and of several, and ordinary ones. Pairs of different formats, which
    differ little from the rest, get only a few of the first."""
    assert unit.inputs
    random, times = generator_for(seed, unit), _LEVEL_2_TIMES if level > 1 else 1
    if unit.inputs[0] != unit.inputs[1]:
        found = [hard_dots(unit, 16 * times, unit.block, random)]
    else:
        longer = 2 * unit.block + 3 if unit.block < 32 else unit.block + 19
        # These cost little, and have more rules than a `TensorCore`.
        times *= 4 if unit.block <= 16 and not isinstance(unit, qref.TensorCore) else 1
        found = [
            hard_dots(unit, _ROWS * times, unit.block, random),
            hard_dots(unit, 16 * times, longer, random),
            ordinary_dots(unit, 8 * times, longer, random),
        ]
    return [(dots, dots.by_qref()) for dots in found]


def unit_cases(fmt: Format, selection: Selection) -> Iterator[tuple[Case, Floats]]:
    units = {hardware.unit(): hardware for hardware in hardware_for(fmt, selection)}
    for unit, hardware in units.items():
        found = answered_dots(unit, selection.seed, selection.level)
        if hardware.inputs[0] == hardware.inputs[1]:
            found = [*found, *_around_the_unit(hardware, selection.seed)]
        for dots, answers in found:
            x = torch.from_numpy(dots.a).float()
            options: dict[str, Any] = {"accumulator": dots.unit, "dots": dots}
            yield Case(x, fmt, "nearest_even", "standard", x.dtype, via="dots", **options), answers


def _around_the_unit(hardware: Hardware, seed: int) -> Iterator[tuple[Dots, Floats]]:
    """What software adds, and no oracle has: promotion, and tensor scales."""
    unit = hardware.unit()
    promote = 32 if unit.is_block_scaled else unit.block + 1
    random = generator_for(seed, unit, "promoted")
    found = [ordinary_dots(hardware.unit(promote), 8, promote + 5, random)]
    if hardware.inputs[0] == "nvfp4":
        x, y = random.uniform(2.0**-12, 2.0**-8, 2).astype("float32").tolist()
        found += [
            replace(hard_dots(unit, 16, 64, random), tensor_scales=pair)
            for pair in ((x, y), (0.25, 4.0))
        ]
    for dots in found:
        yield dots, dots.by_qref()
