"""Whether a call may go straight to a kernel, past torch's dispatcher, which costs microseconds."""

import sys
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, TypeVar

import torch
from torch import _C
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _bits(*names: str) -> int:
    keys = filter(None, map(_C._parse_dispatch_key, names))
    return reduce(or_, (_C.DispatchKeySet(key).raw_repr() for key in keys))


# Any other key means that memory alone does not tell the values, or that someone is watching.
_OTHER_KEYS = ~_bits(
    "ADInplaceOrView",
    *(
        kind + device
        for kind in ("", "Autograd", "Autocast")
        for device in ("CPU", "CUDA", "HIP", "MPS", "XPU", "MTIA", "PrivateUse1")
    ),
)


def is_plain(x: object) -> bool:
    """An ordinary strided tensor whose values are in memory."""
    return type(x) in _PLAIN_TYPES and not _C._dispatch_keys(x).raw_repr() & _OTHER_KEYS  # type: ignore[arg-type]


def is_tracing() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined]


def transforms_active() -> bool:
    """Inside torch.func, or forward-mode differentiation."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def unobserved() -> bool:
    """No tracer, mode or transform needs to see an operator."""
    return not (
        _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or transforms_active()
    )


def evaluated_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the cost of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@evaluated_while_tracing  # the compiler takes torch's own answer to be false
def exporting_to_onnx() -> bool:
    # torch.onnx is slow to import, and cannot be exporting if nobody has.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
