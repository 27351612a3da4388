"""A checked set of rounding options, applied to numbers and arrays alike."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import repeat
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from .._core.checks import check_bool, check_choice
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
from .flags import TININESS, Flags, check_has_flags, holds_signalling, of_operation, of_rounding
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
    flags: bool
    tininess: str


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
        flags: bool = False,
        tininess: str = "after",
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
        check_bool("flags", flags)
        self.flags, self.tininess = flags, check_choice("tininess", tininess, TININESS)
        if flags:
            check_has_flags(self.fmt)
        elif tininess != "after":
            raise ValueError("tininess changes only the flags, so it needs flags=True")
        if seed is not None and noise is not None:
            raise ValueError("give at most one of seed and noise")
        if self.rounding in STOCHASTIC_MODES and seed is None and noise is None:
            raise ValueError(f"rounding={rounding!r} needs seed= or noise=: qref has no generator")

    def round(self, x: Exact, draw: Draw) -> Exact:
        """One rounding, from the exact number, and then the overflow rule."""
        return round_element(x, self.fmt, self.rounding, self.overflow, draw)

    def round_and_store(self, x: Exact, draw: Draw, dtype: str = "float64") -> float:
        return float(store(self.round(x, draw), self.fmt, self.overflow, dtype))

    def rounding_flags(self, x: Exact, draw: Draw) -> Flags:
        fmt = check_has_flags(self.fmt)
        return of_rounding(x, self.round(x, draw), fmt, self.rounding, self.tininess, draw)

    def evaluate(
        self,
        operation: Callable[..., Exact],
        operands: Sequence[Any],
        finish: Callable[[Exact, Draw], Any],
        dtype: Any = np.float64,
        fused: bool = False,
    ) -> Any:
        """`finish` rounds the exact result of `operation(draw, *exact_operands)`. With `flags`,
        this gives a pair. A `fused` operation multiplies its first two operands."""
        if not self.flags:
            return self.map(lambda draw, *xs: finish(operation(draw, *xs), draw), operands, dtype)

        def both(draw: Draw, *xs: Exact) -> tuple[Any, Flags]:
            x = operation(draw, *xs)
            raised = of_operation(x, xs, [(xs[0], xs[1])] if fused else ())
            return finish(x, draw), raised | self.rounding_flags(x, draw)

        found = self.map(both, operands, [("value", dtype), ("flags", np.uint8)])
        invalid = reduce(np.logical_or, (holds_signalling(as_array(x)) for x in operands))
        if isinstance(found, tuple):
            return found[0], found[1] | (Flags.INVALID if invalid else 0)
        return found["value"].copy(), found["flags"] | invalid * np.uint8(Flags.INVALID)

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
