"""The register of hardware, and the base of the models that have no free parameters."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, NamedTuple

from ..._core.checks import check_choice
from ..._core.text import get_format
from ..._families.floating import Float
from ..accumulators import checked_length
from ..names import display_name, format_text
from .base import Input, MatrixUnit, format_pair, within_float32

FP8 = ("e4m3", "e5m2")


class Preset(NamedTuple):
    """One mode of a unit. Any of `formats` multiplies any other."""

    formats: tuple[str, ...]
    make: Callable[..., MatrixUnit]  # of the inputs, the output and `promote`
    outputs: tuple[str, ...] = ("float32",)
    instruction: str | None = None

    def takes(self, pair: tuple[Any, Any]) -> bool:
        return set(pair) <= set(map(get_format, self.formats))


GPUS: dict[str, list[Preset]] = {}


def add_preset(gpus: tuple[str, ...], preset: Preset) -> None:
    for gpu in gpus:
        GPUS.setdefault(gpu, []).append(preset)


def presets() -> Iterator[tuple[str, tuple[str, str], str, str | None]]:
    """Every gpu, inputs, output and instruction that go together."""
    yield from dict.fromkeys(
        (gpu, (a, b), output, mode.instruction)
        for gpu, modes in GPUS.items()
        for mode in modes
        for a, b, output in product(mode.formats, mode.formats, mode.outputs)
    )


def modes_of(gpu: str, output: str, instruction: str | None) -> list[Preset]:
    """Those of the instruction, if any of them has the output."""
    if instruction in ("wgmma", "tcgen05.mma"):
        raise ValueError(
            f"instruction={instruction!r} is the default on the GPUs that have it. Leave it out"
        )
    if instruction is not None:
        known = {mode.instruction for modes in GPUS.values() for mode in modes}
        check_choice("instruction", instruction, sorted(filter(None, known)))
    modes = [mode for mode in GPUS[gpu] if mode.instruction == instruction]
    if not modes:
        raise ValueError(
            f"instruction={instruction!r} selects no other model on the {gpu}. Leave it out"
        )
    if not any(output in mode.outputs for mode in modes):
        raise ValueError(f"the {gpu} does not sum in {output}")
    return modes


def find_preset(gpu: str, pair: tuple[Any, Any], output: str, instruction: str | None) -> Preset:
    """Where two modes take the pair, the one made for fewer formats."""
    modes = modes_of(gpu, output, instruction)
    names = " by ".join(dict.fromkeys(map(display_name, pair)))
    found = sorted((mode for mode in modes if mode.takes(pair)), key=lambda m: len(m.formats))
    if found and output in found[0].outputs:
        return found[0]
    if found:
        raise ValueError(f"no tensor core sums {names} in {output}")
    if any(mode.takes(pair) for mode in GPUS[gpu]):
        raise ValueError(
            f"instruction={instruction!r} selects no other model for {names}. Leave it out"
        )
    taken = dict.fromkeys(name for mode in modes for name in mode.formats)
    groups = [mode.formats for mode in modes if len(mode.formats) > 1]
    by = "" if instruction is None else f" with {instruction}"
    mixing = "the FP8 formats mix"
    if len(groups) > 1:
        mixing = "these mix: " + "; ".join(", ".join(group) for group in groups)
    raise ValueError(
        f"the {gpu} does not multiply {names}{by}. It takes {', '.join(taken)}"
        + (f", and only {mixing}" if groups else "")
    )


def output_name(output: Any) -> str:
    name = display_name(within_float32("output", output))
    return check_choice("tensor core output", name, ("float32", "float16"))


def preset_text(
    gpu: str, inputs: Any, output: str, promote: int | None, instruction: str | None
) -> str:
    parts = [gpu]
    if inputs is not None:
        a, b = map(format_text, inputs)
        parts.append(a if a == b else f"({a},{b})")
    options = {"output": output, "promote": promote, "instruction": instruction}
    parts += [f"{name}={x}" for name, x in options.items() if x not in (None, "float32")]
    return f"tensor_core({','.join(parts)})"


@dataclass(frozen=True, init=False, repr=False)
class PresetUnit(MatrixUnit):
    """A model of one piece of hardware, whose text is the call of `tensor_core` that makes it."""

    inputs: tuple[Input, Input]
    output: Float
    promote: int | None

    _gpu: ClassVar[str]
    _instruction: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, init=False, repr=False)(cls)  # or its constants could be assigned

    def __init__(self, inputs: Any, output: Any = "float32", promote: int | None = None) -> None:
        pair, output = format_pair(inputs), output_name(output)
        if find_preset(self._gpu, pair, output, self._instruction).make is not type(self):
            names = " by ".join(map(display_name, pair))
            raise ValueError(f"{names} is for another unit of the {self._gpu}")
        vars(self).update(
            inputs=pair, output=get_format(output), promote=checked_length("promote", promote)
        )
        self._check_promote()

    def _taking(self, inputs: Any) -> MatrixUnit:
        pair, output = format_pair(inputs), display_name(self.output)
        preset = find_preset(self._gpu, pair, output, self._instruction)
        return preset.make(pair, output, self.promote)

    def __reduce__(self) -> tuple[Any, ...]:
        # By the public function, so that private classes can move.
        return importlib.import_module("qref").get_accumulator, (str(self),)

    def __repr__(self) -> str:
        output = display_name(self.output)
        return preset_text(self._gpu, self.inputs, output, self.promote, self._instruction)
