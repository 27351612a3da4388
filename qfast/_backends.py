"""Which build of the kernels runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from ._loader import missing_reason, native

# None stands for the default.
chosen_backend: ContextVar[str | None] = ContextVar("qfast_backend", default=None)


def backends() -> list[str]:
    """The backends that this machine can run, best first, from: avx512, avx2, neon, scalar."""
    return [name for name, usable in native.builds() if usable]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run on one of `backends()` inside the block, in this thread.

    Every backend gives the same bits. The environment variable QFAST_BACKEND sets the default.
    """
    token = chosen_backend.set(check_backend(name))
    try:
        yield
    finally:
        chosen_backend.reset(token)


def check_backend(name: object, source: str = "backend") -> str:
    if missing_reason:
        raise RuntimeError(missing_reason)
    if not isinstance(name, str):
        raise TypeError(f"a backend is named by a string, got {type(name).__name__}")
    if name not in backends():
        raise ValueError(
            f"{source} {name!r} is unknown or not usable here. Choose from: {', '.join(backends())}"
        )
    return name


@cache
def default_backend() -> str:
    best = next(iter(backends()), "")
    return check_backend(os.environ.get("QFAST_BACKEND") or best, "QFAST_BACKEND")
