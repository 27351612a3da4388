"""Whether a call may go straight to a kernel, past torch's dispatcher, which costs microseconds."""

import sys

import torch

from ._torch import evaluated_while_tracing, is_plain, transforms_active, unobserved

__all__ = [
    "evaluated_while_tracing",
    "exporting_to_onnx",
    "is_plain",
    "is_tracing",
    "transforms_active",
    "unobserved",
]


def is_tracing() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined]


@evaluated_while_tracing  # the compiler takes torch's own answer to be false
def exporting_to_onnx() -> bool:
    # torch.onnx is slow to import, and cannot be exporting if nobody has.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
