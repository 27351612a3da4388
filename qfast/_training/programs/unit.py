"""The arithmetic unit of one block: its format, rounding options and accumulator."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from qfast._ops.matmul.product import matmul
from qfast._ops.quantize import quantize
from qfast._plan.dtypes import dtype_name, kernel_dtype
from qfast._plan.extent import extent_of
from qref._formats import (
    Accumulator,
    AnyAccumulator,
    Scaled,
    check_accumulator,
    display_name,
    get_accumulator,
)

from ..casts.cast import Cast, CastSpec, as_cast, is_stochastic

Operand = Tensor | float

WIDE = torch.float64  # it holds every value of every format


class Unit:
    def __init__(self, fmt: CastSpec, accumulator: AnyAccumulator | str | None) -> None:
        cast = as_cast("arithmetic", fmt)
        if cast is None:
            raise TypeError("arithmetic needs a format or a Cast, got None")
        if isinstance(cast.fmt, Scaled) or cast.scale is not None or cast.zero_point is not None:
            raise ValueError(
                f"arithmetic rounds each element alone, so it takes no scale and no block format, "
                f"got {cast!r}. Use an unscaled format, or simulate with ops=('elementwise', ...)"
            )
        self.cast: Cast = cast
        self.options: dict[str, Any] = {
            name: getattr(cast, name) for name in ("overflow", "random_bits", "generator")
        }
        if isinstance(accumulator, str):
            accumulator = get_accumulator(accumulator)
        self._given = None if accumulator is None else check_accumulator(accumulator)
        self._numbers: dict[str, float] = {}

    @cached_property
    def accumulator(self) -> AnyAccumulator:
        """Made on the first sum, since a format that cannot be one can do all the rest."""
        if self._given is not None:
            return self._given
        cast = self.cast
        try:
            return Accumulator(cast.fmt, cast.rounding, overflow=cast.overflow)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"arithmetic cannot sum in {display_name(cast.fmt)}: {error}. Give accumulator="
            ) from None

    @cached_property
    def _adder(self) -> AnyAccumulator:
        """The accumulator for terms that are not products, and so are not rounded as products."""
        how = self.accumulator
        if not isinstance(how, Accumulator):
            return how
        return replace(how, product=None)

    def fits_in(self, dtype: torch.dtype) -> bool:
        """Whether the dtype is sure to hold each result."""
        return dtype is WIDE or (self.cast.overflow != "ignore" and _holds(dtype, self.cast.fmt))

    def stored(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Values of the format, in a dtype that may not hold them."""
        return quantize(y, self.cast.fmt, overflow=self.cast.overflow, dtype=dtype)

    def too_narrow(self, dtype: torch.dtype) -> str:
        name = display_name(self.cast.fmt)
        return f"{dtype_name(dtype)}, which does not hold every value of {name}"

    def warn_of_loss(self, function: str, what: str, dtype: torch.dtype) -> str:
        """Returns the reason, for coverage."""
        problem = f"its {what} was rounded again, to {self.too_narrow(dtype)}"
        warnings.warn(f"{function}: {problem}. Use float64 tensors", stacklevel=1)
        return problem

    def check_number(self, function: str, value: float, dtype: torch.dtype) -> str:
        """Warns if torch will change a rounded number to fit the dtype, and returns the reason."""
        if dtype.itemsize == 1 or self.fits_in(dtype) or math.isnan(value):
            return ""
        if torch.tensor(value, dtype=WIDE, device="cpu").to(dtype).item() == value:
            return ""
        return self.warn_of_loss(function, "number", dtype)

    def round(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return quantize(x, self.cast.fmt, self.cast.rounding, dtype=dtype, **self.options)

    def number(self, value: float) -> float:
        """A Python number, rounded to the format."""
        value = _to_odd(value) if isinstance(value, int) else value
        key = value.hex()  # which tells -0 from 0
        if key in self._numbers:
            return self._numbers[key]
        generator = self.cast.generator
        x = torch.tensor(value, dtype=WIDE, device="cpu" if generator is None else generator.device)
        rounded = self.round(x, WIDE).item()
        if not is_stochastic(self.cast) and len(self._numbers) < 1024:
            self._numbers[key] = rounded
        return rounded

    def operand(self, x: Operand) -> Operand:
        """A tensor is taken as it is, and a number is rounded."""
        if not isinstance(x, Tensor):
            return self.number(x)
        return x if x.is_floating_point() else x.to(WIDE)

    def apply(
        self, operation: Callable[..., Any], dtype: torch.dtype, *operands: Operand
    ) -> Tensor:
        """One of qfast's correctly rounded operations, on operands that are taken as they are."""
        if not any(isinstance(x, Tensor) for x in operands):
            operands = (torch.tensor(operands[0], dtype=WIDE, device="cpu"), *operands[1:])
        return operation(*operands, self.cast.fmt, self.cast.rounding, dtype=dtype, **self.options)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b, in the accumulator's format."""
        return matmul(a, b, self.accumulator, generator=self.cast.generator, dtype=WIDE)

    def total(self, terms: Tensor) -> Tensor:
        """The sums along the last dimension, in the accumulator's format."""
        ones = terms.new_ones(terms.shape[-1])
        return matmul(terms, ones, self._adder, generator=self.cast.generator, dtype=WIDE)


@lru_cache(maxsize=256)
def _holds(dtype: torch.dtype, fmt: Any) -> bool:
    extent, kernel = extent_of(fmt), kernel_dtype("dtype", dtype)
    in_range = all(limit.scale <= kernel.bias for limit in extent.limits if limit.steps)
    return in_range and extent.precision <= kernel.man_bits + 1 and extent.quantum >= kernel.quantum


def _to_odd(value: int) -> float:
    """An integer as a float64 that rounds as the integer would, to any narrower format."""
    dropped = max(abs(value).bit_length() - 53, 0)
    kept = value >> dropped
    return float((kept | (kept << dropped != value)) << dropped)
