"""Rows of operands, as codes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

import qref
from qref import Float, Format, ListedFormat, MatrixUnit

from ...cases.inputs import around, element_points, full_inputs, in_use, nan_codes, one_bit_away
from ...expected.intervals import Floats, most_precision
from ..codes import Codes, codes_near, values_of
from ..operation import Operation
from . import arithmetic
from .dots import Dot
from .grid import Draws, Grid
from .units import unit_rows

_INTERVALS = 1 << 12  # of a conversion's format. More than that are sampled


def encoded(operation: Operation, values: Floats, random: np.random.Generator) -> Codes:
    """A NaN gets any of its codes. An unsigned format gets magnitudes."""
    codes, formats = np.empty(values.shape, np.uint64), list(operation.operand_formats.values())
    for fmt in dict.fromkeys(formats):
        columns = [place for place, each in enumerate(formats) if each == fmt]
        x = values[:, columns] if fmt.min < 0 else np.abs(values[:, columns])
        found, special = codes_near(np.nan_to_num(x), fmt), ~np.isfinite(x)
        found[special] = qref.encode(x[special], fmt)
        if np.isnan(x).any():
            found[np.isnan(x)] = random.choice(nan_codes(fmt), np.isnan(x).sum())
        codes[:, columns] = found
    return codes


def every_input(operation: Operation) -> Codes:
    formats = operation.operand_formats.values()
    codes = [np.arange(1 << fmt.bits, dtype=np.uint64) for fmt in formats]
    used = [each[in_use(each, fmt)] for each, fmt in zip(codes, formats, strict=True)]
    return np.stack(np.meshgrid(*used, indexing="ij"), -1).reshape(-1, len(used))


def special_codes(fmt: Format, brief: bool = False) -> list[int]:
    """Zeros, the ends of the range, infinities, and NaNs both quiet and signalling."""
    magnitudes = [0.0, fmt.smallest_subnormal, 1.0, fmt.max]
    if not brief:
        magnitudes += [fmt.tiny, fmt.tiny - fmt.smallest_subnormal, 1 + fmt.eps, 1 - fmt.eps / 2, 2]
    codes = codes_near(np.outer(magnitudes, [1, -1]).ravel(), fmt).tolist()
    specials = [np.inf, -np.inf] * fmt.has_infinity + [np.nan] * fmt.has_nan
    if isinstance(fmt, ListedFormat):  # it may have one infinity alone
        specials = [value for value in specials if fmt._listing.has(value)]
    codes += [qref.encode(value, fmt) for value in specials]
    if isinstance(fmt, Float):  # a subnormal that is flushed, and other NaNs
        codes += [1, fmt._top_code + 2 * (fmt.specials == "ieee")]
        codes += [] if brief else [(1 << fmt.man_bits) - 1, (1 << fmt.bits) - 1]
    return sorted(set(codes))


def special_rows(operation: Operation, random: np.random.Generator) -> Codes:
    """Every combination of special values. A dot has each of a few in each lane."""
    formats = list(operation.operand_formats.values())
    if operation.op != "dot":
        pools = [special_codes(fmt, brief=len(formats) > 2) for fmt in formats]
        ones = [codes_near(np.ones(1), fmt).tolist() for fmt in formats]
        combined = list(product(*pools))
        for place, fmt in enumerate(formats):  # and each NaN beside ones
            combined += product(*ones[:place], nan_codes(fmt).tolist(), *ones[place + 1 :])
        return random.permutation(np.array(combined, np.uint64))
    # Whole rows of one pair: all zeros of either sign, and all of the largest or the smallest.
    n, (a, *_, b) = operation.length, formats[: 2 * operation.length]
    addends = [[code] for code in special_codes(formats[-1], True)] if operation.addend else [[]]
    pairs = list(product(special_codes(a, brief=True), special_codes(b, brief=True)))
    rows = [[x] * n + [y] * n + addends[i % len(addends)] for i, (x, y) in enumerate(pairs)]
    signs = np.repeat(list(product([0.0, -0.0], repeat=3)), [n, n, 1], 1)
    zeros = encoded(operation, signs[:, : len(formats)], random)
    spoiled = _spoiled_lanes(operation, random)
    return random.permutation(np.vstack([np.array(rows, np.uint64), zeros, spoiled]))


def _spoiled_lanes(operation: Operation, random: np.random.Generator) -> Codes:
    """Dot products of ones, in which a lane has a NaN, an infinity, an infinity times zero, or an
    infinity that another term opposes."""
    n, formats = operation.length, list(operation.operand_formats.values())
    rows = []
    for side, lane in product((0, n), random.permutation(n)[:64].tolist()):
        place, partner = side + lane, n - side + lane
        rivals = random.permutation(
            [*range(lane), *range(lane + 1, n), *range(2 * n, len(formats))] or [0]
        )
        changes = [{place: np.nan}] * formats[place].has_nan
        if _has_infinities(formats[place]):
            infinity = random.choice([np.inf, -np.inf])
            changes += [{place: infinity}, {place: infinity, partner: 0.0}]
            rivals = (rivals + side * (rivals < n))[: max(64 // n, 1)]
            opposed = [rival for rival in rivals.tolist() if _has_infinities(formats[rival])]
            changes += [{place: infinity, rival: -infinity} for rival in opposed]
        for change in changes:
            rows.append(np.ones(len(formats)))
            rows[-1][list(change)] = list(change.values())
    return encoded(operation, np.reshape(rows, (-1, len(formats))), random)


def _has_infinities(fmt: Format) -> bool:
    both = all(fmt._listing.infinite) if isinstance(fmt, ListedFormat) else fmt.min < 0
    return fmt.has_infinity and both


def boundaries(operation: Operation, seed: int, random: np.random.Generator) -> Codes:
    """For a conversion: the inputs around each value and boundary, and the special ones."""
    fmt, source = operation.format, operation.operand_formats["x"]
    most = _INTERVALS // (1 + 15 * operation.stochastic)
    if isinstance(fmt, ListedFormat):
        x = around(np.abs(element_points(fmt, most, random)), torch.float64, random).numpy()
    else:
        x = full_inputs(fmt, seed, most)[1].numpy()
    x = np.append(
        x, [] if operation.stochastic else one_bit_away(fmt, most_precision(source), random)
    )
    # A float64 just off a boundary rounds to the input format's own neighbour of it.
    found = [codes_near(x[x == x], source, mode) for mode in ("toward_negative", "toward_positive")]
    specials = special_codes(source) + nan_codes(source).tolist()
    return np.unique(np.concatenate([*found, np.array(specials, np.uint64)]))[:, None]


def drawn(operation: Operation, size: int, random: np.random.Generator) -> Iterator[Codes]:
    """Batches without end. A few rows are of any codes, and a few have special values put in."""
    # Of the rows for a matrix unit, half aim at its own rules. If it has scales, all do.
    for_unit = size // 2 * isinstance(operation.accumulator, MatrixUnit)
    for_unit = size if operation.scale_formats else for_unit
    row = _builder(operation, Draws(int(random.integers(2**63))))
    formats, is_dot = list(operation.operand_formats.values()), operation.op == "dot"
    specials = {fmt: np.array(special_codes(fmt), np.uint64) for fmt in set(formats)}
    while True:
        values = np.array([row() for _ in range(size - for_unit)]).reshape(-1, len(formats))
        if for_unit:
            values = random.permutation(np.vstack([values, unit_rows(operation, for_unit, random)]))
        codes = encoded(operation, values, random)
        style = random.random(size)
        for place, fmt in enumerate(formats):
            anything = random.integers(0, (1 << fmt.bits) - 1, size, np.uint64, endpoint=True)
            # In a dot, one NaN would hide what every other lane does.
            usable = np.isfinite(values_of(anything, fmt)) if is_dot else in_use(anything, fmt)
            special = (style > 0.95) & (random.random(size) < min(2 / len(formats), 0.5))
            codes[:, place] = np.select(
                [(style < 0.08) & usable, special],
                [anything, random.choice(specials[fmt], size)],
                codes[:, place],
            )
            if operation.operands[place] in operation.scale_formats and fmt.min < 0:
                codes[:, place] &= np.uint64((1 << fmt.bits - 1) - 1)  # a scale has no sign
        yield codes


def _builder(operation: Operation, draws: Draws) -> Callable[[], arithmetic.Row]:
    formats, result = operation.operand_formats, Grid(operation.format, draws)
    if operation.op == "dot":
        a, b = Grid(formats["a0"], draws), Grid(formats["b0"], draws)
        c = None if operation.addend is None else Grid(operation.addend, draws)
        sums = [] if operation.accumulator is None else [Grid(operation.accumulator.fmt, draws)]
        return Dot(draws, [result, *sums], a, b, c, operation.length).row
    grids = [Grid(fmt, draws) for fmt in formats.values()]
    if operation.op in ("exp", "log", "tanh"):
        return partial(arithmetic.elementary, operation.op, draws, result, *grids)
    return partial(getattr(arithmetic, operation.op), draws, result, *grids)
