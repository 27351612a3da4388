"""A checked set of rounding options, applied to numbers and arrays alike."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact, exact
from .._formats import (
    STOCHASTIC_MODES,
    Format,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_seed,
    check_unscaled,
    get_format,
)
from .element import round_element
from .modes import Draw
from .philox import seeded_draws
from .store import store


class Keywords(TypedDict, total=False):
    """The keyword arguments that every rounding function shares with `quantize`."""

    overflow: str
    random_bits: int
    seed: int | None
    offset: int
    noise: Any


def as_array(x: Any) -> NDArray[Any]:
    """Lists become arrays of objects, since NumPy would round their large integers."""
    return np.asarray(x) if hasattr(x, "__array__") else np.array(x, dtype=object)


def unmasked(name: str, x: Any) -> NDArray[Any]:
    """For an operand whose elements affect one another's results."""
    if np.ma.is_masked(x):
        raise ValueError(f"{name} has masked values, which would count here. Use its filled(0)")
    return as_array(x)


def is_array(x: Any) -> bool:
    if isinstance(x, list | tuple | range):
        return True
    return hasattr(x, "__array__") and not isinstance(x, np.generic)


class Request:
    def __init__(
        self,
        fmt: Format | str,
        rounding: str,
        *,
        overflow: str = "standard",
        random_bits: int = 32,
        seed: int | None = None,
        offset: int = 0,
        noise: Any = None,
        scaled: bool = False,
    ) -> None:
        self.fmt = get_format(fmt)
        if not scaled:
            check_unscaled(self.fmt, "this function")
        self.rounding = check_rounding(rounding)
        self.overflow = check_overflow(overflow, self.fmt)
        self.random_bits = check_random_bits(random_bits)
        self.seed, self.offset = check_seed(seed, offset)
        self.noise = noise
        if seed is not None and noise is not None:
            raise ValueError("give at most one of seed and noise")
        if self.rounding in STOCHASTIC_MODES and seed is None and noise is None:
            raise ValueError(f"rounding={rounding!r} needs seed= or noise=: qref has no generator")

    def round(self, x: Exact, draw: Draw) -> Exact:
        """One rounding, from the exact number, and then the overflow rule."""
        return round_element(x, self.fmt, self.rounding, self.overflow, draw)

    def round_and_store(self, x: Exact, draw: Draw, dtype: str = "float64") -> float:
        return float(store(self.round(x, draw), self.fmt, self.overflow, dtype))

    def draws(self, shape: tuple[int, ...]) -> Iterable[Draw]:
        """Each element's draw, in row-major order."""
        bits = self.random_bits
        if self.seed is not None and self.rounding in STOCHASTIC_MODES:
            return (Draw(r, bits) for r in seeded_draws(self.seed, self.offset, bits))
        if self.noise is None:
            return repeat(Draw())
        noise = as_array(self.noise)
        if noise.shape != shape:
            raise ValueError(f"noise has shape {noise.shape}, but the input has shape {shape}")
        values = noise.ravel().tolist()
        if not all(isinstance(r, int | np.integer) and not isinstance(r, bool) for r in values):
            raise TypeError("noise must hold integers")
        return (Draw(int(r) % (1 << bits), bits) for r in values)

    def map(self, function: Callable[..., Any], operands: Sequence[Any], dtype: Any) -> Any:
        """Call `function(draw, *exact_operands)` on numbers, or on broadcast arrays."""
        if not any(map(is_array, operands)):
            return function(next(iter(self.draws(()))), *map(exact, operands))
        arrays = np.broadcast_arrays(*map(as_array, operands))
        shape = arrays[0].shape
        columns = (map(exact, array.ravel().tolist()) for array in arrays)
        results = [function(*row) for row in zip(self.draws(shape), *columns, strict=False)]
        return np.array(results, dtype=dtype).reshape(shape)
