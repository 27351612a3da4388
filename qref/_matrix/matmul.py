"""Matrix products."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact
from .._formats import (
    STOCHASTIC_MODES,
    AnyAccumulator,
    Float,
    MatrixUnit,
    check_seed,
    display_name,
    with_operands,
)
from .._formats.units.base import Term
from .._rounding.element import round_element
from .._rounding.modes import Draw
from .._rounding.philox import seeded_draws
from .._rounding.request import unmasked
from .._rounding.store import STORAGE, store
from .accumulate import accumulate
from .operands import described, exact_array, factor
from .units import sum_on_unit


def matmul(
    a: Any,
    b: Any,
    accumulator: AnyAccumulator,
    *,
    c: Any = None,
    seed: int | None = None,
    dtype: Any = "float64",
) -> Any:
    """a @ b + c, summed as `accumulator` does. It broadcasts as `numpy.matmul` does.

    An operand may be what `pack` gives, and for a block-scaled unit it must be, with its blocks
    along the sum.

    The result is a float64 array of values that `dtype` holds. A stochastic mode needs `seed`:
    rounding number d of element i, of n in all, takes draw d n + i of its stream.
    """
    how = with_operands(accumulator, described("a", a), described("b", b))
    storage = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if storage not in STORAGE:
        raise TypeError(f"dtype must be one of {', '.join(STORAGE)}, got {dtype!r}")
    seed, stochastic = check_seed(seed, 0)[0], how.rounding in STOCHASTIC_MODES
    if stochastic and seed is None:
        raise ValueError(f"rounding={how.rounding!r} needs a seed")

    left, right = factor("a", a), factor("b", b)
    shape = np.matmul(*(np.zeros(x.elements.shape, np.bool_) for x in (left, right))).shape
    if isinstance(how, MatrixUnit) and not how.is_block_scaled:
        for name, operand, fmt in zip("ab", (left, right), how.elements, strict=True):
            _check_values(name, operand.elements, fmt)
    rows, columns, row_scales, column_scales = np.broadcast_arrays(
        _rows(left.elements), _columns(right.elements), _rows(left.scales), _columns(right.scales)
    )
    starts = np.broadcast_to(
        np.array(None) if c is None else exact_array(unmasked("c", c)), shape
    ).ravel()

    results = np.empty(len(starts))
    for i, index in enumerate(np.ndindex(rows.shape[:-1])):

        def draw(number: int, i: int = i) -> Draw:
            return (
                Draw(next(seeded_draws(seed or 0, number * len(starts) + i, 32)))
                if stochastic
                else Draw()
            )

        if isinstance(how, MatrixUnit):
            parts = (x[index] for x in (rows, columns, row_scales, column_scales))
            terms = list(map(Term, *parts))
            total = sum_on_unit(terms, starts[i], how, (left.tensor_scale, right.tensor_scale))
        else:
            pairs = list(zip(rows[index], columns[index], strict=True))
            total = accumulate(pairs, starts[i], how, draw)
        results[i] = float(store(total, how.fmt, getattr(how, "overflow", "standard"), storage))
    return results.reshape(shape)[()]


def _rows(a: NDArray[Any]) -> NDArray[Any]:
    return (a if a.ndim > 1 else a[None])[..., :, None, :]


def _columns(b: NDArray[Any]) -> NDArray[Any]:
    return (b.swapaxes(-1, -2) if b.ndim > 1 else b[None])[..., None, :, :]


def _check_values(name: str, operand: NDArray[np.object_], fmt: Float) -> None:
    x: Exact
    for x in operand.ravel():
        if not x.is_zero and round_element(x, fmt, "nearest_even", "standard", Draw())[1:] != x[1:]:
            raise ValueError(
                f"{name} holds {float(x)!r}, which is not a value of {display_name(fmt)}"
            )
