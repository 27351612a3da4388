"""mmasim, a bit-accurate model of NVIDIA's and AMD's matrix instructions.

Its classes for instructions compile C++ at import. So its arithmetic is called directly, with the
parameters that those classes give it, and a test holds the two together.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from mmasim.arithmetic import fdpa, ftz_mul_add

import qref
from qref import Format, Scaled
from qref._formats import display_name

from ...cases.selection import Selection
from ...cases.suite import Suite
from ...cases.unit_cases import Hardware, hardware_for
from ...cases.units.dots import Dots
from ...expected.results import Comparison
from .common import compare_dots, padded

_DTYPES = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
    "float8_e4m3fnuz": torch.float8_e4m3fnuz,
    "float8_e5m2fnuz": torch.float8_e5m2fnuz,
}


class _Generation(NamedTuple):
    block_bytes: int
    fraction_bits: int
    fp8_fraction_bits: int
    float32_floor: int
    float16_floor: int


_NVIDIA = {
    "v100": _Generation(8, 23, 0, -131, -19),
    **dict.fromkeys(("a100", "a2", "ada", "l40s"), _Generation(16, 24, 13, -132, -20)),
    **dict.fromkeys(("h100", "h200"), _Generation(32, 25, 13, -133, -21)),
    "b200": _Generation(32, 25, 25, -133, -21),
}


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    seen = set()
    for hardware in hardware_for(suite.fmt, selection):
        if (model := model_of(hardware)) is None:
            continue
        if (key := (hardware.unit(), str(vars(model)))) not in seen:
            seen.add(key)
            yield from compare_dots(suite.fmt, selection, hardware, partial(ask, hardware, model))


def model_of(hardware: Hardware) -> Any:
    """None for hardware that it lacks. For `mma.sync`, the float16 core that FP8 runs on."""
    if hardware.instruction == "mma.sync":
        return model_of(hardware._replace(inputs=("float16", "float16"), instruction=None))
    a, b = map(qref.get_format, hardware.inputs)
    size = 1 if a.bits <= 8 else 2 if a.bits == 16 else 4
    match hardware.gpu:
        case "mi100":
            return fdpa.MMA_E_FDPA(4 if hardware.inputs[0] == "float16" else 2)
        case "mi250":
            return ftz_mul_add.MMA_FTZ_MUL_ADD(4)
        case "mi300":
            kind = fdpa.MMA_GTR_FDPA if size == 1 else fdpa.MMA_TR_FDPA
            return kind(24, 31, "RNE-FP32", 16 // size)
        case gpu if gpu not in _NVIDIA:
            return None
    if isinstance(a, Scaled) and isinstance(b, Scaled):
        if a.bits == b.bits == 4:
            return fdpa.MMA_GST_FDPA(16, 35, "RZ-FP32", 64, -139)
        return fdpa.MMA_ST_FDPA(25, "RZ-FP32", 32, -133, *map(display_name, (a.element, b.element)))
    generation = _NVIDIA[hardware.gpu]
    bits = generation.fp8_fraction_bits if size == 1 else generation.fraction_bits
    rounding, floor = "RZ-E8M13" if bits == 13 else "RZ-FP32", generation.float32_floor
    if hardware.output == "float16":
        rounding, floor = "RNE-FP16", generation.float16_floor
    return fdpa.MMA_T_FDPA(bits, rounding, generation.block_bytes // size, floor, *hardware.inputs)


def ask(hardware: Hardware, model: Any, dots: Dots) -> torch.Tensor:
    c = torch.from_numpy(dots.c).to(_DTYPES[hardware.output])
    if hardware.instruction == "mma.sync":
        return _interleaved(model, dots, c)
    block = getattr(model, "L_max", None) or model.P
    a, b = padded(dots.a, block), padded(dots.b, block)
    formats: list[Any] = list(map(qref.get_format, hardware.inputs))
    if dots.scales is None:
        return model.dpa(held(a, formats[0]), held(b, formats[1]), c)
    share = block // formats[0].block
    alpha, beta = (held(padded(x, share, 1.0), formats[0].scale) for x in dots.scales)
    if not isinstance(model, fdpa.MMA_GST_FDPA):  # which takes FP4 as plain numbers too
        a, b = held(a, formats[0].element), held(b, formats[1].element)
    parts = a.split(block, 1), b.split(block, 1), alpha.split(share, 1), beta.split(share, 1)
    for x, y, *scales in zip(*parts, strict=True):
        c = model.dpa(x.contiguous(), y.contiguous(), c, *scales)
    return c


def _interleaved(core: Any, dots: Dots, c: torch.Tensor) -> torch.Tensor:
    """mmasim has no such model, so only the float16 core in it is mmasim's."""
    order = torch.arange(32).view(8, 2, 2).transpose(0, 1).flatten()
    for a, b in zip(*(padded(x, 32).half().split(32, 1) for x in (dots.a, dots.b)), strict=True):
        c = c + core.dpa(a[:, order], b[:, order], torch.zeros_like(c))
    return c


def held(x: torch.Tensor, fmt: Format) -> torch.Tensor:
    """In torch's dtype. FP6 and FP4 take a byte each, with the sign at bit 5."""
    if fmt.bits >= 8:
        return x.to(_DTYPES[display_name(fmt)])
    magnitudes = torch.tensor([value for value in fmt.values() if value >= 0])
    codes = torch.searchsorted(magnitudes, x.abs()) << (6 - fmt.bits)
    return (codes | x.signbit().long() << 5).to(torch.uint8)
