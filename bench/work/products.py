"""Matrix products. Each takes the elements of a square matrix, and multiplies by its transpose."""

from typing import Any

import torch
from torch import Tensor

import qfast

from . import checks
from .calls import Call, Work
from .rounding import square


def _operands(x: Tensor) -> tuple[Tensor, Tensor]:
    a = square(x).half().float()
    return a, a.T.contiguous()


def torch_mm(x: Tensor, out: Tensor) -> Call:
    a, b = _operands(x)
    return Call(lambda: torch.mm(a, b))


def _rounded(x: Tensor, inputs: str) -> tuple[Any, Any]:
    """Packed, if the format has blocks."""
    a, b = _operands(x)
    if isinstance(qfast.get_format(inputs), qfast.Scaled):
        return qfast.pack(a, inputs), qfast.pack(b, inputs, axis=0)
    return qfast.quantize(a, inputs), qfast.quantize(b, inputs)


def ours(accumulator: Any, inputs: str = "float16") -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        a, b = _rounded(x, inputs)
        return Call(lambda: qfast.matmul(a, b, accumulator), checks.multiplied(a, b, accumulator))

    return prepare


def mmasim(gpu: str, inputs: str) -> Work:
    """It takes the whole result at once, in as many calls as its interface needs."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        from qfast.conformance.cases.unit_cases import Hardware
        from qfast.conformance.oracles.units.simulator import held, model_of

        hardware, fmt = Hardware(gpu, (inputs, inputs), "float32", None), qfast.get_format(inputs)
        model, (a, b) = model_of(hardware), _rounded(x, inputs)
        check, zeros = checks.multiplied(a, b, hardware.unit()), torch.zeros(a.shape)
        if not isinstance(fmt, qfast.Scaled):
            left, right = held(a, fmt), held(b, fmt)
            return Call(lambda: model(left, right, zeros), check)

        # Its FP4 unit takes plain numbers.
        left, right = (qfast.decode(each.codes(), fmt.element) for each in (a, b))
        if fmt.bits > 4:
            left, right = held(left, fmt.element), held(right, fmt.element)
        alpha, beta = (held(qfast.decode(each.scales, fmt.scale), fmt.scale) for each in (a, b))
        block, share = model.L_max, model.L_max // fmt.block
        parts = left.split(block, 1), right.split(block), alpha.split(share, 1), beta.split(share)

        def product() -> Tensor:
            total = zeros
            for rows, columns, *scales in zip(*parts, strict=True):
                total = model(rows, columns, total, *scales)
            return total if a.tensor_scale is None else total * (a.tensor_scale * b.tensor_scale)

        return Call(product, check)

    return prepare
