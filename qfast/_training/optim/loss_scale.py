"""Static and dynamic loss scales."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from qref._formats import check_int

from ..casts.watch import watch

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


_FACTOR = "_qfast_factor"


class Factor:
    """What a loss has been multiplied by, and for which optimizers."""

    def __init__(self, value: float, scales: list["LossScale"]) -> None:
        self.value, self.scales = value, scales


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

    def apply(self, loss: Tensor) -> tuple[Tensor, "Factor"]:
        """The scaled loss, and what it has been multiplied by."""
        factor: Factor | None = getattr(loss, _FACTOR, None)
        if factor is not None and self not in factor.scales:
            return self._share(loss, factor), factor
        self.applied, factor = True, Factor(self.value, [self])
        if not self.is_used:
            return loss, factor
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.value
        if self.dynamic and scaled.requires_grad:
            watch(scaled)
        if scaled.requires_grad:
            setattr(scaled, _FACTOR, factor)
        return scaled, factor

    def _share(self, loss: Tensor, factor: "Factor") -> Tensor:
        """Optimizers that share a loss must agree on its scale. Dynamic ones take the lowest."""
        both_dynamic = self.dynamic and factor.scales[0].dynamic
        if not both_dynamic and (
            self.dynamic or factor.scales[0].dynamic or self.value != factor.value
        ):
            raise ValueError(
                "another optimizer has scaled this loss by a different loss_scale. Give both the "
                "same number, or both a dynamic scale"
            )
        self.applied, value = True, min(self.value, factor.value)
        scaled = loss * (value / factor.value)
        factor.value, factor.scales = value, [*factor.scales, self]
        good_steps = min(scale.good_steps for scale in factor.scales)
        for scale in factor.scales:
            scale.value, scale.good_steps = value, good_steps
        setattr(scaled, _FACTOR, factor)
        return scaled

    def resume(self, value: float, good_steps: int, skipped_steps: int) -> None:
        """Takes stored counters, and the stored value if dynamic. A static scale keeps its own."""
        self.good_steps, self.skipped_steps = good_steps, skipped_steps
        if self.dynamic and value == 1 != self.dynamic.initial:
            warnings.warn(
                "the dynamic loss scale resumes at 1, as it does from a state that had no loss "
                "scale. To start higher, first set the state's ['qfast']['loss_scale']",
                stacklevel=4,
            )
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
