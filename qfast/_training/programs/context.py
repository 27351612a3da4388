"""`arithmetic`, and the handle that it returns."""

import threading
from contextlib import AbstractContextManager
from typing import Any, Self

from qfast._torch import in_compiled_call, never_compiled_alone
from qref._formats import AnyAccumulator

from ..casts.cast import CastSpec
from ..simulate.modules.interceptor import active_mode
from .modes import Block, rounding_as
from .record import Coverage, Record
from .unit import Unit


class Arithmetic:
    """What `arithmetic` returns. It may be entered many times, and by several threads."""

    def __init__(self, fmt: CastSpec, accumulator: AnyAccumulator | str | None = None) -> None:
        self._block = Block(Unit(fmt, accumulator), Record())
        self._open: dict[int, list[AbstractContextManager[None]]] = {}  # by thread

    def coverage(self) -> Coverage:
        """What has been rounded once, in steps or only at the end, and what has been left out."""
        return self._block.record.coverage()

    @never_compiled_alone(calls=False)
    def __enter__(self) -> Self:
        _refuse_compiled()
        if active_mode() is not None:
            raise RuntimeError(
                "arithmetic cannot be entered inside a simulated or observed module. Remove the "
                "simulation, or give its policy ops=('elementwise', 'reduction')"
            )
        scope = rounding_as(self._block)
        scope.__enter__()
        self._open.setdefault(threading.get_ident(), []).append(scope)
        return self

    def __exit__(self, *exception: Any) -> None:
        scopes = self._open[threading.get_ident()]
        scope = scopes.pop()
        if not scopes:
            del self._open[threading.get_ident()]
        scope.__exit__(None, None, None)


Arithmetic.__module__ = "qfast"


@never_compiled_alone(calls=False)
def arithmetic(fmt: CastSpec, accumulator: AnyAccumulator | str | None = None) -> Arithmetic:
    """A `with` block in which this thread's floating-point torch operations round to `fmt`.

    `+`, `-`, `*`, `/`, `sqrt`, `exp`, `log` and `tanh` are rounded once, from their exact values.
    Sums and matrix products go through the accumulator. Any other function has its result rounded.
    A Python number is first rounded to the format, and a tensor is taken as it is.

    Args:
        fmt: an unscaled format, or a `Cast` of one.
        accumulator: as in `matmul`, or its text. By default each addition of a sum is rounded to
            `fmt`, in index order and in the cast's mode, and products are exact.
    """
    _refuse_compiled()
    return Arithmetic(fmt, accumulator)


@never_compiled_alone(calls=False)
def _refuse_compiled() -> None:
    if in_compiled_call():
        raise RuntimeError(
            "arithmetic cannot be entered inside compiled code. Put the block around the call of "
            "the compiled function, which then runs uncompiled"
        )
