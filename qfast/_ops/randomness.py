"""Where a stochastic rounding gets its random bits."""

import threading
from typing import Any

import torch

from qref._formats import check_seed

from .._backends.choice import CPU
from .._plan.dtypes import dtype_name

INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

_KEYS = (-(1 << 63), (1 << 63) - 1)
_this_thread = threading.local()


def check_sources(
    generator: Any, seed: Any, offset: Any, noise: Any, device: torch.device
) -> tuple[int | None, int]:
    """Return the seed and the offset as ints."""
    if (generator is not None) + (seed is not None) + (noise is not None) > 1:
        raise ValueError("give at most one of generator, seed and noise")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if generator is not None and device.type not in (generator.device.type, "meta"):
        raise ValueError(f"generator is on {generator.device}, but the input is on {device}")
    return check_seed(seed, offset)


def check_noise(noise: Any, shape: tuple[int, ...]) -> None:
    """`noise` is a tensor or an array."""
    if dtype_name(noise.dtype) not in INTEGER_DTYPES:
        raise TypeError(f"noise must have an integer dtype, got {dtype_name(noise.dtype)}")
    if noise.shape != shape:
        raise ValueError(
            f"noise has shape {tuple(noise.shape)}, but the input has shape {tuple(shape)}"
        )


def key_tensor(
    generator: torch.Generator | None, seed: int | None, device: torch.device | str
) -> torch.Tensor:
    """The Philox key as an int64 tensor, which a traced graph draws afresh on each run."""
    if seed is not None:
        signed = seed - (1 << 64) if seed >> 63 else seed
        return torch.full((), signed, dtype=torch.int64, device=device)
    if generator is None:
        return torch.randint(*_KEYS, (), device=device)
    return torch.randint(*_KEYS, (), device=device, generator=generator)


def draw_key(
    generator: torch.Generator | None, seed: int | None, device: torch.device
) -> int | torch.Tensor:
    """A key that is drawn stays on its device."""
    return key_tensor(generator, None, device) if seed is None else seed


def draw_key_unobserved(
    generator: torch.Generator | None, seed: int | None, device: torch.device
) -> int | torch.Tensor:
    """The key of `draw_key`, in half the time on the CPU. Only for use while `unobserved`."""
    if seed is not None or device != CPU:
        return draw_key(generator, seed, device)
    try:
        kept = _this_thread.key
    except AttributeError:
        with torch.inference_mode(False):
            kept = _this_thread.key = torch.empty((), dtype=torch.int64, device=CPU)
    key: int = kept.random_(*_KEYS, generator=generator).item()
    return key % (1 << 64)
