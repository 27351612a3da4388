"""Answers from qref's own front door."""

import numpy as np
import torch

import qref
from qref._core.exact import exact
from qref._operations.blocks import round_blocks
from qref._rounding.precision import Precision
from qref._rounding.request import Request

from ..expected.intervals import Floats
from .suite import Case


def ask_qref(case: Case) -> Floats:
    q, options = case, case.options()
    if q.via == "decode":
        return qref.quantize(qref.decode(q.x.numpy(), q.fmt), q.fmt, dtype=q.dtype).astype(
            np.float64
        )
    if q.via == "matmul":
        options |= {name: options[name].double().numpy() for name in ("b", "c")}
        return qref.matmul(q.x.double().numpy(), dtype=q.dtype, **options)
    # The precision of scaling follows the input's dtype, and float32 holds the narrower two.
    x = q.x.to(torch.promote_types(q.x.dtype, torch.float32)).numpy()
    if q.via == "encode":
        del options["scale"], options["zero_point"]
        return qref.encode(x, q.fmt, q.rounding, **options).astype(np.float64)
    if q.via == "scales" and isinstance(q.fmt, qref.Scaled):
        numbers = [exact(number) for number in x.ravel().tolist()]
        draws = Request(q.fmt.element, "nearest_even").draws(x.shape)
        blocks = round_blocks(
            numbers, x.shape, q.fmt, q.axis, "toward_zero", draws, Precision(x.dtype.name)
        )
        return np.array([float(scale) for scale in blocks.scales])
    return qref.quantize(x, q.fmt, q.rounding, axis=q.axis, dtype=q.dtype, **options).astype(
        np.float64
    )


def answered(case: Case) -> tuple[Case, Floats]:
    return case, ask_qref(case)
