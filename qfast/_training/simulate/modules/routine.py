"""A short way through the usual eager call: of an inner module that has run before, with no hooks
and no listener of its own. Nothing new would be recorded of the module itself."""

from typing import Any

from torch import Tensor
from torch.nn import Linear, Module, functional
from torch.nn.functional import linear

from qfast._torch import (
    modes_disabled,
    never_compiled_alone,
    only_calls_forward,
    only_mode,
    own_parameters,
)

from ..frames.attachment import Attachment
from ..frames.frame import Frame
from ..frames.held import hold, may_hold
from ..operators.repeats import form_of
from .interceptor import Interceptor, run_in

DECLINED = object()

# None if another library has already replaced it.
_IS_TORCHS = getattr(Linear.forward, "__globals__", {}).get("__name__") == Linear.__module__
_LINEAR_FORWARD = Linear.forward if _IS_TORCHS else None


@never_compiled_alone(calls=False)
def run(module: Module, attachment: Attachment, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of the forward of the module's class, or DECLINED if the call is not routine."""
    mode, opened = _open(module, attachment, args, kwargs)
    if mode is None:
        return opened
    try:
        mode.frame = opened
        return type(module).forward(module, *args, **kwargs)
    finally:
        mode.frame = opened.outer


@never_compiled_alone(calls=True)
def _open(
    module: Module, attachment: Attachment, args: Any, kwargs: dict[str, Any]
) -> tuple[Interceptor | None, Any]:
    """The mode and the call's frame, or else None and what `run` is to return."""
    assignment, mode = attachment.assignment, only_mode()
    if assignment is None or not assignment.has_run or type(mode) is not Interceptor:
        return None, DECLINED
    if attachment.listener is not None or attachment.replays or not only_calls_forward(module):
        return None, DECLINED
    outer = mode.frame
    if outer.module is module:
        return None, DECLINED
    # torch's own linear layer makes just one call, and so needs no frame.
    if type(module) is Linear and Linear.forward is _LINEAR_FORWARD and functional.linear is linear:
        y = _linear(module, assignment.repeats, outer, args) if not kwargs else None
        if y is not None:
            return None, y
    if may_hold(module, attachment):
        hold(outer.table, module)
    frame = Frame(module, assignment, outer, outer.table, run_in)
    frame.opener = "method"
    return mode, frame


def _linear(layer: Linear, repeats: dict[Any, Any], outer: Frame, args: Any) -> Tensor | None:
    own = own_parameters(layer)
    if len(args) != 1 or "weight" in vars(layer) or "bias" in vars(layer):
        return None
    weight, bias = own.get("weight"), own.get("bias", DECLINED)
    with modes_disabled():
        repeat = repeats.get(form_of(outer, args[0], weight, bias))
        return None if repeat is None else repeat.run(args[0], weight, bias)
