"""The wide tensors that updates are made to, and the rounded parameters that come from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qfast._plan.dtypes import signed_dtype
from qfast._torch import is_plain

from ..casts.cast import Cast
from .rounder import Rounder
from .working_copies import wide_dtype

_LARGE = 8192


@dataclass
class Master:
    values: Tensor
    # When its parameter was last rounded from it, and that parameter's index then. They fix the
    # random bits of that rounding. Version 0.1.0 pickled no index.
    step: int
    index: int | None = None

    def index_or(self, current: int) -> int:
        return current if self.index is None else self.index


class Weights:
    def __init__(self, weight: Cast | None, master: Cast | None, rounder: Rounder) -> None:
        self.weight, self.master, self.rounder = weight, master, rounder
        self.masters: dict[Tensor, Master] = {}

    def working_copy(self, p: Tensor, index: int) -> Tensor:
        """What the optimizer should update for this parameter. It may be the parameter itself."""
        if self.master is None:
            return p if p.dtype == wide_dtype(p) else p.detach().to(wide_dtype(p))
        master = self.masters.get(p)
        if master is None or master.values.shape != p.shape:
            return p.detach().to(wide_dtype(p), copy=True)
        # Round the master again as its last step did. An element of the parameter that differs has
        # been loaded or changed since, and replaces the master's.
        values = master.values
        if values.dtype != p.dtype or values.device != p.device or p.itemsize < 4:
            values = values.to(p.device, wide_dtype(p))
        given = self._rounded(values, master.index_or(index), master.step, torch.empty_like(p))
        if p.is_cpu and is_plain(p) and _are_equal(given, p):
            return values
        return torch.where(given == p, values, p.detach())

    def publish(self, p: Tensor, working: Tensor, index: int, step: int) -> None:
        if self.master is not None:
            self.rounder(self.master, working, (step, index, "master"), out=working)
            self.masters[p] = Master(working, step, index)
        if self.weight is not None or working is not p:
            self._rounded(working, index, step, p)

    def _rounded(self, x: Tensor, index: int, step: int, out: Tensor) -> Tensor:
        if self.weight is None:
            return out.copy_(x)
        return self.rounder(self.weight, x, (step, index, "weight"), out)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """NumPy compares large tensors several times faster than torch does."""
    if a.numel() < _LARGE:
        return torch.equal(a, b)
    bits = signed_dtype(a.itemsize)
    return bool((a.view(bits).numpy() == b.view(bits).numpy()).all())
