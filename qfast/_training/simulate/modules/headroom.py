"""Keeps the calls inside a large model away from the end of a chunk of CPython's frame stack.

That stack grows in chunks of 16 KiB, and frees each as soon as it is empty. A function that is
called right at a chunk's end therefore maps, faults in and unmaps memory every time. Our wrappers
deepen the stack, and at some depths of the caller that makes `generate` a third slower.
"""

from collections.abc import Callable
from typing import Any

from qfast._torch import never_compiled_alone

FEWEST_MODULES = 32  # in a model whose call is worth a mapping of its own


def with_headroom(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# A frame of just over 64 KiB gets a chunk of 128 KiB, and leaves the rest to its callees.
with_headroom.__code__ = with_headroom.__code__.replace(co_stacksize=8200)
never_compiled_alone(calls=False)(with_headroom)
