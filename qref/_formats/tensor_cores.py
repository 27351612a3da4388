"""The tensor cores of NVIDIA's GPUs, after the measurements of Khattak and Mikaitis."""

from dataclasses import dataclass
from typing import Any

from .._core.checks import check_choice
from .accumulators import Accumulator, TensorCore, input_pair
from .names import display_name

# For each kind of input: the products in a block, and the fraction bits that alignment keeps.
_AMPERE = {"float16": (8, 24), "bfloat16": (8, 24), "tf32": (4, 24)}
_HOPPER = {"float16": (16, 25), "bfloat16": (16, 25), "tf32": (8, 25)}
GPUS = {
    "v100": {"float16": (4, 23)},
    "a100": _AMPERE,
    "a2": _AMPERE,
    "ada": _AMPERE | {"fp8": (16, 13)},
    "l40s": _AMPERE | {"fp8": (16, 13)},
    "h100": _HOPPER | {"fp8": (32, 13)},
    "h200": _HOPPER | {"fp8": (32, 13)},
    "b200": _HOPPER | {"fp8": (32, 25)},
}
_KINDS = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "tf32": "tf32",
    "e4m3": "fp8",
    "e5m2": "fp8",
}


@dataclass(frozen=True)
class AnyInputs:
    """A GPU's tensor core, whose input formats each product will give."""

    gpu: str
    output: str
    promote: int | None

    def _taking(self, inputs: Any) -> Any:
        return tensor_core(self.gpu, inputs, self.output, promote=self.promote)

    def __repr__(self) -> str:
        return f"tensor_core({self.gpu!r}, None, {self.output!r}, promote={self.promote})"


AnyAccumulator = Accumulator | TensorCore | AnyInputs


def tensor_core(
    gpu: str, inputs: Any = None, output: Any = "float32", *, promote: int | None = None
) -> Any:
    """The `TensorCore` of a GPU: v100, a100, a2, ada, l40s, h100, h200 or b200.

    `inputs` is a format or a pair. Without it, the formats come from the casts of a `Policy`, or
    from 16-bit operands' dtypes. `output` is float32 or float16.
    """
    gpu = check_choice("GPU", gpu.lower() if isinstance(gpu, str) else gpu, GPUS)
    output = display_name(TensorCore(None, 1, 1, output, promote=promote).output)
    check_choice("tensor core output", output, ("float32", "float16"))
    pair = input_pair(inputs)
    if pair is None:
        return AnyInputs(gpu, output, promote)
    names = list(dict.fromkeys(map(display_name, pair)))
    kinds = {_KINDS.get(name, "") for name in names}
    kind = kinds.pop()
    if kinds or kind not in GPUS[gpu]:
        taken = [name for name, kind in _KINDS.items() if kind in GPUS[gpu]]
        raise ValueError(
            f"the {gpu} does not multiply {' by '.join(names)}. It takes {', '.join(taken)}, "
            "and only the FP8 formats mix"
        )
    block, fraction_bits = GPUS[gpu][kind]
    if output == "float16":
        if kind not in ("float16", "fp8"):
            raise ValueError(f"no tensor core sums {kind} in float16")
        return TensorCore(pair, block, fraction_bits, output, "nearest_even", promote=promote)
    kept = min(fraction_bits, 23)
    return TensorCore(pair, block, fraction_bits, output_fraction_bits=kept, promote=promote)


def check_accumulator(accumulator: object) -> Any:
    if not isinstance(accumulator, AnyAccumulator):
        raise TypeError(
            f"the accumulator must be an Accumulator or a tensor core, got {accumulator!r}. "
            "For a bare format, write Accumulator(format)"
        )
    return accumulator


def with_inputs(accumulator: object, dtype_names: tuple[str, str]) -> Accumulator | TensorCore:
    """A tensor core with no input formats takes those of 16-bit operands."""
    summing = check_accumulator(accumulator)
    if isinstance(summing, Accumulator) or getattr(summing, "inputs", None):
        return summing
    if not set(dtype_names) <= {"float16", "bfloat16"}:
        raise ValueError("this tensor core needs `inputs`, since the operands are not 16-bit")
    return summing._taking(dtype_names)
