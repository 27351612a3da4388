"""torch.ops.qfast.scaled_matmul: the product of elements that have block scales."""

from typing import Any

import torch
from torch import Tensor

from qfast._plan.dtypes import kernel_dtype
from qfast._plan.units import scale_blocks
from qref._formats import MatrixUnit

from ..tracing import exporting_to_onnx
from .operator import check_tensors, parse
from .run import Scales, run
from .shapes import Shapes

_library = torch.library.Library("qfast", "FRAGMENT")
_library.define(
    "scaled_matmul(Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? a_tensor_scale, "
    "Tensor? b_tensor_scale, Tensor? c, str accumulator, ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_scaled_op = torch.ops.qfast.scaled_matmul.default


def scaled_product(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    described: tuple[str, bool],
    dtype: torch.dtype,
    a_tensor_scale: Tensor | None = None,
    b_tensor_scale: Tensor | None = None,
    c: Tensor | None = None,
) -> Tensor:
    """The scales are codes, in their operand's shape but for one to a block along the sum.

    It reads nothing back from a device, and only `c` has a gradient.
    """
    if exporting_to_onnx():
        raise ValueError("ONNX cannot express an accumulator")
    scales = (a_scales, b_scales, a_tensor_scale, b_tensor_scale)
    return _scaled_op(a.detach(), b.detach(), *scales, c, described[0], dtype)


def _checked(*arguments: Any) -> tuple[MatrixUnit, Shapes]:
    a, b, a_scales, b_scales, a_tensor_scale, b_tensor_scale, c, text, dtype = arguments
    how, shapes = parse(text), check_tensors(a, b, c, dtype)
    if not (isinstance(how, MatrixUnit) and how.is_block_scaled):
        raise ValueError(f"{how} takes no block scales")
    operands = (("a", a, a_scales, a_tensor_scale, -1), ("b", b, b_scales, b_tensor_scale, -2))
    for (name, x, codes, whole, axis), block in zip(operands, scale_blocks(how), strict=True):
        grid = list(x.shape)
        grid[max(axis, -x.ndim)] = (shapes.length + block - 1) // block
        if (codes.dtype, list(codes.shape), codes.device) != (torch.uint8, grid, x.device):
            raise ValueError(f"the scales of {name} must be uint8 codes of shape {grid}, beside it")
        if whole is not None:
            kernel_dtype(f"the dtype of {name}'s tensor scale", whole.dtype)
            if whole.ndim or whole.device != x.device:
                raise ValueError(f"the tensor scale of {name} must be one number on {x.device}")
    return how, shapes


def _run(*arguments: Any) -> Tensor:
    how, shapes = _checked(*arguments)
    tensors: list[Any] = [x if x is None else x.detach() for x in arguments[:7]]
    a, b, *scales, c = tensors
    return run(a, b, c, how, shapes, 0, arguments[-1], False, Scales(*scales))


def _fake(*arguments: Any) -> Tensor:
    return arguments[0].new_empty(_checked(*arguments)[1].result, dtype=arguments[-1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.c_shape = None if inputs[6] is None else inputs[6].shape


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_c = None if ctx.c_shape is None else gradient.sum_to_size(ctx.c_shape)
    return (*[None] * 6, of_c, None, None)


_library.impl("scaled_matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake(_scaled_op, _fake, lib=_library)
torch.library.register_autograd(_scaled_op, _backward, setup_context=_setup_context, lib=_library)
