"""Whether a call is being recorded by `torch.jit.trace` or the ONNX exporter."""

import sys

import torch

from .._torch import evaluated_while_tracing


def is_tracing() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined]


@evaluated_while_tracing  # the compiler takes torch's own answer to be false
def exporting_to_onnx() -> bool:
    # torch.onnx is slow to import, and cannot be exporting if nobody has.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
