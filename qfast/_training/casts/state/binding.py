"""Gives a cast the state of one operand. The cast finds its scale when it meets the tensor."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qfast._ops.sharded import local_part
from qfast._ops.tracing import is_tracing
from qfast._plan.dtypes import get_format
from qfast._torch import (
    counted_in_this_graph,
    evaluated_while_tracing,
    is_plain,
    modes_disabled,
    transforms_active,
)

from ..cast import UNROUNDED, Cast, call
from ..stateful import Learned, is_frozen
from .slots import LEAST, DelayedSlot, LearnedSlot, Slot, StaticSlot, scale_for
from .store import GRADIENTS, Key, Table, role_in, tables
from .summary import Summary, finite_amax

_library = torch.library.Library("qfast", "FRAGMENT")
# Compiled code reaches the state through these, as it runs. A graph therefore has no guard on the
# state, and a CUDA graph cannot hold them. Their step is `stamp` plus `later`.
_library.define(
    "scale_of(Tensor x, Tensor handle, str key, Tensor stamp, int later, bool training, "
    "bool in_backward, Tensor? parameter) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
# It claims to write to `token` so that it is not dropped, and takes the results to come after them.
_library.define(
    "end_step(Tensor(a!) token, Tensor handle, bool training, Tensor[] results) -> ()",
    tags=[torch.Tag.cudagraph_unsafe],
)


class Operand:
    """What a bound cast has in place of its `Static`, `Delayed` or `Learned`."""

    def __init__(
        self, table: Table, key: Key, step: Any, later: int, training: bool, in_backward: bool
    ) -> None:
        """`step` is a number, or in compiled code the store's stamp."""
        self.table, self.key, self.step, self.later = table, key, step, later
        self.training, self.in_backward = training, in_backward

    def _resolve(self, cast: Cast, x: Tensor, records: bool = True) -> Cast:
        """The cast with the scale for `x`. With `records`, the state takes note of `x`."""
        if is_frozen():
            return cast._given(_frozen(self.table, self.key))
        if is_compiling():
            return cast._given(self.asked(x, None))
        options = (self.training, self.in_backward, records)
        scale = _scale(self.table, self.key, x, self.step, *options)
        if isinstance(scale, Tensor):
            scale = _positive(scale.detach(), x)
        return UNROUNDED if scale is None else cast._given(scale)

    def asked(self, x: Tensor, parameter: Tensor | None) -> Tensor:
        where = (self.table.handle, self.key, self.step, self.later)
        return torch.ops.qfast.scale_of(
            x.detach(), *where, self.training, self.in_backward, parameter
        )


def bound(table: Table, key: Key, cast: Cast, training: bool) -> Cast:
    store, in_backward = table.store, role_in(key) in GRADIENTS
    step: Tensor | int
    if is_compiling() and not is_frozen():
        step, later = store.stamp, counted_in_this_graph(store.stamp, 0)
    else:
        step, later = 0 if is_compiling() else store.step_of_this_call(), 0
    return cast._with("_state", Operand(table, key, step, later, training, in_backward))


def in_pass(cast: Cast | None, name: str) -> Cast | None:
    """The cast with other state, for a backward pass that rounds other values."""
    if cast is None or cast._state is None:
        return cast
    own = cast._state
    operand = Operand(own.table, f"{own.key} {name}", own.step, own.later, own.training, True)
    return cast._with("_state", operand)


def settled(cast: Cast) -> Cast:
    """A bound cast as an ordinary one, if its scale is static and known. That is quicker to call,
    and the weight cache can keep its results."""
    operand = cast._state
    if is_compiling() or operand.table.store.seen is not None:
        return cast
    ready = getattr(operand.table.slots.get(operand.key), "ready", None)
    return ready if ready is not None and ready.fmt is cast.fmt else cast  # a KV cache's may differ


def end_step(table: Table, training: bool, results: Any) -> None:
    store = table.store
    if not store.has_steps or is_frozen():
        return
    if not is_compiling():
        store.end_step(training)
        return
    counted_in_this_graph(store.stamp, 1)
    torch.ops.qfast.end_step(store.token, table.handle, training, _tensors(results))


def _tensors(x: Any) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x.detach()] if x.layout == torch.strided and type(x) is Tensor else []
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, (tuple, list)) else ()
    return [found for part in parts for found in _tensors(part)]


def _frozen(table: Table, key: Key) -> Any:
    slot = table.slots.get(key)
    is_learned = isinstance(slot, LearnedSlot)
    scale = slot and (slot.has_started if is_learned else slot.scale)  # type: ignore[attr-defined]
    if not scale:
        raise RuntimeError(
            f"{table.describe(key)} has no scale yet for an exported graph to keep. Calibrate first"
        )
    return slot.parameter if is_learned else scale  # type: ignore[union-attr]


def _scale(
    table: Table, key: Key, x: Tensor, step: int, training: bool, in_backward: bool, records: bool
) -> Any:
    """A number, or a learned scale's parameter. None leaves the tensor unrounded."""
    store, slot = table.store, table.slot(key)
    records = records and (in_backward or store.is_first_run())
    with modes_disabled(), torch.no_grad():
        if store.seen is not None and slot.is_open_to_calibration():
            if records:
                method = getattr(slot.cast._state, "method", "max")
                seen = store.seen.setdefault((table.index, key), Summary(method != "max"))
                seen.add(_values(slot, x))
            return None
        if isinstance(slot, LearnedSlot):
            if slot.is_open_to_calibration():
                seen = Summary(False)
                seen.add(_values(slot, x))
                slot.load(slot.calibrated(seen))
                slot.is_local = not slot.is_open_to_calibration()
            return slot.parameter
        if not x.numel():
            return 1.0
        if isinstance(slot, StaticSlot):
            if not slot.scale:
                raise RuntimeError(_uncalibrated(table, key, in_backward))
            return slot.scale
        assert isinstance(slot, DelayedSlot)
        scale = slot.scale if in_backward else slot.scale_at(step)
        records = records and training and store.seen is None
        if records or not scale:
            values = _values(slot, x)
            amax = finite_amax(values) if values.numel() else values.new_zeros(())
            if records:
                store.note((table.index, key), amax)
        return scale or scale_for(slot.cast, float(amax))


