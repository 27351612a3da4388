"""Answers to a batch of rows from qfast's kernels, for the rows where they must equal qref's."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import qfast
from qfast._ops.codes.elements import MAX_CODE_BITS
from qref import ListedFormat, Posit, Scaled, ScaleRule
from qref._formats import STOCHASTIC_MODES
from qref._formats.accumulators import unsummable
from qref._operations.arithmetic import takes_infinity_as_nar

from ...expected.intervals import Floats, most_precision
from ..codes import Codes, Mask, values_of
from ..operation import Operation
from . import flags
from .by_reference import scaled_dots, working_dtype
from .exact import REACH, rounded_to_odd

# NumPy's exp, log and tanh are within a few ulps of float64. This allows them over a thousand.
_SLACK = 2.0**-42


class Expected(NamedTuple):
    """A row for each vector, and a column for each output."""

    codes: Codes
    defined: Mask  # false where there is no right answer, as for a NaN that has no code

    @staticmethod
    def blank(operation: Operation, rows: int) -> "Expected":
        shape = rows, len(operation.outputs)
        return Expected(np.zeros(shape, np.uint64), np.ones(shape, bool))


def by_kernels(operation: Operation, given: Codes) -> tuple[Expected, Mask]:
    """Also says which rows are sure."""
    fmt, how = operation.format, operation.accumulator
    widest = max(fmt.bits, fmt.scale.bits) if isinstance(fmt, Scaled) else fmt.bits
    if (
        not len(given)
        or widest > MAX_CODE_BITS
        or (isinstance(fmt, Scaled) and isinstance(fmt._rule, ScaleRule))
        or (how is not None and how.rounding in STOCHASTIC_MODES)
    ):
        return Expected.blank(operation, len(given)), np.zeros(len(given), bool)
    formats = operation.operand_formats.values()
    operands = np.stack([values_of(given[:, i], each) for i, each in enumerate(formats)], 1)
    noise = given[:, len(formats) :].astype(np.int64)
    if isinstance(fmt, Scaled):
        return _blocks(operation, fmt, operands, noise), np.ones(len(given), bool)

    sizes = np.abs(np.where(np.isfinite(operands) & (operands != 0), operands, 1))
    sure: Any = ((sizes >= 1 / REACH) & (sizes <= REACH)).all(1)
    rounded = partial(_rounded, operation, given, operands, noise)
    if how is not None:
        return rounded(_accumulated(operation, operands)), sure
    if operation.op != "convert" and takes_infinity_as_nar(fmt):
        operands[np.isinf(operands)] = np.nan
    if operation.op in ("exp", "log", "tanh"):
        y = getattr(np, operation.op)(operands[:, 0])
        low, high = rounded(y * (1 - _SLACK)), rounded(y * (1 + _SLACK))
        sure &= (np.abs(y) > 1 / REACH) & (np.abs(y) < REACH) & np.isfinite(operands[:, 0])
        sure &= (operands[:, 0] != 0) & (operation.overflow != "wrap")
        return low, sure & (low.codes == high.codes).all(1)
    x, exact = rounded_to_odd(operation.op, operands, operation.rounding)
    return rounded(x), sure & (exact | _has_bits_to_spare(operation))


def _has_bits_to_spare(operation: Operation) -> bool:
    """Whether each point at which the result changes needs fewer bits than float64 has."""
    fmt = operation.format
    if isinstance(fmt, ListedFormat):
        return not operation.stochastic and not unsummable(fmt)
    precision = most_precision(fmt)
    if isinstance(fmt, Posit):  # where the regime has cut off the exponent, a step is 2^2^es - 1
        precision = max(precision, 2**fmt.es)
    needed = precision + 1 + operation.random_bits * operation.stochastic
    return needed < 52 and operation.overflow != "wrap"


def _rounded(
    operation: Operation, given: Codes, operands: Floats, noise: Any, x: Floats
) -> Expected:
    found, fmt = Expected.blank(operation, len(x)), operation.format
    options: dict[str, Any] = {"fmt": fmt, "rounding": operation.rounding}
    if operation.stochastic:
        options |= {"noise": noise[:, -1].copy(), "random_bits": operation.random_bits}
    result = qfast.quantize(x, overflow=operation.overflow, **options)
    found.codes[:, 0] = qfast.encode(x, overflow=operation.overflow, check=False, **options)
    found.defined[:, 0] = fmt.has_nan | ~np.isnan(result)
    if operation.flags:
        unbounded = partial(qfast.quantize, overflow="ignore", **options)
        found.codes[:, 1] = flags.of_operation(operation, given, operands, x)
        found.codes[:, 1] |= flags.of_rounding(operation, x, result, unbounded)
    return found


def _accumulated(operation: Operation, operands: Floats) -> Floats:
    x, n, how = torch.from_numpy(operands), operation.length, operation.accumulator
    assert how is not None
    if operation.scale_formats:
        dots = scaled_dots(operation, operands)
        return replace(dots, c=qfast.quantize(dots.c, how.fmt)).by_qfast().double().numpy()
    c = None if operation.addend is None else x[:, -1:, None]
    return (
        qfast.matmul(x[:, None, :n], x[:, n : 2 * n, None], how, c=c, check=False).numpy().ravel()
    )


def _blocks(operation: Operation, fmt: Scaled, operands: Floats, noise: Any) -> Expected:
    found, length = Expected.blank(operation, len(operands)), operation.length
    x = operands.astype(working_dtype(operation.operand_formats["x0"]))
    tensor_amax = x[:, -1] if fmt._rule._has_tensor_scale else np.zeros(len(x), x.dtype)
    order = np.argsort(tensor_amax)
    for rows in np.split(order, np.flatnonzero(np.diff(tensor_amax[order])) + 1):
        # One more block gives the tensor its amax.
        tensor = np.vstack([x[rows, :length], np.full(length, tensor_amax[rows[0]])])
        options: dict[str, Any] = {"random_bits": operation.random_bits, "check": False}
        if operation.stochastic:
            options["noise"] = torch.from_numpy(noise[[*rows, 0]])
        packed = qfast.pack(torch.from_numpy(tensor), fmt._by_lines, operation.rounding, **options)
        parts = packed.scales, packed.zero_points, packed.codes()
        found.codes[rows] = np.hstack([part.numpy() for part in parts if part is not None])[:-1]
    found.defined[~np.isfinite(operands).all(1), int(fmt.has_nan) :] = False
    found.codes[~found.defined] = 0
    return found
