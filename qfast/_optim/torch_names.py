"""The private names of torch that the optimizers and `Quantizer` rely on.

tests/test_optimizer_torch_names.py checks the behaviour behind each.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.optim import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])

# The attributes in which an optimizer keeps its hooks: those before a call, and those after it.
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
SAVE_HOOKS = ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
LOAD_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")

# A scheduler warns unless its optimizer has this attribute by the scheduler's first step.
HAS_STEPPED = "_opt_called"

# If an optimizer has this attribute, GradScaler leaves unscaling and skipping to its step. For the
# length of that step it sets the two others: the scale, or None once unscaled, and a count.
UNSCALES_ITSELF = "_step_supports_amp_scaling"
GRAD_SCALE, FOUND_INF = "grad_scale", "found_inf"

_RUNS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__
# These wrap a step without changing it: to note the call, or to keep the compiler out.
_ONLY_WRAP = ("torch.optim.lr_scheduler", "torch._dynamo.eval_frame")

_MARK = "qfast_watched"


def step_without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    """A step that somebody else has wrapped comes as it is, and so still runs the global hooks."""
    function = getattr(optimizer.step, "__func__", optimizer.step)
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        if function.__code__ is _RUNS_HOOKS:
            return partial(function.__wrapped__, optimizer)
        if function.__globals__.get("__name__") not in _ONLY_WRAP:
            break
        function = function.__wrapped__
    return optimizer.step


def not_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which would import the compiler before it is needed."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def is_traced(x: Tensor) -> bool:
    """Whether `x` stands for the tensors of later runs. Before torch 2.13, `is_compiling` can be
    false while the backward pass of an operator is traced."""
    return torch.compiler.is_compiling() or (type(x) is not Tensor and is_fake(x))


def version_of(x: Tensor) -> int:
    """It changes when `x` is written to. An inference tensor has no such counter."""
    return 0 if x.is_inference() else x._version


def called_from(module: str) -> bool:
    """Whether code of this module, or of one inside it, is among the callers."""
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{module}."):
            return True
        frame = frame.f_back
    return False


def backward_pass_id() -> int:
    """Of the pass whose node is running, on whichever thread. It is -1 outside any."""
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Callable[[], None]) -> None:
    """The running pass calls this as it ends. A pass that fails only lets go of it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def mark_nested_passes() -> None:
    """Autograd hands this mark to each pass that the running node starts, on whichever thread that
    pass runs, and clears it when the node returns."""
    torch._C._stash_obj_in_tls(_MARK, True)


def in_marked_pass() -> bool:
    return torch._C._is_key_in_tls(_MARK)


def child_slots(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The module's own dict. Unlike `named_children`, it lists a child under each of its names."""
    return module._modules


class ConvertingModule(torch.nn.Module):
    """A module that has a say in what `to`, `half` and the like do to its tensors."""

    def __init__(self) -> None:
        if not hasattr(torch.nn.Module, "_apply"):
            raise RuntimeError(f"torch {torch.__version__} converts modules in an unknown way")
        super().__init__()

    def _converted(self, convert: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return convert(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        return super()._apply(partial(self._converted, fn), *args, **kwargs)