def _values(slot: Slot, x: Tensor) -> Tensor:
    x = x.detach()
    if x.layout != torch.strided:
        return (x.coalesce() if x.is_sparse else x).values()
    x = local_part(x)
    if not is_plain(x):
        reason = "under torch.func" if transforms_active() else f"on {x.device}, or in a subclass"
        raise RuntimeError(
            f"{slot.cast._state!r} cannot read a tensor's values {reason}. Calibrate or run the "
            "model outside it first, and then use evaluation mode"
        )
    return x


def _uncalibrated(table: Table, key: Key, in_backward: bool) -> str:
    start = "sim.calibrate(batches" if table.store.averages else "qfast.calibrate(model, batches"
    end = ") with batches that reach it"
    end = ", loss=...), since only a backward pass meets it" if in_backward else end
    return (
        f"{table.describe(key)} has a Static scale that no calibration has reached. Call "
        f"{start}{end}, or load a saved state"
    )


def _scale_of(
    x: Tensor,
    handle: Tensor,
    key: str,
    stamp: Tensor,
    later: int,
    training: bool,
    in_backward: bool,
    parameter: Tensor | None,
) -> Tensor:
    table = tables[int(handle)]
    step = int(stamp) + later
    if step >= table.store.step:
        step = max(table.store.step_of_this_call(), table.store.step - 1)
    scale = _scale(table, key, x, step, training, in_backward, True)
    if parameter is not None:
        return parameter.clone()
    return torch.tensor(scale, dtype=torch.float64, device="cpu")


def _fake_scale(x: Tensor, *arguments: Any) -> Tensor:
    if arguments[-1] is not None:
        return torch.empty_like(arguments[-1])
    return x.new_empty((), dtype=torch.float64, device="cpu")


def _end_step(_: Tensor, handle: Tensor, training: bool, __: list[Tensor]) -> None:
    tables[int(handle)].store.end_step(training)


_library.impl("scale_of", _scale_of, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::scale_of", _fake_scale, lib=_library)
_library.impl("end_step", _end_step, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::end_step", lambda *_: None, lib=_library)


def learning(cast: Cast, x: Tensor, own: Tensor | None = None) -> tuple[Cast, Tensor]:
    """For a bound cast with a learned scale: that cast with the scale's value, and `x` as a tensor
    whose gradient trains the scale. Whatever rounds it must pass its gradient straight through.

    `own` is what a module now has in the place of the parameter.
    """
    if not isinstance(cast.scale, Learned):
        return cast, x
    operand: Operand = cast._state
    table, key = operand.table, operand.key
    if is_frozen():
        value = _frozen(table, key)
        if own is None and is_tracing():  # it takes no parameter of another owner as a constant
            value = value.data
        return cast._given(_positive((value if own is None else own).detach(), x)), x
    if not is_compiling():
        parameter = _scale(table, key, x, 0, operand.training, False, True)
        if parameter is None:
            return UNROUNDED, x
        parameter = parameter if own is None else own
        value = parameter.detach().clone()
    elif key in table.slots:
        parameter = table.slots[key].parameter if own is None else own  # type: ignore[attr-defined]
        value = operand.asked(x, parameter.detach())
    else:
        raise RuntimeError(
            "a Learned scale does not exist yet, and compiled code cannot make a parameter. "
            "Calibrate before compiling"
        )
    given = cast._given(_positive(value, x))
    if torch.is_grad_enabled():
        x = _Stepped.apply(x, parameter, value, given, cast.scale.scale_gradient)
    return given, x


def _positive(value: Tensor, x: Tensor) -> Tensor:
    """An optimizer may step past zero."""
    return value.abs().clamp(min=LEAST).to(x.device)


class _Stepped(torch.autograd.Function):
    """An identity with the derivatives of learned step size quantization."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, parameter: Tensor, value: Tensor, cast: Cast, scaled: bool) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], inputs[2])
        ctx.cast, ctx.scaled = inputs[3]._with("scale", 1.0), inputs[4]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, value), cast, gradient = ctx.saved_tensors, ctx.cast, gradients[0]
        wide = torch.promote_types(x.dtype, torch.float32)
        quotient = x.detach().to(wide) / _positive(value, x).to(wide)
        q, (low, high) = call(cast, quotient, dtype=wide), _range(str(cast.fmt), cast.zero_point)
        inside = (quotient > low) & (quotient < high) | (cast.overflow == "ignore")
        total = (gradient * torch.where(inside, q - quotient, q)).sum()
        total = total / math.sqrt(max(x.numel(), 1) * high) if ctx.scaled else total
        total = total.to(value.device, value.dtype) * value.sign()
        return gradient * inside, total, None, None, None


@evaluated_while_tracing  # limits are fractions, which some versions of the compiler cannot follow
def _range(text: str, zero_point: float | None) -> tuple[float, float]:
    fmt, zero = get_format(text), zero_point or 0
    return float(fmt.min - zero), float(fmt.max - zero)
