"""The kinds of comparison that several oracles make."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import qref
from qref import Format, Scaled

from ..cases.inputs import Codes, generator_for, some_codes
from ..cases.scaled.block_inputs import block_rows
from ..cases.selection import Selection
from ..cases.suite import Case, Inputs, Suite
from ..expected.intervals import Floats
from ..expected.results import Comparison

_OPERAND_SETS = 48
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "dot": 8}


def names_of(fmt: Format) -> list[str]:
    return [name for name in qref.format_names() if qref.get_format(name) == fmt]


def compare_rounding(
    inputs: Inputs,
    selection: Selection,
    rounding: str,
    overflow: str,
    ask: Callable[[Case], Any],
    bits: int = 32,
    dtype: torch.dtype | None = None,
) -> Iterator[Comparison]:
    if not selection.covers(rounding, overflow):
        return
    for case, expected in inputs.cases(rounding, overflow, bits, dtype):
        yield Comparison(
            case.fmt,
            (inputs.values,),
            expected,
            np.asarray(ask(case), dtype=np.float64),
            rounding=rounding,
            overflow=overflow,
            detail=str(case.x.dtype).removeprefix("torch."),
            noise=case.noise,
            random_bits=bits,
        )


def compare_blocks(
    fmt: Scaled, selection: Selection, dtype: torch.dtype, ask: Callable[[Any], Any], finite: bool
) -> Iterator[Comparison]:
    """`ask` takes an array with a block in each row. The operands are each element and its amax."""
    if not selection.covers("nearest_even", "standard"):
        return
    for rows in block_rows(fmt, dtype, selection.seed):
        x = (rows[rows.isfinite().all(1)] if finite else rows).numpy()
        amax = np.broadcast_to(np.abs(x).max(1, keepdims=True), x.shape)
        x64, amax, expected, got = (
            np.asarray(array, dtype=np.float64).ravel()
            for array in (x, amax, qref.quantize(x, fmt), ask(x))
        )
        yield Comparison(
            fmt, (x64, amax), expected, got, detail=f"{x.dtype}, with its block's amax"
        )


def compare_codes(
    suite: Suite,
    selection: Selection,
    decode: Callable[[Codes], Any],
    encode: Callable[[Floats], Any],
) -> Iterator[Comparison]:
    """What each code is worth, and each value's code. Codes are shown as numbers."""
    if not selection.covers("nearest_even", "standard"):
        return
    fmt = suite.fmt
    codes = some_codes(fmt, suite.seed)
    values = qref.decode(codes, fmt)
    decoded = np.asarray(decode(codes), dtype=np.float64)
    yield Comparison(fmt, (codes.astype(np.float64),), values, decoded, "decode")
    values = values[~np.isnan(values)]
    ours, theirs = qref.encode(values, fmt), np.asarray(encode(values)).astype(np.uint64)
    # Halves, since a float64 cannot hold every 64-bit code.
    for shift in range(0, fmt.bits, 32):
        expected, got = (
            (side.astype(np.uint64) >> shift & 0xFFFFFFFF).astype(np.float64)
            for side in (ours, theirs)
        )
        yield Comparison(fmt, (values,), expected, got, "encode", detail=f"bits from {shift}")


def compare_operation(
    suite: Suite, selection: Selection, operation: str, rounding: str, ask: Callable[..., float]
) -> Iterator[Comparison]:
    """`ask` takes values of the format. For `dot` they are a0, b0, a1, b1 and so on."""
    if not selection.covers(rounding, "standard"):
        return
    fmt, arity = suite.fmt, _ARITY.get(operation, 1)
    random = generator_for(suite.seed, fmt, operation, rounding)
    anywhere = qref.decode(
        random.choice(some_codes(fmt, suite.seed), (arity, _OPERAND_SETS // 2)), fmt
    )
    # Operands of one size are the ones whose sums cancel and whose low bits matter.
    nearby = qref.quantize(random.normal(0, 2, (arity, _OPERAND_SETS // 2)), fmt)
    operands = np.concatenate([anywhere, nearby], axis=1)
    rows = operands.T.tolist()
    if operation == "dot":
        expected = np.array([qref.dot(row[::2], row[1::2], fmt, rounding) for row in rows])
    else:
        expected = getattr(qref, operation)(*operands, fmt, rounding)
    got = np.array([ask(*row) for row in rows])
    yield Comparison(fmt, tuple(operands), expected, got, operation, rounding)
