"""The modes through which a block sees each operator.

A dispatch mode does the rounding. It is below autograd and torch's composite functions, so nothing
that torch computes gets past it. Each operator's schema says what is a view and what is written.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qfast._ops.tracing import is_tracing
from qfast._torch import (
    RoundingMode,
    decomposed,
    derivative_formula,
    dispatch_modes,
    function_modes,
    is_reflected_division,
    modes_disabled,
    wrap_checkpoints,
)

from ..observe.eager import run_eagerly
from .calls import Call
from .operations import OPERATIONS, with_whole_numbers
from .operators import describe
from .record import Record
from .unit import Unit

Function = Callable[..., Any]

# Modules that only pass a call on, and so do not say whose call it is.
_RELAYS = ("torch.", "qfast._torch.", "qfast._training.simulate.modules.", f"{__package__}.")
_EXITS = frozenset(("item", "tolist", "numpy", "__array__", "__float__"))
# torch builds these from arithmetic, and rounding that would change the answer.
_PREDICATES = frozenset(("isfinite", "isclose"))
# torch builds these from counts and positions that it holds in floats.
_WITH_COUNTS = frozenset(("quantile", "nanquantile", "nanmean", "cov", "corrcoef"))
_SEEN_WHOLE = _EXITS | _PREDICATES | _WITH_COUNTS | {"__setitem__", "__rdiv__"}
_FOUR = frozenset(("add", "sub", "rsub", "mul", "div"))
# The numbers in these derivatives are those of the forward pass. Any other's are torch's own.
_WITH_USERS_NUMBERS = re.compile("(Foreach)?(Add[a-z]*|Baddbmm|Sub|Rsub|Mul|Div|Lerp|Xlogy)Back")


class Block(NamedTuple):
    unit: Unit
    record: Record


class _Operators(RoundingMode):
    """A thread has one at most. An inner block takes it over, so nothing is rounded twice."""

    block: Block | None = None
    _reciprocal: tuple[Tensor, Tensor] | None = None  # the last one of `number / x`, and its x

    def is_on(self) -> bool:
        return self.block is not None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.block is None:
            return func(*args, **kwargs)
        if isinstance(func, self.higher_order):
            raise ValueError(
                f"arithmetic cannot see inside {func.__name__}. Write it out in Python"
            )
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass turns it into operators on plain tensors
        op, caller = describe(func), inspect.currentframe().f_back  # type: ignore[union-attr]
        with modes_disabled():
            if op.is_composite:  # only inference mode shows these whole
                with self:
                    return decomposed(func, args, kwargs)
            if op.is_view and op.stem != "lift_fresh":
                return func(*args, **kwargs)
            call = Call(*self.block, op, func, args, kwargs)
            if op.namespace == "qfast" or _is_qfasts(caller):
                return call.leave_out("qfast's own functions round only as they are told")
            if "c10d" in op.namespace:
                return call.leave_out("it runs among several processes")
            if op.stem.removeprefix("foreach_") in OPERATIONS and op.stem not in OPERATIONS:
                return self._one_by_one(call)
            if is_reflected_division(caller):
                return self._number_over_tensor(call)
            if op.name == "add" and call.written and _is_step_count(args[0], caller):
                return call.leave_out("it counts an optimizer's steps")
            formula = derivative_formula(caller) if op.stem in _FOUR else ""
            if formula and not _WITH_USERS_NUMBERS.match(formula):  # a mean's count, a root's 2
                return call.computed(partial(with_whole_numbers, op.stem))
            return call.run()

    def _one_by_one(self, call: Call) -> Any:
        """An operator on lists of tensors, which optimizers use on a GPU."""
        op, args, kwargs = call.op, call.args, call.kwargs
        lists = [x for x in args if isinstance(x, list)]
        if len({len(each) for each in lists}) != 1 or op.outs or op.stem == "foreach_addcmul":
            return call.run()
        single = getattr(torch.ops.aten, op.stem.removeprefix("foreach_") + "_" * bool(op.written))
        with self:
            results = [
                single(*[x[i] if isinstance(x, list) else x for x in args], **kwargs)
                for i in range(len(lists[0]))
            ]
        return None if op.written else results

    def _number_over_tensor(self, call: Call) -> Any:
        """torch runs `number / x` as `x.reciprocal() * number`, which would round twice.

        This is for where the function mode is off, as in a hook of the backward pass.
        """
        if call.op.stem == "reciprocal":
            self._reciprocal = call.original(), call.args[0]
            return self._reciprocal[0]
        pair, div = self._reciprocal, torch.ops.aten.div.Tensor
        if pair is None or call.op.stem != "mul" or call.args[0] is not pair[0]:
            return call.run()
        if isinstance(call.args[1], Tensor):  # forward-mode autograd's own product
            return call.run()
        self._reciprocal = None
        return Call(call.unit, call.record, describe(div), div, (call.args[1], pair[1]), {}).run()


class _Functions(TorchFunctionMode):
    """Sees what no operator shows. Any such mode also turns off the fused paths of `eval()`."""

    def __init__(self, operators: _Operators) -> None:
        self.operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, block = getattr(func, "__name__", ""), self.operators.block
        kwargs = kwargs or {}
        if block is not None and is_tracing():
            raise RuntimeError("torch.jit.trace cannot record arithmetic. Trace outside the block")
        if block is None or name not in _SEEN_WHOLE or _is_qfasts(inspect.currentframe()):
            return func(*args, **kwargs)
        if name in _PREDICATES:
            with rounding_as(None):
                return func(*args, **kwargs)
        if name == "__rdiv__" and type(args[1]) in (int, float):
            return torch.div(args[1], args[0])  # a reciprocal's gradient overflows far sooner
        if name in _WITH_COUNTS:
            with rounding_as(None):
                op = describe(getattr(torch.ops.aten, name).default)
                return Call(*block, op, func, args, kwargs).whole()
        if name in _EXITS and args[0].is_floating_point():
            block.record.add(name.strip("_"), "it takes values to where torch does not see them")
        elif (
            name == "__setitem__" and args[0].is_floating_point() and type(args[2]) in (int, float)
        ):
            with rounding_as(None):  # torch would first round the number to the dtype
                args = (*args[:2], block.unit.number(args[2]))
                if problem := block.unit.check_number("setitem", args[2], args[0].dtype):
                    block.record.add("setitem", problem)
        return func(*args, **kwargs)


def _is_qfasts(frame: FrameType | None) -> bool:
    """Whether one of qfast's own functions has made the call, such as `pack` or an optimizer."""
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith("torch.nn.modules."):
            return False
        if not module.startswith(_RELAYS):
            return module.startswith("qfast.")
        frame = frame.f_back
    return False


