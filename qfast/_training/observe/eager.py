"""Has compiled models run uncompiled while anything is observed, since a graph hides tensors."""

import threading
import weakref
from collections.abc import Callable

from qfast._torch import force_eager

_lock = threading.RLock()


class _Pause:
    """Keeps the compiler off until the last of its observers has ended, in whatever order."""

    def __init__(self, undo: Callable[[], None]) -> None:
        self.undo, self.observers = undo, 0

    def leave(self) -> None:
        with _lock:
            self.observers -= 1
            if not self.observers and self is _pause:
                self.undo()


_pause = _Pause(lambda: None)


def run_eagerly(observer: object) -> Callable[[], None]:
    """Turns the compiler off until the result is called, or `observer` is freed with its model."""
    global _pause
    with _lock:
        was_eager, undo = force_eager()
        if not (was_eager and _pause.observers):
            _pause = _Pause(undo)
        _pause.observers += 1
        end = weakref.finalize(observer, _pause.leave)
        end.atexit = False
        return end
