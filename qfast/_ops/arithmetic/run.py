"""Checks an operation's tensors, and runs it on a backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._backends.call import Call, Extras
from qfast._backends.choice import CPU
from qfast._backends.prepare import prepare
from qfast._plan.arithmetic.constants import NO_LIMIT, Arithmetic, Operation, arithmetic_for
from qfast._plan.dtypes import kernel_dtype

from ..randomness import check_noise

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Prepared(NamedTuple):
    how: Arithmetic
    call: Call  # rounds a float64 to the result
    narrow: Call | None  # and a float32, where that can stand for the exact result
    dtype: torch.dtype


class Rule(NamedTuple):
    """All of a call but its tensors and its random bits."""

    operation: Operation
    fmt: Any
    rounding: str
    overflow: str
    random_bits: int
    dtype: torch.dtype

    def prepared(self, device: torch.device) -> Prepared:
        operation, fmt, rounding, overflow, bits, dtype = self
        call = prepare(fmt, rounding, overflow, bits, torch.float64, dtype, None, device)
        how, narrow = arithmetic_for(operation, call.options), None
        if how.odd_float32_serves and device == CPU:
            narrow = prepare(fmt, rounding, overflow, bits, torch.float32, dtype, None, device)
        return Prepared(how, call, narrow, dtype)


def checked_operands(operands: list[Tensor], noise: Any) -> tuple[Sequence[int], torch.device]:
    """The result's shape and device. As in torch, a 0-d tensor on the CPU goes with any device."""
    device, shape, alike = CPU, operands[0].shape, True
    for x in operands:
        if x.is_nested or x.layout != torch.strided:
            kind = "a nested tensor" if x.is_nested else x.layout
            raise TypeError(f"an operand must be a strided tensor, got {kind}")
        if x.dtype not in _FLOATS:
            kernel_dtype("an operand's dtype", x.dtype)
        device = device if x.is_cpu else x.device
        shape = x.shape if x.ndim > len(shape) else shape
    for x in operands:
        if x.device != device and (x.ndim or not x.is_cpu):
            raise ValueError(f"one operand is on {x.device}, but another is on {device}")
        alike = alike and (x.ndim == 0 or x.shape == shape)
    if not alike:
        shapes = [tuple(x.shape) for x in operands]
        try:
            shape = torch.broadcast_shapes(*shapes)
        except RuntimeError:
            raise ValueError(f"the operands' shapes do not broadcast: {shapes}") from None
    if noise is not None:
        if not isinstance(noise, Tensor) or noise.layout != torch.strided or noise.is_nested:
            kind = type(noise).__name__
            raise TypeError(f"noise must be a strided tensor of integers, got {kind}")
        check_noise(noise, shape)
        if noise.device != device:
            raise ValueError(f"noise is on {noise.device}, but the operands are on {device}")
    return shape, device


def empty_result(
    operands: list[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """It is laid out as the first operand of its shape is."""
    for x in operands:
        if x.shape == shape and x.device == device:
            return torch.empty_like(x, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def compute(
    prepared: Prepared, operands: list[Tensor], shape: Sequence[int], extras: Extras
) -> Tensor:
    how, call, narrow, dtype = prepared
    result = empty_result(operands, shape, dtype, call.device)
    if not result.numel():
        return result
    accepted = call.compute(how, operands, result, extras, narrow)
    # Asking a GPU waits for it, which is worth while only where there is a limit to pass.
    if how.limit != NO_LIMIT and not accepted:
        raise ValueError(
            f"with overflow={call.options.overflow!r} in this format, an exact result must be "
            f"below 2^{how.limit}, and one of {how.operation.name} is not"
        )
    return result
