"""One operand's state, for each kind of scale."""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from qfast._ops.codes.packed import pack
from qref._formats import Scaled

from ..cast import Cast, is_stochastic
from ..stateful import Delayed, Learned, Static
from .summary import Summary

# A scale stays a normal float32, with a reciprocal that is one too.
LEAST, _MOST = 2.0**-126, 2.0**126
_KEPT_CHANGES = 256


def qmax(cast: Cast) -> float:
    return float(cast.fmt.max - (cast.zero_point or 0))


def scale_for(cast: Cast, amax: float) -> float:
    """The scale, or the tensor scale, at which the format's largest value stands for `amax`."""
    if not amax:
        return 1.0
    if isinstance(cast.fmt, Scaled):
        one = torch.tensor([[min(amax, _MOST)]], dtype=torch.float32, device="cpu")
        packed: Any = pack(one, cast.fmt)
        return max(float(packed.tensor_scale), LEAST)
    return min(max(amax / qmax(cast), LEAST), _MOST)


class Slot(ABC):
    """Its stored tensor has a fixed shape, and is zero until the slot is set."""

    field = "scale"  # the name of that tensor

    def __init__(self, cast: Cast) -> None:
        self.cast = cast
        self.is_foreseen = False  # made with the simulation, and so in every state that it saves

    @abstractmethod
    def stored(self) -> Tensor: ...

    @abstractmethod
    def load(self, value: Tensor) -> None: ...

    @abstractmethod
    def is_open_to_calibration(self) -> bool:
        """What training has found is kept."""

    @abstractmethod
    def calibrated(self, seen: Summary) -> Tensor:
        """The value to `load`."""


class StaticSlot(Slot):
    scale = 0.0
    ready: Cast | None = None  # the cast with that scale. The weight cache knows it by its id

    def stored(self) -> Tensor:
        return _tensor(self.scale)

    def load(self, value: Tensor) -> None:
        self.scale = float(value)
        self.ready = self.cast._given(self.scale) if self.scale else None

    def is_open_to_calibration(self) -> bool:
        return True

    def calibrated(self, seen: Summary) -> Tensor:
        cast, limit = self.cast, seen.amax
        kind: Static = cast._state

        def rounded(values: Tensor, limit: float) -> Tensor:
            nearest = {"rounding": "nearest_even", "generator": None} if is_stochastic(cast) else {}
            return cast._given(scale_for(cast, limit))(values, dtype=values.dtype, **nearest)

        if kind.percentile is not None:
            limit = seen.percentile(kind.percentile)
        elif kind.method == "mse" and limit:
            limit = seen.least_error(rounded)
        return _tensor(scale_for(cast, limit))


class DelayedSlot(Slot):
    field = "history"

    def __init__(self, cast: Cast) -> None:
        super().__init__(cast)
        self.history: deque[float] = deque([0.0] * cast._state.steps, cast._state.steps)
        self.scale = 0.0
        # A backward pass, or a recomputation, may come after later steps. Each entry is a scale
        # that has been replaced, and the last step that used it.
        self._earlier: deque[tuple[int, float]] = deque()
        self._forgotten = -1

    def stored(self) -> Tensor:
        return _tensor(list(self.history))

    def load(self, value: Tensor) -> None:
        self.history.extend(value.tolist())
        self._update()

    def is_open_to_calibration(self) -> bool:
        return not self.scale

    def calibrated(self, seen: Summary) -> Tensor:
        return _tensor([*list(self.history)[1:], seen.amax])

    def advance(self, amax: float, step: int) -> None:
        before = self.scale
        self.history.append(amax)
        self._update()
        if self.scale != before:
            self._earlier.append((step, before))
        if len(self._earlier) > _KEPT_CHANGES:
            self._forgotten = self._earlier.popleft()[0]

    def _update(self) -> None:
        amax = max(self.history)
        self.scale = amax and scale_for(self.cast, amax)

    def scale_at(self, step: int) -> float:
        if step <= self._forgotten:
            raise RuntimeError(
                f"a Delayed scale has changed more than {_KEPT_CHANGES} times since the forward "
                "pass that this backward pass belongs to. Run the backward pass sooner"
            )
        scale = self.scale
        for last, earlier in reversed(self._earlier):
            if last < step:
                break
            scale = earlier
        return scale


class LearnedSlot(Slot):
    def __init__(self, cast: Cast, device: torch.device | None) -> None:
        super().__init__(cast)
        with torch.inference_mode(False):
            self.parameter = Parameter(torch.zeros((), dtype=torch.float32, device=device))
        self.has_started = False  # if true, it spares a device the wait for reading the parameter
        self.is_local = False  # whether it started from this rank's tensor alone

    def stored(self) -> Tensor:
        return self.parameter.detach()

    def load(self, value: Tensor) -> None:
        # Through `data`, since a compiled graph that is running may have saved the parameter.
        self.parameter.data.copy_(value)
        self.has_started, self.is_local = bool(value != 0), False

    def is_open_to_calibration(self) -> bool:
        self.has_started = self.has_started or bool(self.parameter != 0)
        return not self.has_started

    def calibrated(self, seen: Summary) -> Tensor:
        start = 2 * seen.total / max(seen.count, 1) / math.sqrt(qmax(self.cast))
        return _tensor(start and min(max(start, LEAST), _MOST))


def new_slot(cast: Cast, device: torch.device | None) -> Slot:
    if isinstance(cast._state, Learned):
        return LearnedSlot(cast, device)
    return DelayedSlot(cast) if isinstance(cast._state, Delayed) else StaticSlot(cast)


def _tensor(value: float | list[float]) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")
