"""`matmul`, of tensors or of packed operands."""

from typing import Any

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, dtype_name
from qfast._plan.extent import extent_of
from qref._formats import AnyAccumulator, MatrixUnit, Operand, Scaled, with_operands

from ..codes.elements import decode
from ..codes.packed import Packed
from ..randomness import check_sources
from .operator import check_tensors, describe, described_as, run_described
from .scaled import scaled_product


def matmul(
    a: Tensor | Packed,
    b: Tensor | Packed,
    accumulator: AnyAccumulator,
    *,
    c: Tensor | None = None,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
    check: bool = True,
) -> Tensor:
    """a @ b + c, summed as `accumulator` does, with the bits that `qref.matmul` gives.

    It broadcasts as `torch.matmul` does, and has that product's gradients.

    Args:
        a, b: tensors, or what `pack` gives, which has no gradient. A block-scaled unit needs them
            packed, with their blocks along the sum: `axis=-1` for a, and `axis=-2` for b.
        accumulator: an `Accumulator`, a `TensorCore`, or what `tensor_core` returns.
        c: is rounded to the accumulator's format, and starts the sum. It broadcasts to the result.
            With tensor scales, it is added once the sum has been scaled.
        generator, seed: for a stochastic mode, as in `quantize`.
        dtype: the result's, by default the wider of a's and b's. It stores as in `quantize`.
        check: a tensor core refuses an operand that is not a value of its input format, and an
            `Accumulator` a float64 outside 2^-450 to 2^450. With False, nothing is read back from a
            device: the first is rounded to nearest, and the second counts as NaN.
    """
    for name, x in (("a", a), ("b", b)):
        if type(x).__name__ == "Packed" and not isinstance(x, Packed):
            raise TypeError(f"{name} is from qref.pack. For qfast.matmul, use qfast.pack")
        if not isinstance(x, Packed):
            _check_tensor(name, x, " or a Packed")
    if c is not None:
        _check_tensor("c", c, "")
    if isinstance(a, Packed) or isinstance(b, Packed) or _is_block_scaled(accumulator):
        described = described_as(with_operands(accumulator, _operand(a), _operand(b)))
    else:
        described = describe(accumulator, dtype_name(a.dtype), dtype_name(b.dtype))
    dtype = torch.promote_types(a.dtype, b.dtype) if dtype is None else dtype
    left, right = _elements(a, check), _elements(b, check)
    if generator is not None or seed is not None:
        seed, _ = check_sources(generator, seed, 0, None, left.device)
    if not torch.compiler.is_compiling():
        check_tensors(left, right, c, dtype)
    if isinstance(a, Packed) and isinstance(b, Packed) and a.scales is not None:
        assert b.scales is not None
        scales, whole = (a.scales, b.scales), (a.tensor_scale, b.tensor_scale)
        return scaled_product(left, right, *scales, described, dtype, *whole, c)
    return run_described(left, right, described, dtype, c, generator, seed, check)


def _check_tensor(name: str, x: Any, other: str) -> None:
    if not isinstance(x, Tensor) or x.is_nested or x.is_sparse:
        raise TypeError(f"{name} must be a strided tensor{other}, got {type(x).__name__}")
    if dtype_name(x.dtype).startswith("float8"):
        raise TypeError(f"{name} is {dtype_name(x.dtype)}. Pass {name}.float(), which is exact")


def _is_block_scaled(accumulator: object) -> bool:
    return isinstance(accumulator, MatrixUnit) and accumulator.is_block_scaled


def _operand(x: Tensor | Packed) -> Operand:
    if isinstance(x, Tensor):
        return Operand(None, dtype_name(x.dtype), ndim=x.ndim)
    given = x.scale is not None or x.zero_point is not None
    return Operand(x.format, dtype_name(x.dtype), x.axis, len(x.shape), given)


def _elements(x: Tensor | Packed, check: bool) -> Tensor:
    """The exact values of a packed operand's codes, with no scale."""
    if isinstance(x, Tensor):
        return x
    if check:
        x._check_tensor_scale()
    fmt = x.format.element if isinstance(x.format, Scaled) else x.format
    extent = extent_of(fmt)
    fits = extent.precision <= FLOAT32.man_bits + 1 and extent.quantum >= FLOAT32.quantum
    fits &= all(limit.scale <= FLOAT32.bias for limit in extent.limits if limit.steps)
    return decode(x.codes(), fmt, torch.float32 if fits else torch.float64, check=check)
