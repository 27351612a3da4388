"""Whether a call may go straight to a kernel, past torch's dispatcher, which costs microseconds."""

import torch
from torch import _C
from torch.autograd import forward_ad

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# Any other key means that memory alone does not tell the values, or that someone is watching.
_OTHER_KEYS = ~(
    _C.DispatchKeySet(_C.DispatchKey.CPU)
    .add(_C.DispatchKey.ADInplaceOrView)
    .add(_C.DispatchKey.AutogradCPU)
    .add(_C.DispatchKey.AutocastCPU)
    .raw_repr()
)


def is_plain(x: object) -> bool:
    """An ordinary strided tensor in the CPU's memory."""
    return type(x) in _PLAIN_TYPES and not _C._dispatch_keys(x).raw_repr() & _OTHER_KEYS  # type: ignore[arg-type]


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
