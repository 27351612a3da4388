"""All the state of one simulation or one `Quantizer`: its steps, and agreement among ranks."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from qfast._torch import (
    after_backward_pass,
    backward_pass_id,
    is_first_run_of_a_checkpoint,
    modes_disabled,
    wrap_checkpoints,
)
from qfast._training.text_table import printable

from ..cast import Cast
from ..stateful import Delayed, Learned, Static
from .slots import DelayedSlot, LearnedSlot, Slot, new_slot
from .summary import Summary

# An operand is known by its product, a slash, and its role with any suffix after a space.
Key = str
Place = tuple[int, Key]  # with the index of its table, which is the same on every rank

GRADIENTS = ("grad_output", "grad_input", "grad_weight", "backward")

tables: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()
# In the order of their making. A set's order would differ among ranks, which must exchange in step.
_stepping: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()
_numbers, _channels = itertools.count(), itertools.count()


def role_in(key: Key) -> str:
    return key.rpartition("/")[2].partition(" ")[0]


class Table:
    """The state of one module's operands. `casts` has those of its roles that have state."""

    basis = ""  # names any rotation, since a scale does not carry over to another

    def __init__(
        self, store: "Store", name: str, casts: dict[str, Cast], device: torch.device | None
    ) -> None:
        self.store, self.name, self.casts, self.device = store, name, casts, device
        self.slots: dict[Key, Slot] = {}
        self.index = len(store.tables)
        store.tables.append(self)
        self._register()

    def _register(self) -> None:
        number = next(_numbers)
        # A compiled graph takes this as an input, so identical modules can share a graph.
        self.handle, tables[number] = _number(number), self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()
        for slot in self.slots.values():
            self.follow(slot)

    def cast_of(self, key: Key) -> Cast | None:
        return self.casts.get(role_in(key))

    def slot(self, key: Key) -> Slot:
        if key not in self.slots:
            cast = self.cast_of(key)
            assert cast is not None
            slot = self.slots[key] = new_slot(cast, self.device)
            self.follow(slot)
            if isinstance(slot, LearnedSlot) and self.store.gave_parameters:
                self.store.gave_parameters = False
                warnings.warn(
                    f"the Learned scale of {self.describe(key)} is new since parameters() was "
                    "called, so no optimizer trains it. Call parameters() after calibrating on "
                    "batches that reach it, or after load_state_dict",
                    stacklevel=2,
                )
        return self.slots[key]

    def copy_from(self, other: "Table") -> None:
        for key, slot in other.slots.items():
            if self.cast_of(key) is not None:
                self.slot(key).load(slot.stored())

    def follow(self, slot: Slot) -> None:
        """Has the ranks agree on a learned scale after each backward pass that reaches it."""
        if isinstance(slot, LearnedSlot) and slot.parameter.requires_grad:
            hook = partial(_after_gradient, weakref.ref(self), weakref.ref(slot))
            slot.parameter.register_post_accumulate_grad_hook(hook)

    def describe(self, key: Key) -> str:
        product, _, operand = key.rpartition("/")
        place = "" if product in ("", "weight") else f" of the product {product!r}"
        return printable(f"the {operand} cast{place} in {self.name}")


def _after_gradient(table: Callable[[], Any], slot: Callable[[], Any], _: Tensor) -> None:
    own, learned = table(), slot()
    if own and learned and (own.store.averages or learned.is_local) and _syncs(learned):
        own.store.join_backward_pass().is_due = True


class _Pass:
    """A running backward pass. Only its final callback refers to it, so a failure frees it."""

    def __init__(self, store: "Store") -> None:
        self.store, self.is_due = store, False
        self.amaxes: dict[Place, Tensor] = {}

    def end(self) -> None:
        self.store.running = None
        if self.is_due:
            self.store.end_backward_pass(self.amaxes)


