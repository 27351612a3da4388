"""A checked rounding, bound to a backend and a device. Each backend has a subclass."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qref._formats import STOCHASTIC_MODES, Scaled

from .._plan.arithmetic.constants import Arithmetic
from .._plan.dtypes import FLOAT64, DType, kernel_dtype, signed_dtype
from .._plan.geometry import block_lengths
from .._plan.plan import Plan
from .._plan.rounding import Options
from .._plan.scaling import Rule
from .._plan.summing import Matrices, Summing

Dense = Tensor | NDArray[Any]


class Extras(NamedTuple):
    """The operands beside the input and the output."""

    key: int | Tensor = 0
    offset: int = 0
    noise: Dense | None = None
    axis: int = -1
    # A device may have no float64, so scales may come as the working dtype's bits, in integers.
    # If one of these two is a Python number, the other is no tensor.
    scale: Tensor | float | None = None
    zero_point: Tensor | float | None = None
    block_scales: Tensor | None = None  # gets a `Kept`'s arrays, end to end
    block: int | None = None  # how many elements along `axis` share a given scale
    tensor_scale: Tensor | float | None = None  # given: one number


NO_EXTRAS = Extras()


class Kept(NamedTuple):
    """What a kernel tells of the blocks, in row-major order, as the bits of float64s."""

    amax: Tensor
    scales: Tensor
    tensor_scale: Tensor
    zero_points: Tensor  # empty under a rule that has none


def kept_arrays(block_scales: Tensor, grid: Sequence[int]) -> Kept:
    count = math.prod(grid)
    amax, scales = block_scales[: 2 * count].view(2, *grid)
    return Kept(amax, scales, block_scales[2 * count], block_scales[2 * count + 1 :])


class Call(ABC):
    """Its methods trust their arguments, which the callers have checked."""

    def __init__(self, options: Options, plan: Plan, backend: str, device: torch.device) -> None:
        self.options, self.plan, self.backend, self.device = options, plan, backend, device
        self.stochastic = options.rounding in STOCHASTIC_MODES
        self.elementwise = plan.scaling.rule == Rule.none
        # Any other block fits the last axis of every tensor.
        self.tiled = isinstance(options.fmt, Scaled) and isinstance(options.fmt.block, tuple)
        self._typecode = "d" if plan.working == FLOAT64 else "f"
        self.load()

    @abstractmethod
    def load(self) -> None:
        """Hands the plan to the backend."""

    @abstractmethod
    def run(self, x: Dense, out: Dense, extras: Extras, fresh: bool) -> bool | Tensor:
        """Whether every value had a code, and every code a value. `fresh`: `out` is just allocated.

        Taking the truth of a tensor waits for its device, so do that only when asked to check.
        """

    @abstractmethod
    def words_at(self, indices: Tensor, key: int | Tensor) -> Tensor:
        """The random word of each listed element of a key's stream."""

    @abstractmethod
    def pack_bits(self, codes: Tensor, bits: int, stream: Tensor) -> None:
        """Writes contiguous codes to a dense stream of bytes, lowest bit first."""

    @abstractmethod
    def unpack_bits(self, stream: Tensor, bits: int, codes: Tensor) -> None: ...

    @abstractmethod
    def matmul(self, summing: Summing, matrices: Matrices) -> None:
        """Adds each element's products to its total. Only the call's backend and device count."""

    @abstractmethod
    def compute(
        self,
        how: Arithmetic,
        operands: list[Tensor],
        out: Tensor,
        extras: Extras,
        narrow: "Call | None",
        /,
    ) -> bool | Tensor:
        """Fills a new `out`, which is not empty, and tells whether no result was refused. This call
        rounds float64s, and `narrow` is its like for float32s, where those serve."""

    def on_device(self, operands: list[Tensor]) -> list[tuple[Tensor, DType]]:
        """Each with its dtype. A float64 from the host comes as bits, which any device can hold."""
        found = []
        for x in operands:
            x, dtype = x.detach(), kernel_dtype("an operand", x.dtype)
            if x.device != self.device:
                bits = x.view(signed_dtype(x.itemsize))
                bits = self._filled(int(bits), bits.dtype)
                x = bits if dtype == FLOAT64 else bits.view(x.dtype)
            found.append((x, dtype))
        return found

    def pack_blocks(
        self, x: Tensor, length: int, scale_codes: NDArray[np.uint8], parts: tuple[Tensor, ...]
    ) -> bool:
        """Tries to fill in a `Packed`'s data, scales and any tensor scale in one pass over a
        contiguous run of whole blocks. csrc/cpu/packing.h says when that can be done."""
        return False

    def round(
        self, x: Tensor, dtype: torch.dtype, extras: Extras, out: Tensor | None = None
    ) -> Tensor:
        result = torch.empty_like(x, dtype=dtype) if out is None else out
        self.run(x, result, extras, out is None)
        return result

    def given_scales(self, extras: Extras, to_bits: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Any given scale and zero point, as the working dtype's bits in one dense shape."""
        scale, zero_point = extras.scale, extras.zero_point
        if scale is None:
            return []
        if not isinstance(scale, Tensor):
            numbers = self.given_numbers(scale, zero_point)
            bits = np.frombuffer(numbers, f"i{numbers.itemsize}").tolist()
            return [self._filled(each, signed_dtype(numbers.itemsize)) for each in bits]
        arrays = [to_bits(scale) if scale.is_floating_point() else scale]
        if isinstance(zero_point, Tensor):
            arrays.append(to_bits(zero_point))
        arrays = [a if a.device == self.device else self._filled(int(a), a.dtype) for a in arrays]
        if len(arrays) > 1:
            arrays = torch.broadcast_tensors(*arrays)
        return [each.contiguous() for each in arrays]

    def given_numbers(self, scale: float, zero_point: object) -> "array[float]":
        """A scale that is a number, and any zero point after it, in the working dtype."""
        numbers: Any = (scale,) if zero_point is None else (scale, zero_point)
        return array(self._typecode, numbers)

    def lengths(
        self, shape: Sequence[int], axis: int, given: Sequence[int] | None, block: int | None
    ) -> list[int]:
        """How many elements share a scale along each dimension. `given` is the scales' shape."""
        lengths = block_lengths(self.options.fmt, shape, axis, given)
        if block is not None and shape and lengths[axis] < shape[axis]:
            lengths[axis] = block
        return lengths

    def _filled(self, bits: int, dtype: torch.dtype) -> Tensor:
        # A number from the host goes as a kernel's argument. Copying it would wait for the device.
        return torch.full((), bits, dtype=dtype, device=self.device)
