"""Static and dynamic loss scales."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from qref._formats import check_int

from .watch import watch

# A dynamic scale stays between these, so that it and its reciprocal are ordinary float32 numbers.
_LEAST, _GREATEST = 2.0**-100, 2.0**100


def check_real(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low < float(value) < high:
        raise ValueError(f"{name} must lie between {low:g} and {high:g}, got {value}")
    return float(value)


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that starts at `initial`. A step that overflows is skipped and multiplies it by
    `backoff`. `interval` good steps in a row multiply it by `growth`."""

    initial: float = 2.0**16
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000

    def __post_init__(self) -> None:
        check_real("initial", self.initial, 0, math.inf)
        check_real("growth", self.growth, 1, math.inf)
        check_real("backoff", self.backoff, 0, 1)
        check_int("interval", self.interval, 1, 2**63 - 1)


DynamicScale.__module__ = "qfast.optim"


class LossScale:
    def __init__(self, setting: Any) -> None:
        if isinstance(setting, str) and setting != "dynamic":
            raise ValueError(
                f"loss_scale must be a number, 'dynamic' or a DynamicScale, got {setting!r}"
            )
        setting = DynamicScale() if isinstance(setting, str) else setting
        self.dynamic = setting if isinstance(setting, DynamicScale) else None
        start = self.dynamic.initial if self.dynamic else 1 if setting is None else setting
        self.value = check_real("loss_scale", start, 0, math.inf)
        self.good_steps = self.skipped_steps = 0
        self.applied = False  # whether any loss has been scaled

    @property
    def is_used(self) -> bool:
        return self.dynamic is not None or self.value != 1

    def apply(self, loss: Tensor) -> Tensor:
        self.applied = True
        if not self.is_used:
            return loss
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.value
        if self.dynamic and scaled.requires_grad:
            watch(scaled)
        return scaled

    def resume(self, value: float, good_steps: int, skipped_steps: int) -> None:
        """A static scale stays what it was set to."""
        self.good_steps, self.skipped_steps = good_steps, skipped_steps
        if self.dynamic:
            self.value = value

    def back_off(self) -> bool:
        """Returns whether the scale could still fall."""
        assert self.dynamic
        before, self.good_steps = self.value, 0
        self.value = max(self.value * self.dynamic.backoff, _LEAST)
        return self.value < before

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.dynamic and self.good_steps >= self.dynamic.interval:
            self.value, self.good_steps = min(self.value * self.dynamic.growth, _GREATEST), 0
