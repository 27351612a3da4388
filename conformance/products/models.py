"""What an accumulator gives: by qref, which defines it, and by the kernels, which screen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import qfast
import qref
from qref import Accumulator, Format, MatrixUnit, Scaled, TensorCore
from qref._formats import STOCHASTIC_MODES, AnyInputs, display_name, get_accumulator
from qref._formats.units.base import FLOAT32, format_pair

from .operands import Aim, Matrix, Operands, Pair, has_tensor_scale, span_of

Model = Accumulator | MatrixUnit
Mask = NDArray[np.bool_]


def checked_inputs(inputs: Any) -> Pair:
    pair = format_pair(inputs)
    for fmt in pair:
        if isinstance(fmt, qref.Float) and not (
            fmt.man_bits <= 23 and fmt.smallest_subnormal >= 2.0**-149 and fmt.max <= FLOAT32.max
        ):
            raise ValueError(
                f"a subject is given float32 matrices, which do not hold {display_name(fmt)}"
            )
    return pair


def checked_model(accumulator: Any, inputs: Any) -> tuple[Model, Pair]:
    """The accumulator with its input formats filled in, and those formats."""
    model = get_accumulator(accumulator)
    pair = None if inputs is None else checked_inputs(inputs)
    if isinstance(model, Accumulator):
        if model.rounding in STOCHASTIC_MODES:
            raise ValueError(
                f"rounding={model.rounding!r} cannot be judged, since a subject is given no "
                "random bits"
            )
        for fmt in pair or ():
            if isinstance(fmt, Scaled):
                raise ValueError(
                    f"an Accumulator takes no scales, so its inputs cannot be {display_name(fmt)}. "
                    "Give a format that holds the scaled values"
                )
        return model, pair or (FLOAT32, FLOAT32)
    if isinstance(model, AnyInputs) or model.inputs is None:
        if pair is None:
            raise ValueError("this tensor core needs `inputs`, since a subject is given float32")
        model = model._taking(pair)
    if pair not in (None, model.inputs):
        takes = " by ".join(map(display_name, model.inputs))
        raise ValueError(f"this tensor core multiplies {takes}. Leave out `inputs`")
    return model, model.inputs


def aim_at(model: Model, inputs: Pair) -> Aim:
    formats: list[Format | None] = [model.fmt]
    if isinstance(model, Accumulator):
        formats.append(model.product)
    else:
        formats += [model.output, model._sum_format if isinstance(model, TensorCore) else None]
    rounded_to = tuple(dict.fromkeys(fmt for fmt in formats if fmt is not None))
    depths = [span_of(fmt).fraction_bits for fmt in rounded_to]
    if isinstance(model, MatrixUnit):
        depths += [model.fraction_bits] if hasattr(model, "fraction_bits") else [24, 31]
    return Aim(inputs, rounded_to, tuple(depths), getattr(model, "min_exponent", None))


def run_of(model: Model) -> int | None:
    """How many products are summed from zero before they join the total."""
    return model.chunk if isinstance(model, Accumulator) else model.promote


def by_kernels(model: Model, operands: Operands) -> Matrix:
    a: Any
    b: Any
    a, b, c = map(torch.from_numpy, operands)
    if isinstance(model, MatrixUnit) and model.inputs and model.is_block_scaled:
        a, b = qfast.pack(a, model.inputs[0]), qfast.pack(b, model.inputs[1], axis=-2)
    found: Matrix = qfast.matmul(a, b, model, c=c, dtype=torch.float32, check=False).numpy()
    return found


def by_reference(
    model: Model, operands: Operands, rows: Sequence[int], columns: Sequence[int]
) -> Matrix:
    """The results in these rows and columns."""
    a: Any
    b: Any
    a, b, c = operands.part(rows, columns)
    if isinstance(model, MatrixUnit) and model.inputs and model.is_block_scaled:
        a = _packed_rows(operands.a, rows, model.inputs[0])
        b = _packed_rows(operands.b.T, columns, model.inputs[1])
        b = replace(b, codes=b.codes.T, scales=b.scales.T, axis=0)
    found: Matrix = qref.matmul(a, b, model, c=c, dtype="float32").astype(np.float32)
    return found


def row_of_amax(x: Matrix) -> int:
    return int(np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max(1).argmax())


def _packed_rows(x: Matrix, rows: Sequence[int], fmt: Any) -> Any:
    """As they are in the whole of `x`, whose tensor scale comes from the row with its amax."""
    amax = [row_of_amax(x)] * has_tensor_scale(fmt)
    packed: Any = qref.pack(x[[*rows, *amax]], fmt)
    return replace(packed, codes=packed.codes[: len(rows)], scales=packed.scales[: len(rows)])


def differ(x: Matrix, y: Matrix) -> Mask:
    """By their bits, so that 0 is not -0. Every NaN counts as one."""
    found: Mask = (x.view(np.int32) != y.view(np.int32)) & ~(np.isnan(x) & np.isnan(y))
    return found
