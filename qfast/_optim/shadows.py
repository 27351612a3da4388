"""Has an optimizer work on other tensors in place of some of its parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _swap(optimizer: Optimizer, pairs: Mapping[Tensor, Tensor]) -> None:
    # Assigning to `.data` instead would cut a parameter off from DDP's hooks when its dtype
    # changed.
    for group in optimizer.param_groups:
        group["params"][:] = [pairs.get(p, p) for p in group["params"]]
    entries = list(optimizer.state.items())
    optimizer.state.clear()
    optimizer.state.update((pairs.get(p, p), state) for p, state in entries)


@contextmanager
def standing_in(optimizer: Optimizer, shadows: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Inside, each value has the place and the state of its key."""
    if not shadows:
        yield
        return
    _swap(optimizer, shadows)
    try:
        yield
    finally:
        _swap(optimizer, inverse(shadows))


def inverse(shadows: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    return {shadow: p for p, shadow in shadows.items()}
