"""Which backend runs a call."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from . import cuda as _cuda
from .loader import cuda_missing_reason, missing_reason, native

CPU = torch.device("cpu")

# None stands for the default.
chosen_backend: ContextVar[str | None] = ContextVar("qfast_backend", default=None)


class FallbackWarning(RuntimeWarning):
    """A device that has compiled kernels is running on the slower portable backend."""


FallbackWarning.__module__ = "qfast"


def backends() -> list[str]:
    """Those that can run here, best first, from: cuda, avx512, avx2, neon, scalar, portable."""
    return [*(["cuda"] if cuda_unavailable() is None else []), *_cpu_builds(), "portable"]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run on one of `backends()` inside the block, in this thread.

    Tensors on a device that it does not serve keep their default. Every backend gives the same
    bits. The environment variable QFAST_BACKEND sets the default.
    """
    token = chosen_backend.set(check_backend(name))
    try:
        yield
    finally:
        chosen_backend.reset(token)


def check_backend(name: object, source: str = "backend") -> str:
    if not isinstance(name, str):
        raise TypeError(f"a backend is named by a string, got {type(name).__name__}")
    # Only a name that may be CUDA's touches the driver.
    if name in (*_cpu_builds(), "portable") or name in backends():
        return name
    reason = cuda_unavailable() if name == "cuda" else missing_reason
    raise ValueError(
        f"{source} {name!r} is unknown or not usable here{f': {reason}' if reason else ''}. "
        f"Choose from: {', '.join(backends())}"
    )


def backend_for(device: torch.device, chosen: str | None = None) -> str:
    """Warns, once for each reason, where the portable backend stands in for a compiled one."""
    backend, reason = choose(device, chosen)
    if reason:
        _warn_once(device.type, reason)
    return backend


def choose(device: torch.device, chosen: str | None = None) -> tuple[str, str | None]:
    """The backend, with the reason if it is a fallback."""
    chosen = chosen or _from_environment()
    if chosen == "portable" or not (device == CPU or _is_nvidia(device)):
        return "portable", None
    if device == CPU:
        builds = _cpu_builds()
        return (chosen if chosen in builds else next(iter(builds), "portable")), missing_reason
    reason = cuda_unavailable(device)
    return ("portable" if reason else "cuda"), reason


def cuda_unavailable(device: torch.device | None = None) -> str | None:
    """Why the CUDA kernels cannot run on a GPU, which by default is the current one."""
    if device is None:
        if not (_is_nvidia(torch.device("cuda")) and torch.cuda.is_available()):
            return "torch sees no NVIDIA GPU"
        if reason := cuda_missing_reason():
            return reason
        device = torch.device("cuda", torch.cuda.current_device())
    return cuda_missing_reason() or _unusable(device)


@cache
def _unusable(device: torch.device) -> str | None:
    reason = _cuda.unusable_reason(device)
    return reason and (
        f"its CUDA kernels do not run on {device} ({reason}). Install qfast again on this machine, "
        "with an nvcc that the driver supports"
    )


def _is_nvidia(device: torch.device) -> bool:
    # ROCm's devices are called "cuda" too.
    return device.type == "cuda" and torch.version.hip is None


def _cpu_builds() -> list[str]:
    return [] if missing_reason else [name for name, usable in native.builds() if usable]


@cache
def _from_environment() -> str | None:
    name = os.environ.get("QFAST_BACKEND")
    return check_backend(name, "QFAST_BACKEND") if name else None


@cache
def _warn_once(device_type: str, reason: str) -> None:
    warnings.warn(
        f"qfast is using its portable backend for {device_type} tensors, which is exact but slow: "
        f"{reason}. Setting QFAST_BACKEND=portable silences this",
        FallbackWarning,
        stacklevel=2,
    )
