"""Matrix products."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.exact import Exact, exact
from .._formats import (
    STOCHASTIC_MODES,
    AnyAccumulator,
    Float,
    TensorCore,
    check_seed,
    display_name,
    with_inputs,
)
from .._rounding.element import round_element
from .._rounding.modes import Draw
from .._rounding.philox import seeded_draws
from .._rounding.request import unmasked
from .._rounding.store import STORAGE, store
from .accumulate import accumulate, accumulate_in_blocks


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

    The result is a float64 array of values that `dtype` holds. A stochastic mode needs `seed`:
    rounding number d of element i, of n in all, takes draw d n + i of its stream.
    """
    left, right = unmasked("a", a), unmasked("b", b)
    how = with_inputs(accumulator, (left.dtype.name, right.dtype.name))
    storage = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if storage not in STORAGE:
        raise TypeError(f"dtype must be one of {', '.join(STORAGE)}, got {dtype!r}")
    seed, stochastic = check_seed(seed, 0)[0], how.rounding in STOCHASTIC_MODES
    if stochastic and seed is None:
        raise ValueError(f"rounding={how.rounding!r} needs a seed")

    shape = np.matmul(np.zeros(left.shape, np.bool_), np.zeros(right.shape, np.bool_)).shape
    rows = _exact(left).reshape(left.shape if left.ndim > 1 else (1, len(left)))
    columns = (
        _exact(right).reshape(right.shape if right.ndim > 1 else (len(right), 1)).swapaxes(-1, -2)
    )
    if isinstance(how, TensorCore) and how.inputs:
        for name, operand, fmt in zip("ab", (rows, columns), how.inputs, strict=True):
            _check_values(name, operand, fmt)
    rows, columns = np.broadcast_arrays(rows[..., :, None, :], columns[..., None, :, :])
    starts = np.broadcast_to(
        np.array(None) if c is None else _exact(unmasked("c", c)), shape
    ).ravel()

    results = np.empty(len(starts))
    for i, index in enumerate(np.ndindex(rows.shape[:-1])):
        pairs = list(zip(rows[index], columns[index], strict=True))

        def draw(number: int, i: int = i) -> Draw:
            return (
                Draw(next(seeded_draws(seed or 0, number * len(starts) + i, 32)))
                if stochastic
                else Draw()
            )

        if isinstance(how, TensorCore):
            total = accumulate_in_blocks(pairs, starts[i], how)
        else:
            total = accumulate(pairs, starts[i], how, draw)
        results[i] = float(store(total, how.fmt, getattr(how, "overflow", "standard"), storage))
    return results.reshape(shape)[()]


def _exact(array: NDArray[Any]) -> NDArray[np.object_]:
    numbers = np.empty(array.size, object)
    for i, number in enumerate(array.ravel().tolist()):
        numbers[i] = exact(number)
    return numbers.reshape(array.shape)


def _check_values(name: str, operand: NDArray[np.object_], fmt: Float) -> None:
    x: Exact
    for x in operand.ravel():
        if round_element(x, fmt, "nearest_even", "standard", Draw())[1:] != x[1:]:
            raise ValueError(
                f"{name} holds {float(x)!r}, which is not a value of {display_name(fmt)}"
            )
