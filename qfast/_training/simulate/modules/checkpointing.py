"""Makes activation checkpointing recompute under the simulation that saw the first pass.

A recomputation runs during the backward pass, outside every module's forward. By then the
simulation may have been removed or replaced. So each change is logged, and the entry is kept as
long as a checkpoint from before it is alive.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from qfast._torch import backward_pass_id, is_first_run_of_a_checkpoint

from ..frames.attachment import Attachment
from ..frames.origins import mark
from ..policies.rules import Assignment
from .interceptor import active_mode

Function = Callable[..., Any]


class _Moment:
    """A point in the log. It links only forward, so the part that no checkpoint needs is freed."""

    # The next change: a module, the assignment that it had until then, and the following moment.
    change: tuple[Module, Assignment | None, "_Moment"] | None = None


_now = _Moment()
_replaying = threading.local()


def note_change(module: Module, before: Assignment | None) -> None:
    """Logs that a module's assignment is about to change. The caller holds `scope.lock`."""
    global _now
    later = _Moment()
    _now.change, _now = (module, before, later), later


def is_replaying() -> bool:
    return getattr(_replaying, "moment", _now) is not _now


def recomputing(
    attached: Callable[[Module], Any], function: Function, args: Sequence[Any]
) -> Function:
    """Wraps `function` so that any later call runs under the simulation and frame of this moment.

    `attached(module)` is a context that gives the module's attachment.
    """
    mode, moment = active_mode(), getattr(_replaying, "moment", _now)
    frame = None if mode is None else mode.frame
    origins = [frame.origin(x) if frame and isinstance(x, Tensor) else None for x in args]
    products, made_in = () if frame is None else frame.counter().products, backward_pass_id()

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with _as_at(moment, attached):
            if frame is None:
                return function(*args, **kwargs)
            # The arguments come back detached, and a parameter among them as a plain tensor.
            for x, origin in zip(args, origins, strict=False):
                if origin is not None and frame.origin(x).kind != origin.kind:
                    mark(x, origin, frame.held())
            inner = frame.inside(frame.module, frame.assignment)
            if is_first_run_of_a_checkpoint(made_in):
                inner.continues = frame
            inner.products = products
            return inner.run(function, *args, **kwargs)

    return recompute


@contextmanager
def _as_at(moment: _Moment, attached: Callable[[Module], Any]) -> Iterator[None]:
    """Gives each module the assignment that it had at `moment`, for this thread alone."""
    then: dict[Module, Assignment | None] = {}
    change, thread = moment.change, threading.get_ident()
    while change is not None:
        then.setdefault(change[0], change[1])
        change = change[2].change
    with ExitStack() as undo:
        _put(undo, vars(_replaying), "moment", moment)
        for module, assignment in then.items():
            attachment: Attachment = undo.enter_context(attached(module))
            _put(undo, attachment.replays, thread, assignment)
        yield


def _put(undo: ExitStack, table: dict[Any, Any], key: Any, value: Any) -> None:
    was = partial(table.__setitem__, key, table[key]) if key in table else partial(table.pop, key)
    table[key] = value
    undo.callback(was)
