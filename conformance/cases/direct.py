"""Answers from qref's own front door."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import qref

from ..expected.intervals import Floats
from .suite import ARITY, Case, Part


def ask_qref(case: Case) -> Floats:
    q, options = case, case.options()
    if q.dots is not None:
        return q.dots.by_qref()
    if q.via == "decode":
        return qref.quantize(qref.decode(q.x.numpy(), q.fmt), q.fmt, dtype=q.dtype).astype(
            np.float64
        )
    if q.via == "matmul":
        options |= {name: options[name].double().numpy() for name in ("b", "c")}
        return qref.matmul(q.x.double().numpy(), dtype=q.dtype, **options)
    if q.via in ARITY:
        operands = (x.double().numpy() for x in q.operands())
        rounded = getattr(qref, q.via)(*operands, q.fmt, q.rounding, **options)
        return qref.quantize(rounded, q.fmt, overflow=q.overflow, dtype=q.dtype).astype(np.float64)
    x = _input(q)
    if q.via == "encode":
        del options["scale"], options["zero_point"]
        return qref.encode(x, q.fmt, q.rounding, **options).astype(np.float64)
    if q.via in ("scales", "zero_points", "codes"):
        return packed_parts(q)[q.via]
    return qref.quantize(x, q.fmt, q.rounding, axis=q.axis, dtype=q.dtype, **options).astype(
        np.float64
    )


def packed_parts(case: Case) -> dict[Part, Floats]:
    """The scales, and under a rule with zero points those and the elements too."""
    fmt = case.fmt
    assert isinstance(fmt, qref.Scaled)
    packed = qref.pack(_input(case), fmt, case.rounding, axis=case.axis, **case.options())
    parts: dict[Part, Floats] = {"scales": qref.decode(packed.scales, fmt.scale).ravel()}
    if packed.zero_points is not None:
        parts["zero_points"] = qref.decode(packed.zero_points, fmt.element)
        parts["codes"] = qref.decode(packed.codes, fmt.element)
    return parts


def _input(case: Case) -> NDArray[Any]:
    """The precision of scaling follows the input's dtype, and float32 holds the narrower two."""
    return case.x.to(torch.promote_types(case.x.dtype, torch.float32)).numpy()


def answered(case: Case) -> tuple[Case, Floats]:
    return case, ask_qref(case)
