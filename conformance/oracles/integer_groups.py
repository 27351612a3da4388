"""compressed-tensors: integers in groups, under `minmax` and `symmetric`."""

from collections.abc import Iterator

import numpy as np
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

import qref
from qref import Fixed, Scaled

from ..cases.scaled.block_inputs import block_rows
from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .known.groups import SCALE_DTYPES


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    """The operands are each element, and the least and the greatest of its block and zero."""
    fmt = suite.fmt
    if not (isinstance(fmt, Scaled) and _has(fmt) and selection.covers("nearest_even", "standard")):
        return
    # A block that is not finite is left out: it has no rule for those.
    (rows,) = block_rows(fmt, torch.float32, selection.seed)
    x = rows[rows.isfinite().all(1)]
    arguments = QuantizationArgs(
        num_bits=fmt.bits,
        type="int",
        symmetric=fmt.rule == "symmetric",
        strategy="group",
        group_size=x.shape[1],
        scale_dtype=SCALE_DTYPES[fmt.scale],
    )
    least, greatest = x.aminmax(dim=1, keepdim=True)
    scales, zero_points = calculate_qparams(least, greatest, arguments)
    values = fake_quantize(x, scales, zero_points, arguments)
    ends = least.clamp(max=0), greatest.clamp(min=0)
    for operation, inputs, expected, got in (
        ("quantize", x, qref.quantize(x.numpy(), fmt), values),
        ("scales", x[:, :1], qref.decode(qref.pack(x.numpy(), fmt).scales, fmt.scale), scales),
    ):
        *operands, expected, got = (
            np.broadcast_to(np.asarray(part, np.float64), inputs.shape).ravel()
            for part in (inputs.numpy(), *(end.numpy() for end in ends), expected, got.numpy())
        )
        detail = "float32, with the ends of its block"
        yield Comparison(fmt, tuple(operands), expected, got, operation, detail=detail)


def _has(fmt: Scaled) -> bool:
    return (
        fmt.rule in ("minmax", "symmetric")
        and fmt.search is None
        and (isinstance(fmt.block, int) or fmt.block == "axis")
        and fmt.scale in SCALE_DTYPES
        and 2 <= fmt.bits <= 8
        and fmt.element in (Fixed(fmt.bits), Fixed(fmt.bits, signed=False))
    )