class Store:
    """A step is one outermost call. Within it a delayed scale stays as it is."""

    def __init__(self, casts: Sequence[tuple[str, Cast]], averages: bool) -> None:
        """`casts` come with their roles. `averages` is true for a simulation, whose learned scales
        are no module's parameters, and so are unknown to DDP."""
        kinds = [cast._state for _, cast in casts]
        forward = [cast._state for role, cast in casts if role not in GRADIENTS]
        self.has_steps = any(isinstance(kind, Delayed) for kind in forward)
        self.is_static = all(isinstance(kind, Static) for kind in kinds)
        self.syncs = any(kind.sync for kind in kinds)
        self.syncs_steps = any(isinstance(kind, Delayed) and kind.sync for kind in kinds)
        self.learns = any(isinstance(kind, Learned) for kind in kinds)
        self.averages, self.gave_parameters = averages, False
        self.tables: list[Table] = []
        self.step = 0  # how many have ended
        self.amaxes: dict[Place, Tensor] = {}  # of the step that is running
        self.seen: dict[Place, Summary] | None = None  # while calibrating
        self._start()

    def _start(self) -> None:
        self.running: Callable[[], _Pass | None] | None = None
        self.channel: int | None = None  # its name among ranks, from their first exchange
        self.rewound: dict[int, int] = {}  # by thread id: the step that it is recomputing
        # `stamp` is the step, for compiled code. It is replaced and never written to, so a graph
        # that has saved it can still tell which step its backward pass belongs to.
        self.stamp, self.token = _number(self.step), _number(0)
        if not self.is_static:
            _follow_checkpoints()
            _stepping[next(_numbers)] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"running": None, "seen": None, "gave_parameters": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def slots(self) -> Iterator[tuple[Place, Slot]]:
        for table in self.tables:
            yield from (((table.index, key), slot) for key, slot in table.slots.items())

    def slot(self, place: Place) -> Any:
        return self.tables[place[0]].slot(place[1])

    def now(self) -> int:
        return self.rewound.get(threading.get_ident(), self.step)

    def step_of_this_call(self) -> int:
        """Another library's checkpoint is not rewound. It most likely recomputes the last step."""
        return self.rewound.get(threading.get_ident(), self.step - (backward_pass_id() != -1))

    def is_first_run(self) -> bool:
        """Whether this is a forward pass, and not a checkpoint's recomputation of one."""
        return backward_pass_id() == -1 and threading.get_ident() not in self.rewound

    def note(self, place: Place, amax: Tensor) -> None:
        amaxes = self.amaxes
        if backward_pass_id() != -1:
            running = self.join_backward_pass()
            amaxes, running.is_due = running.amaxes, True
        amaxes[place] = (
            torch.maximum(amaxes[place].to(amax.device), amax) if place in amaxes else amax
        )

    def end_step(self, training: bool) -> None:
        thread = threading.get_ident()
        if thread in self.rewound:
            self.rewound[thread] += 1
        elif backward_pass_id() == -1:
            amaxes, self.amaxes = self.amaxes, {}
            if self.seen is None and (training or amaxes):
                self._advance(amaxes)
            self.step += 1
        self.stamp = _number(self.now())

    def _advance(self, amaxes: dict[Place, Tensor]) -> None:
        with modes_disabled():
            found = {place: float(amax) for place, amax in amaxes.items()}
            if self.syncs_steps:
                own = {place: found[place] for place in found if _syncs(self.slot(place))}
                for place, each in self.gathered(own, "amaxes").items():
                    found[place] = max(each)
            for place, amax in found.items():
                slot: DelayedSlot = self.slot(place)
                slot.advance(amax, self.step)

    def join_backward_pass(self) -> _Pass:
        """The running pass. One that is nested in it, as a reentrant checkpoint's is, joins it."""
        running = self.running and self.running()
        if running is None:
            running = _Pass(self)
            after_backward_pass(running.end)
            self.running = weakref.ref(running)
        return running

    def end_backward_pass(self, amaxes: dict[Place, Tensor]) -> None:
        if self.seen is not None:
            return
        self._advance(amaxes)
        if self.learns and is_distributed():
            with torch.no_grad(), modes_disabled():
                self._average()

    def _average(self) -> None:
        """Every rank sums the same numbers in the same order, and so gets the same bits."""
        learned = [(p, s) for p, s in self.slots() if isinstance(s, LearnedSlot) and _syncs(s)]
        own = {(p, "start"): float(s.parameter) for p, s in learned if s.is_local}
        for place, slot in learned if self.averages else ():
            if slot.parameter.grad is not None:
                own[place, "gradient"] = float(slot.parameter.grad)
        for (place, what), each in self.gathered(own, "learned").items() if learned else ():
            slot = self.slot(place)
            if what == "start":
                slot.load(torch.tensor(sum(each) / len(each), device="cpu"))
                continue
            if slot.parameter.grad is None:
                slot.parameter.grad = torch.zeros_like(slot.parameter)
            slot.parameter.grad.fill_(sum(each) / dist.get_world_size())

    def gathered(self, own: dict[Any, Any], subject: str) -> dict[Any, list[Any]]:
        """Each key's values on the ranks that have it. A rank may not have reached an expert."""
        every: list[Any] = [(None, own)]
        if is_distributed():
            self.channel = next(_channels) if self.channel is None else self.channel
            every *= dist.get_world_size()
            with torch.inference_mode(False):
                dist.all_gather_object(every, ((self.channel, subject), own))
        if len({label for label, _ in every}) > 1:
            raise RuntimeError(
                "the ranks are exchanging different scales. Each must calibrate and run the same "
                "simulations and quantizers in the same order. Otherwise give the scales sync=False"
            )
        merged: dict[Any, list[Any]] = {}
        for _, each in every:
            for key, value in each.items():
                merged.setdefault(key, []).append(value)
        return merged


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _syncs(slot: Slot) -> bool:
    return slot.cast._state.sync and is_distributed()


def _number(value: int) -> Tensor:
    with torch.inference_mode(False), modes_disabled():
        return torch.tensor(value, device="cpu")


@cache
def _follow_checkpoints() -> None:
    wrap_checkpoints(_recomputing)


def _recomputing(function: Callable[..., Any], _: Sequence[Any]) -> Callable[..., Any]:
    """Wraps a checkpointed function, so that it is recomputed in the step that it first ran in."""
    steps = {store: store.now() for store in list(_stepping.values())}
    made_in = backward_pass_id()

    def recompute(*args: Any, **kwargs: Any) -> Any:
        if is_first_run_of_a_checkpoint(made_in):
            return function(*args, **kwargs)
        thread = threading.get_ident()
        before = {store: (store.rewound.get(thread), store.stamp) for store in steps}
        try:
            for store, step in steps.items():
                store.rewound[thread], store.stamp = step, _number(step)
                if backward_pass_id() != -1:
                    store.join_backward_pass()
            return function(*args, **kwargs)
        finally:
            for store, (outer, stamp) in before.items():
                store.rewound.pop(thread, None)
                store.rewound |= {} if outer is None else {thread: outer}
                store.stamp = stamp

    return recompute if steps else function
