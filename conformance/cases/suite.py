"""One format's inputs, with qref's answers for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from qref import Format
from qref._formats import STOCHASTIC_MODES

from ..expected.intervals import Floats
from ..expected.reference import Integers, Reference
from .inputs import brief_inputs, every_16_bit_input, full_inputs, generator_for
from .units.dots import Dots

Part = Literal["scales", "zero_points", "codes"]
Arithmetic = Literal["add", "sub", "mul", "div", "fma", "sqrt", "exp", "log", "tanh"]

ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "sqrt": 1, "exp": 1, "log": 1, "tanh": 1}


@dataclass(frozen=True)
class Case:
    """A call of the function `via`. "pack" unpacks again, and a `Part` is decoded from a pack."""

    x: torch.Tensor
    fmt: Format
    rounding: str
    overflow: str
    dtype: torch.dtype
    random_bits: int = 32
    noise: Integers | None = None
    seed: int | None = None
    offset: int = 0
    looked_up: bool = False  # its answers came from a `Reference`
    axis: int = -1
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    block: int | None = None
    tensor_scale: float | torch.Tensor | None = None
    via: Literal["quantize", "encode", "decode", "pack", "matmul", "dots"] | Part | Arithmetic = (
        "quantize"
    )
    # With these three, "matmul" is x @ b + c. Arithmetic has `b` and `c` as further operands.
    b: torch.Tensor | None = None
    c: torch.Tensor | None = None
    accumulator: Any = None
    dots: Dots | None = None  # all the operands of "dots"
    out: torch.Tensor | None = None  # memory that a backend may use again, for "quantize"

    def operands(self) -> list[torch.Tensor]:
        return [x for x in (self.x, self.b, self.c) if x is not None]

    def options(self) -> dict[str, Any]:
        """The keyword arguments that qref and qfast share."""
        if self.via == "matmul":
            return {name: getattr(self, name) for name in ("b", "c", "accumulator", "seed")}
        names = ["overflow", "random_bits", "seed", "offset"]
        names += [] if self.via in ARITY else ["scale", "zero_point"]
        names += [name for name in ("block", "tensor_scale") if getattr(self, name) is not None]
        noise = None if self.noise is None else torch.from_numpy(self.noise)
        return {name: getattr(self, name) for name in names} | {"noise": noise}


@dataclass(frozen=True)
class Inputs:
    """Inputs of one dtype."""

    x: torch.Tensor
    reference: Reference
    part: slice
    seed: int

    @property
    def values(self) -> Floats:
        return self.reference.x[self.part]

    @cached_property
    def _sides(self) -> NDArray[np.int8]:
        """Mixed within a call, so that a subject cannot pass by always going one way."""
        random = generator_for(self.seed, self.reference.fmt, "sides")
        return random.integers(0, 2, len(self.x), np.int8)

    def cases(
        self, rounding: str, overflow: str, bits: int = 32, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[Case, Floats]]:
        """Calls with their answers. A stochastic mode gets one on each side of every threshold."""
        fmt, dtype = self.reference.fmt, dtype or self.x.dtype
        noises: list[Integers | None] = [None]
        if rounding in STOCHASTIC_MODES:
            first_up = (1 << bits) - self.reference.chances(rounding, bits)[self.part]
            side = self._sides
            noises = [np.clip(first_up - below, 0, (1 << bits) - 1) for below in (side, 1 - side)]
        for noise in noises:
            answers = self.reference.results(self.part, rounding, overflow, dtype, bits, noise)
            yield (
                Case(self.x, fmt, rounding, overflow, dtype, bits, noise, looked_up=True),
                answers,
            )


class Suite:
    """A `thorough` suite has every float16 and bfloat16 input, and samples only above 16 bits.

    Any other samples about `codes` values of a format that has more.
    """

    def __init__(self, fmt: Format, seed: int, thorough: bool, codes: int = 2048) -> None:
        self.fmt, self.seed, self._thorough = fmt, seed, thorough
        self._codes = 1 << 16 if thorough else codes

    @cached_property
    def full(self) -> list[Inputs]:
        """Float32 first, then float64. Not for `wrap` and `ignore`, which `brief` serves."""
        extra = every_16_bit_input() if self._thorough else []
        cases = full_inputs(self.fmt, self.seed, self._codes)
        return self._with_reference([*cases, *extra], far=False)

    @cached_property
    def brief(self) -> list[Inputs]:
        return self._with_reference(brief_inputs(self.fmt, self.seed), far=True)

    def _with_reference(self, tensors: list[torch.Tensor], far: bool) -> list[Inputs]:
        reference = Reference(self.fmt, torch.cat([x.double() for x in tensors]).numpy(), far)
        ends = np.cumsum([len(x) for x in tensors]).tolist()
        return [
            Inputs(x, reference, slice(end - len(x), end), self.seed)
            for x, end in zip(tensors, ends, strict=True)
        ]
