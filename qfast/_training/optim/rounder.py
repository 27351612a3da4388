"""The optimizer's roundings. Random bits depend only on the seed, step, parameter and role."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from qfast._ops.randomness import key_tensor

from ..casts.cast import Cast, is_stochastic, round_maybe_sparse


class Rounder:
    def __init__(self, seed: int | None) -> None:
        self.seed = seed

    def __call__(self, cast: Cast, x: Tensor, place: tuple[Any, ...], out: Tensor) -> Tensor:
        """`place` is the step, the parameter's index and the role. A sparse `x` ignores `out`."""
        seed = self.key(place) if is_stochastic(cast) else None
        if x.layout != torch.strided:
            return round_maybe_sparse(cast, x, seed=seed)
        return cast._into(x, out, seed)

    def key(self, place: tuple[Any, ...]) -> int:
        if self.seed is None:
            # Ranks often have different torch seeds, but replicas must round alike without
            # communicating. So a distributed run uses a fixed seed.
            together = torch.distributed.is_available() and torch.distributed.is_initialized()
            self.seed = 0 if together else int(key_tensor(None, None, "cpu")) % 2**64
        text = " ".join(map(str, (self.seed, *place)))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