def _is_step_count(x: Tensor, frame: FrameType | None) -> bool:
    """Whether a running optimizer keeps its count in `x`. Rounded, the count would stall."""
    while frame is not None and x.numel() == 1:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(owner, torch.optim.Optimizer):
            return any(state.get("step") is x for state in owner.state.values())
        frame = frame.f_back
    return False


def _operators() -> _Operators | None:
    return next((mode for mode in dispatch_modes() if isinstance(mode, _Operators)), None)


@contextmanager
def rounding_as(block: Block | None) -> Iterator[None]:
    """Has this thread's operators rounded as `block` says, or for None not at all."""
    mode = _operators()
    with ExitStack() as undo:
        if mode is None and block is not None:
            _follow_checkpoints()
            mode = _Operators()
            undo.callback(run_eagerly(mode))
            undo.enter_context(mode)
        if mode is not None:
            # A backward pass keeps the dispatch mode, but runs with the function mode off.
            if block is not None and not any(isinstance(m, _Functions) for m in function_modes()):
                undo.enter_context(_Functions(mode))
            undo.callback(setattr, mode, "block", mode.block)
            mode.block = block
        yield


@cache
def _follow_checkpoints() -> None:
    wrap_checkpoints(_recomputing)


def _recomputing(function: Function, _: Sequence[Any]) -> Function:
    """A checkpoint recomputes as it first ran, wherever the backward pass is by then."""
    mode = _operators()
    block = None if mode is None else mode.block

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with rounding_as(block):
            return function(*args, **kwargs)

    return recompute
