"""The kinds of comparison that several oracles make."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Format

from ..cases import Floats, generator_for
from ..results import Comparison
from ..selection import Selection
from ..suite import Inputs, Question, Suite

Codes = NDArray[np.uint64]

_LISTED_CODES = 1024
_OPERAND_SETS = 48
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "dot": 8}


def names_of(fmt: Format) -> list[str]:
    return [name for name in qref.format_names() if qref.get_format(name) == fmt]


def compare_rounding(
    inputs: Inputs,
    selection: Selection,
    rounding: str,
    overflow: str,
    ask: Callable[[Question], Any],
    bits: int = 32,
    dtype: torch.dtype | None = None,
) -> Iterator[Comparison]:
    if not selection.covers(rounding, overflow):
        return
    for question, expected in inputs.questions(rounding, overflow, bits, dtype):
        yield Comparison(
            question.fmt,
            (inputs.values,),
            expected,
            np.asarray(ask(question), dtype=np.float64),
            rounding=rounding,
            overflow=overflow,
            detail=str(question.x.dtype).removeprefix("torch."),
            noise=question.noise,
            random_bits=bits,
        )


def some_codes(suite: Suite) -> Codes:
    """Every code of a format of up to 10 bits. Otherwise the edges and a sample."""
    bits = suite.fmt.bits
    if 1 << bits <= _LISTED_CODES:
        return np.arange(1 << bits, dtype=np.uint64)
    top, half = suite.fmt._top_code, 1 << (bits - 1)
    edges = [
        (base + step) % (2 * half) for base in (0, top, half, half + top) for step in range(-2, 3)
    ]
    random = generator_for(suite.seed, suite.fmt, "codes")
    sample = random.integers(0, 2 * half, _LISTED_CODES // 4, np.uint64)
    return np.concatenate([np.array(edges, np.uint64), sample])


def compare_codes(
    suite: Suite,
    selection: Selection,
    decode: Callable[[Codes], Any],
    encode: Callable[[Floats], Any],
) -> Iterator[Comparison]:
    """What each code is worth, and each value's code. Codes are shown as numbers."""
    if not selection.covers("nearest_even", "standard"):
        return
    fmt, codes = suite.fmt, some_codes(suite)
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
    anywhere = qref.decode(random.choice(some_codes(suite), (arity, _OPERAND_SETS // 2)), fmt)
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
