"""Finds a matrix unit by its hardware's name, and an accumulator by its text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from .._core.checks import check_choice, quote
from .._core.text import parse_call
from .accumulators import Accumulator, checked_length
from .units.aligned import TensorCore
from .units.base import MatrixUnit, format_pair
from .units.presets import GPUS, find_preset, modes_of, output_name, preset_text


@dataclass(frozen=True)
class AnyInputs:
    """A GPU's tensor core, whose input formats each product will give."""

    gpu: str
    output: str
    promote: int | None
    instruction: str | None = None  # a pickle from version 0.1.0 has none

    def _taking(self, inputs: Any) -> Any:
        return tensor_core(
            self.gpu, inputs, self.output, promote=self.promote, instruction=self.instruction
        )

    def __str__(self) -> str:
        return preset_text(self.gpu, None, self.output, self.promote, self.instruction)

    def __repr__(self) -> str:
        more = "" if self.instruction is None else f", instruction={self.instruction!r}"
        return f"tensor_core({self.gpu!r}, None, {self.output!r}, promote={self.promote}{more})"


AnyAccumulator = Accumulator | MatrixUnit | AnyInputs


def tensor_core(
    gpu: str,
    inputs: Any = None,
    output: Any = "float32",
    *,
    promote: int | None = None,
    instruction: str | None = None,
) -> Any:
    """The `MatrixUnit` of a piece of hardware.

    Args:
        gpu: NVIDIA's v100, a100, a2, ada, l40s, h100, h200 or b200, AMD's mi100, mi250 or mi300,
            or avx512_bf16.
        inputs: a format or a pair. Without it, the formats come from the casts of a `Policy`, from
            packed operands, or from 16-bit operands' dtypes.
        output: float32 or float16.
        promote: each run of that many products is summed from zero, and added to a float32 total.
        instruction: "mma.sync", for FP8 on the h100, h200 and b200. By default they sum as their
            `wgmma` and `tcgen05.mma` do.
    """
    gpu = check_choice("GPU", gpu.lower() if isinstance(gpu, str) else gpu, GPUS)
    output, promote = output_name(output), checked_length("promote", promote)
    if inputs is None:
        modes_of(gpu, output, instruction)
        return AnyInputs(gpu, output, promote, instruction)
    pair = format_pair(inputs)
    return find_preset(gpu, pair, output, instruction).make(pair, output, promote)


def check_accumulator(accumulator: object) -> Any:
    if not isinstance(accumulator, AnyAccumulator):
        hint = ", and for an accumulator's text, get_accumulator(text)"
        raise TypeError(
            f"the accumulator must be an Accumulator or a tensor core, got {accumulator!r}. "
            f"For a bare format, write Accumulator(format){hint * isinstance(accumulator, str)}"
        )
    return accumulator


def _reading_words(make: Callable[..., Any]) -> Callable[..., Any]:
    """In format text "none" is a word and "nan" a number. Here they are None and a rule."""

    def meant(x: Any) -> Any:
        return None if x == "none" else "nan" if isinstance(x, float) and math.isnan(x) else x

    @wraps(make, updated=())
    def read(*arguments: Any, **keywords: Any) -> Any:
        return make(*map(meant, arguments), **{name: meant(x) for name, x in keywords.items()})

    return read


_CALLS = {
    "accumulator": _reading_words(Accumulator),
    "tensorcore": _reading_words(TensorCore),
    "tensor_core": _reading_words(tensor_core),
}


def get_accumulator(spec: Any) -> Any:
    """The accumulator or matrix unit that text describes. `get_accumulator(str(x)) == x`.

    Text is a call as in Python with no need for quotes, such as "tensor_core(h100,e4m3)" or
    "accumulator(float16,chunk=64)", or a bare format. It is parsed, never evaluated.
    """
    if not isinstance(spec, str):
        return check_accumulator(spec)
    if spec.partition("(")[0].strip().lower() not in _CALLS:
        try:
            return Accumulator(spec)
        except ValueError as error:
            raise ValueError(
                "an accumulator is a format, or text such as 'accumulator(float32,toward_zero)' "
                f"or 'tensor_core(h100,e4m3)': {error}"
            ) from None
    try:
        return parse_call(spec, _CALLS)
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad accumulator {quote(spec)}: {error}") from None
