"""Rounds and unscales the parameters' gradients, once each, however the calls are ordered.

Both happen in place, so `p.grad` does not always carry the current loss scale. What it carries is
known in one of three ways:

- From `unscale_` until a step or a backward pass, every gradient is unscaled, even one that the
  caller has since clipped or replaced.
- A step leaves a note on each gradient, which holds until that tensor is written to. It goes with
  the tensor, however that is dropped.
- Any other gradient is new, and has the scale of the last backward pass.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._cast import Cast, is_stochastic
from .._randomness import key_tensor
from .._saturation import overflows
from .._sharded import on_any_rank
from .._torch import version_of
from .loss_scale import LossScale
from .rounder import Rounder
from .working_copies import wide_dtype

_NOTE = "_qfast_scale_and_version"


@dataclass(slots=True)
class _Gradient:
    values: Tensor
    scale: float
    is_new: bool


class Gradients:
    def __init__(self, cast: Cast | None, scale: LossScale, rounder: Rounder) -> None:
        self.cast, self._scale, self._round = cast, scale, rounder
        # A compiled graph or a CUDA graph runs its backward pass without a word to `reopen`.
        self.sees_every_pass = True
        self._scale_of_new: float | None = None
        self._current: dict[Tensor, _Gradient] = {}
        self._unscaled = self._overflowed = False
        self._hooks: list[RemovableHandle] = []

    def reopen(self, parameters: Iterable[Tensor], scale: float) -> None:
        """A backward pass is about to add to the gradients, so they must carry its scale."""
        with torch.no_grad():
            for p in parameters:
                if p.grad is not None:
                    if (carried := self._of(p.grad).scale) != scale:
                        p.grad.mul_(scale / carried)
                    vars(p.grad).pop(_NOTE, None)
        self.forget()
        self._scale_of_new = scale

    def round(
        self,
        chosen: Iterable[tuple[int, Tensor]],
        step: int,
        evaluation: int = 0,
        outer_scale: Tensor | None = None,
    ) -> bool:
        """Returns whether the step must be skipped. `outer_scale` is a GradScaler's."""
        indices = {p: index for index, p in chosen}
        if indices and self._scale.is_used and not self._scale.applied:
            raise RuntimeError(
                "with a loss_scale, call optimizer.scale(loss).backward(). For Hugging Face's "
                "Trainer, see docs/optimizer.md"
            )
        self._current = {p: self._of(p.grad) for p in indices}
        if outer_scale is not None:
            self._remove(outer_scale)
        if self._unscaled:
            return self._overflowed
        places = {p: (step, index, "grad", evaluation) for p, index in indices.items()}
        if self._scale.dynamic and self._any_overflows(places):
            return True
        for p, gradient in self._current.items():
            if gradient.is_new and self.cast is not None:
                values = gradient.values
                gradient.values = self._round(self.cast, values, places[p], out=values)
                if gradient.values is not values and values is p.grad:
                    p.grad = gradient.values
            gradient.is_new = False
        return False

    def unscale(self, chosen: Iterable[tuple[int, Tensor]], step: int) -> None:
        if self._unscaled or (self.cast is None and not self._scale.is_used):
            return
        try:
            self._overflowed = self.round(chosen, step)
            for p, gradient in self._current.items():
                _unscale_in_place(gradient)
                if p.requires_grad and p.is_leaf:
                    self._hooks.append(p.register_post_accumulate_grad_hook(self._on_backward))
            self._unscaled, self._current = bool(self._current), {}
        except BaseException:
            self.close(failed=True)
            raise

    def hand_over(self, working: Mapping[Tensor, Tensor]) -> None:
        """Gives each working copy its parameter's gradient, unscaled."""
        for p, copy in working.items():
            gradient = self._current.get(p)
            if gradient is None:
                copy.grad = None
            elif gradient.values.dtype == copy.dtype:
                _unscale_in_place(gradient)
                copy.grad = gradient.values
            else:
                # A narrow gradient is widened first, or unscaling would make it underflow.
                wide = gradient.values.to(copy.dtype)
                copy.grad = wide if gradient.scale == 1 else wide.div_(gradient.scale)

    def close(self, failed: bool = False) -> None:
        """Ends a step. The caller may yet use its gradients again, or add to them."""
        if failed or (self._scale.is_used and self.sees_every_pass):
            for gradient in self._current.values():
                note = (gradient.scale, gradient.is_new, version_of(gradient.values))
                setattr(gradient.values, _NOTE, note)
        # A step that failed before it looked at the gradients has left them as they were.
        if self._current or not failed:
            self.forget()

    def forget(self) -> None:
        self._unscaled, self._current, self._scale_of_new = False, {}, None
        while self._hooks:
            self._hooks[-1].remove()
            self._hooks.pop()

    def _on_backward(self, _: Tensor) -> None:
        # The hooks stay for now, since autograd is going through them.
        self._unscaled = False

    def _of(self, values: Any) -> _Gradient:
        if self._unscaled:
            return _Gradient(values, 1.0, False)
        scale, is_new, version = getattr(values, _NOTE, (1.0, True, None))
        if version == version_of(values):
            return _Gradient(values, scale, is_new)
        return _Gradient(values, self._scale_of_new or self._scale.value, True)

    def _remove(self, outer_scale: Tensor) -> None:
        """As a fused kernel does: in float32 or wider, with the result left in `p.grad` too."""
        for gradient in self._current.values():
            given = gradient.values
            gradient.values = given.to(wide_dtype(given)).div_(outer_scale.to(given.device))
            if gradient.values is not given:
                given.copy_(gradient.values)

    def _any_overflows(self, places: Mapping[Tensor, tuple[Any, ...]]) -> bool:
        flags: dict[Tensor, Tensor] = {}
        by_device: dict[Any, list[Tensor]] = {}
        for p, gradient in self._current.items():
            cast, key = self.cast if gradient.is_new else None, None
            if is_stochastic(cast):
                key = key_tensor(None, self._round.key(places[p]), p.device)
            flags[p] = overflows(cast, gradient.values, key)
            by_device.setdefault((p.device, getattr(p, "device_mesh", None)), []).append(p)
        found = [
            on_any_rank(torch.stack([flags[p] for p in together]).any(), together[0])
            for together in by_device.values()
        ]
        if not any(found):
            return False
        if self.cast is not None:
            # Once unscaled, such a gradient would look like any other.
            for p, flag in flags.items():
                values = self._current[p].values
                values.mul_(torch.where(flag, math.nan, 1.0).to(values.dtype))
        return True


def _unscale_in_place(gradient: _Gradient) -> None:
    if gradient.scale == 1:
        return
    version = version_of(gradient.values)
    try:
        gradient.values.div_(gradient.scale)
        gradient.scale = 1.0
    except BaseException:
        if version_of(gradient.values) != version:  # the interrupt came after the division
            gradient.scale = 1.0
        raise
