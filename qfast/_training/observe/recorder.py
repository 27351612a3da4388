"""The listener that feeds the statistics. It changes no value and draws from no generator."""

import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._ops.sharded import local_part
from qfast._torch import backward_pass_id, modes_disabled

from ..casts.cast import UNROUNDED, Cast
from ..casts.gradients import on_gradient
from ..casts.quantizer import Quantizer
from ..simulate.frames.attachment import assignment_of
from ..simulate.frames.listener import Listener, ModuleCall
from ..simulate.frames.site import is_dense_float
from ..simulate.operands.geometry import C
from ..simulate.operands.layout import Dims, has_tensor_scale
from ..simulate.policies.policy import Policy
from ..simulate.products.product import UNSIMULATED, Product
from ..simulate.products.rotation import as_rounded
from .statistics import TensorStatistics

# With no gradient these may take a fused path, whose bits differ from those of their parts.
_FUSING = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)

_lock = threading.RLock()  # autograd and DataParallel add statistics from their own threads


class _Pass(threading.local):
    """Which of the two runs in `_run_both_ways` this thread is in, if any."""

    in_parts = fused = False


_pass = _Pass()


class Key(NamedTuple):
    module: str
    op: str
    role: str


class Recorder(Listener):
    def __init__(self, candidates: list[Cast]) -> None:
        self.candidates, self.has_tensor_scale = candidates, any(map(has_tensor_scale, candidates))
        self.statistics: dict[Key, TensorStatistics] = {}
        self.active = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.candidates, self.active = state["candidates"], state["active"]
        self.has_tensor_scale = any(map(has_tensor_scale, self.candidates))
        # Version 0.1.0 pickled the statistics as "tallies".
        self.statistics = state["tallies" if "tallies" in state else "statistics"]

    def read(self) -> dict[Key, TensorStatistics]:
        """A snapshot of the statistics, which later calls of the model do not change."""
        with _lock:
            settled = {}
            for key, stats in self.statistics.items():
                stats.settle()
                settled[key] = copy.copy(stats)
                settled[key].effects = list(map(copy.copy, stats.effects))
            return settled

    def reset(self) -> None:
        with _lock:
            self.statistics = {}

    def run_module(
        self, frame: ModuleCall, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if _pass.fused:
            return forward(*args, **kwargs)
        if _may_fuse(frame):
            return _run_both_ways(frame, forward, args, kwargs)
        module, x = frame.module, args[0] if args else kwargs.get("x")
        if not (isinstance(module, Quantizer) and isinstance(x, Tensor) and is_dense_float(x)):
            return frame.run(forward, *args, **kwargs)
        self._record(frame, "quantizer", "output", module.forward_cast, None, x)
        y = frame.run(forward, *args, **kwargs)
        return self._watch(frame, "quantizer", "grad_output", module.backward_cast, None, y, True)

    def operand(
        self, frame: ModuleCall, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        self._record(frame, op, name, product.cast(index), product.dims(index, C), x)
        cast = getattr(product.policy, f"grad_{product.roles[index]}")
        return self._watch(frame, op, f"grad_{name}", cast, None, x, False)

    def bias(self, frame: ModuleCall, op: str, cast: Cast | None, bias: Tensor) -> None:
        self._record(frame, op, "bias", cast, None, bias)

    def result(
        self, frame: ModuleCall, op: str, policy: Policy, name: str, y: Tensor, dims: Dims | None
    ) -> Tensor:
        self._record(frame, op, name, policy.output, None, y)
        return self._watch(frame, op, f"grad_{name}", policy.grad_output, dims, y, True)

    def fused_attention(
        self, frame: ModuleCall, call: Callable[..., Tensor], qkv: list[Tensor]
    ) -> Tensor:
        for index, name in reversed(list(enumerate("QKV"))):
            x, last = qkv[index], qkv[index].ndim - 1
            summed, kept = (last - 1, last) if name == "V" else (last, last - 1)
            self._record(frame, "attention", name, None, Dims((summed,), (kept,)), x)
            qkv[index] = self._watch(frame, "attention", f"grad_{name}", None, None, x, False)
        return self.result(frame, "attention", UNSIMULATED, "output", call(*qkv), None)

    def _watch(
        self,
        frame: ModuleCall,
        op: str,
        role: str,
        cast: Cast | None,
        dims: Dims | None,
        x: Tensor,
        copies: bool,
    ) -> Tensor:
        key = Key(frame.listener_name, op, role)
        return on_gradient(x, partial(self._add, key, cast, dims), copies)

    def _record(
        self, frame: ModuleCall, op: str, role: str, cast: Cast | None, dims: Dims | None, x: Tensor
    ) -> None:
        # A forward pass that runs inside a backward pass is a checkpoint's recomputation.
        if backward_pass_id() == -1:
            self._add(Key(frame.listener_name, op, role), cast, dims, x)

    def _add(self, key: Key, cast: Cast | None, dims: Dims | None, x: Tensor) -> Tensor:
        if not self.active or x.layout != torch.strided:
            return x
        with _lock, torch.no_grad(), modes_disabled():
            if key not in self.statistics:
                self.statistics[key] = TensorStatistics()
            values = local_part(x.detach())
            if dims is not None and dims.rotation is not None:
                values, dims = as_rounded(values, dims)
            # A function is not measured, since another call might change its state or draw.
            in_use = None if cast is None or cast.fmt is None else _as_used(cast, values)
            self.statistics[key].add(values, dims, in_use, self.candidates)
        return x


def _as_used(cast: Cast, x: Tensor) -> Cast | None:
    """With a scale that has state replaced by its value, which changes no state."""
    if cast._state is None:
        return cast
    cast = cast._for(x, records=False)
    if cast is UNROUNDED:
        return None
    # As a tensor, so that the cast prints the same at each step.
    return cast._given(torch.as_tensor(getattr(cast, cast._stateful_option()), dtype=torch.float64))


def _may_fuse(frame: ModuleCall) -> bool:
    module = frame.module
    if _pass.in_parts or not isinstance(module, _FUSING) or module.training:
        return False
    if any(map(assignment_of, module.modules())):
        return False
    return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))


def _run_both_ways(
    frame: ModuleCall, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Runs a module unfused for the statistics, and again as torch would, for the result."""
    try:
        _pass.in_parts = True
        frame.run(forward, *args, **kwargs)
        _pass.fused = True
        with modes_disabled():
            return forward(*args, **kwargs)
    finally:
        _pass.in_parts = _pass.fused = False
