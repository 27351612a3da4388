"""The operands and noise of the vectors, as codes."""

from collections.abc import Iterator
from itertools import chain, count, islice, product

import numpy as np
import torch

import qref
from qref import Format, ListedFormat

from ..cases.inputs import around, element_points, full_inputs, generator_for, some_codes
from .operation import Operation, decoded

Row = tuple[int, ...]

_EVERY_INPUT_BITS = 16
_DEFAULT_COUNT = 10_000
_TABLE_INTERVALS = 1 << 12


def vectors(operation: Operation, wanted: int | None, seed: int) -> Iterator[Row]:
    """Rows of what a device is given, and the result. A result with no code has no row."""
    random = generator_for(seed, *operation.settings().values())
    listed = _listed(operation, seed, random)
    if wanted is None and listed is not None:
        return _answered(operation, iter(listed), random)
    if listed is not None and len(listed) > (wanted or 0):
        listed = [listed[i] for i in random.permutation(len(listed))]
    operands = chain(listed or (), _drawn(operation, seed, random))
    return islice(_answered(operation, operands, random), wanted or _DEFAULT_COUNT)


def _answered(
    operation: Operation, operands: Iterator[Row], random: np.random.Generator
) -> Iterator[Row]:
    uncoded = 0
    for row in operands:
        for noise in _noises(operation, row, random) if operation.stochastic else [()]:
            result = operation.result(row + noise)
            uncoded = uncoded + 1 if result is None else 0
            if result is not None:
                yield (*row, *noise, result)
            elif uncoded > 1 << 17:
                return


def _noises(operation: Operation, row: Row, random: np.random.Generator) -> list[Row]:
    """The last R that rounds down and the first that rounds up, or any R if all do the same."""
    low, high = 0, (1 << operation.random_bits) - 1
    down = operation.result((*row, low))
    if down == operation.result((*row, high)):
        return [(int(random.integers(high + 1)),)]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if operation.result((*row, middle)) == down else (low, middle)
    return [(low,), (high,)]


def _listed(operation: Operation, seed: int, random: np.random.Generator) -> list[Row] | None:
    """Every input if there are few. Otherwise, for a conversion, those around each boundary."""
    source, fmt, arity = operation.input, operation.format, len(operation.operands)
    # Finding a row's noise takes a rounding for each random bit.
    most_bits = _EVERY_INPUT_BITS - 4 * operation.stochastic
    if arity * source.bits <= most_bits:
        return list(product(_in_use(source, range(1 << source.bits)), repeat=arity))
    if operation.op != "convert":
        return None
    if isinstance(fmt, ListedFormat):
        points = np.abs(element_points(fmt, _TABLE_INTERVALS, random))
        x = around(points, torch.float64, random)
    else:
        x = full_inputs(fmt, seed, 1 << (most_bits - 4))[1]
    # A float64 just off a boundary rounds to the input format's own neighbour of it.
    finite = [value for value in x.tolist() if value == value]
    codes = [
        _code(value, source, mode)
        for value in finite
        for mode in ("toward_negative", "toward_positive")
    ]
    return [(code,) for code in sorted({*codes, *_edges(source)})]


def _drawn(operation: Operation, seed: int, random: np.random.Generator) -> Iterator[Row]:
    """Special values, codes from anywhere, ordinary numbers, and operands that nearly cancel."""
    source, arity = operation.input, len(operation.operands)
    edges, anywhere = _edges(source), some_codes(source, seed).tolist()
    reach = element_points(operation.format, 64, random)
    for index in count():
        style = index % 8
        if style < 2:
            pool = edges if style == 0 else anywhere
            row = [pool[i] for i in random.integers(len(pool), size=arity)]
        elif style == 2:
            drawn = random.integers(0, 1 << source.bits, arity, np.uint64).tolist()
            row = (_in_use(source, drawn) + edges * arity)[:arity]
        else:
            centre = 1.0 if style < 6 else abs(random.choice(reach))
            values = centre * random.standard_normal(arity) * 2.0 ** random.integers(-3, 4, arity)
            if style == 5 and operation.op in ("add", "sub", "fma"):
                rest = np.prod(values[:-1]) * (1 if operation.op == "sub" else -1)
                values[-1] = rest * (1 + random.integers(-2, 3) * source.eps)
            if operation.op in ("sqrt", "log"):
                values = np.abs(values)
            row = [_code(value, source, "nearest_even") for value in values.tolist()]
        yield tuple(row)


def _edges(fmt: Format) -> list[int]:
    magnitudes = (0.0, fmt.smallest_subnormal, fmt.smallest_normal, 1.0, 1 + fmt.eps, fmt.max)
    codes = {_code(sign * value, fmt, "nearest_even") for value in magnitudes for sign in (1, -1)}
    specials = [np.inf, -np.inf] * fmt.has_infinity + [np.nan] * fmt.has_nan
    if isinstance(fmt, ListedFormat):  # it may have one infinity alone
        specials = [value for value in specials if fmt._listing.has(value)]
    return sorted(codes | {qref.encode(value, fmt) for value in specials})


def _code(value: float, fmt: Format, rounding: str) -> int:
    return qref.encode(min(max(value, fmt.min), fmt.max), fmt, rounding, overflow="saturate")


def _in_use(fmt: Format, codes: range | list[int]) -> list[int]:
    usable = []
    for code in codes:
        try:
            decoded(code, fmt)
        except ValueError:  # past a table's end, or dropped for symmetry
            continue
        usable.append(code)
    return usable
