"""Rounds and unscales the parameters' gradients, once each, however the calls are ordered.

Both happen in place, so `p.grad` does not always carry the current loss scale. What it carries is
known in one of three ways:

- From `unscale_` until a step or a scaled backward pass, every gradient is unscaled, even one that
  the caller has since clipped, replaced or added to.
- A step notes the scale in an attribute of each gradient, so the note is dropped with the tensor.
  Writing to the tensor voids the note, except for the next scaled backward pass, which adds to the
  gradient and so must still rescale it.
- Any other gradient is new, and has the scale of the last backward pass.
"""

import math
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from qfast._ops.randomness import key_tensor
from qfast._ops.sharded import on_any_rank
from qfast._torch import adds_to_gradients, is_plain, version_of

from ..casts.cast import Cast, is_stochastic
from ..casts.saturation import overflows
from .loss_scale import LossScale
from .rounder import Rounder
from .working_copies import wide_dtype

_NOTE = "_qfast_scale_and_version"


@dataclass(slots=True)
class _Gradient:
    values: Tensor
    scale: float
    is_new: bool  # whether it has yet to be rounded
    is_assumed: bool = False  # whether its scale is only taken to be that of the last pass


class Gradients:
    def __init__(self, cast: Cast | None, scale: LossScale, rounder: Rounder) -> None:
        self.cast, self._scale, self._round = cast, scale, rounder
        # False once a loss is scaled in a compiled or CUDA graph, which never calls `reopen`.
        self.sees_every_pass = True
        self._scale_of_new: float | None = None
        self._current: dict[Tensor, _Gradient] = {}
        self._overflowed = False
        # From `unscale_` on: each parameter that it saw, with the gradient that it had.
        self._unscaled: dict[Tensor, weakref.ref[Tensor] | None] = {}
        # For a 16-bit gradient: the tensor, its version, and its unscaled values in float32.
        self._wide: dict[Tensor, tuple[Tensor, int, Tensor]] = {}
        self._left: dict[Tensor, float] = {}  # the scale that the last step left each with
        self.awaits_scaled_loss = False  # whether no loss has been scaled since the last step
        self._hooks: list[RemovableHandle] = []

    def reopen(self, parameters: Iterable[Tensor], scale: float) -> None:
        """A backward pass is about to add to the gradients, so they must carry its scale."""
        parameters, left, self._left = list(parameters), self._left, {}
        adds = adds_to_gradients(parameters)
        with torch.no_grad():
            for p in parameters if adds else ():
                if p.grad is not None:
                    carried = self._of(p).scale
                    carried = carried if p in self._unscaled else left.get(p, carried)
                    if carried != scale:
                        p.grad.mul_(scale / carried)
                    vars(p.grad).pop(_NOTE, None)
        if adds or self._were_dropped():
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
                "with a loss_scale, call optimizer.scale(loss).backward(). For several optimizers, "
                "or Hugging Face's Trainer, see docs/optimizer.md"
            )
        if self.cast is not None or self._scale.is_used:
            _separate(indices)
        self._current = {p: self._of(p) for p in indices}
        if outer_scale is not None:
            self._remove(outer_scale)
        if self._unscaled and self._overflowed:
            return True
        places = {
            p: (step, index, "grad", evaluation)
            for p, index in indices.items()
            if p not in self._unscaled
        }
        if self.awaits_scaled_loss and any(self._current[p].is_assumed for p in places):
            warnings.warn(
                "these gradients are divided by the loss scale, but optimizer.scale has not been "
                "called since the last step. Call optimizer.scale(loss).backward()",
                stacklevel=2,
            )
        if self._scale.dynamic and self._any_overflows(places):
            return True
        for p in places:
            gradient = self._current[p]
            if gradient.is_new and self.cast is not None:
                values = gradient.values
                gradient.values = self._round(self.cast, values, places[p], out=values)
                if gradient.values is not values and values is p.grad:
                    p.grad = gradient.values
            gradient.is_new = False
        return False

    def unscale(self, every: list[tuple[int, Tensor]], step: int, keeps_wide: bool = False) -> None:
        """Rounds and unscales in place. `keeps_wide` also keeps a 16-bit gradient in float32, which
        the step uses unless the caller has changed the gradient, so that nothing underflows."""
        if self.cast is None and not self._scale.is_used:
            return
        try:
            self._overflowed = self.round([(i, p) for i, p in every if p.grad is not None], step)
            for p, gradient in self._current.items():
                if p in self._unscaled:
                    continue
                values, wide = gradient.values, None
                if keeps_wide and values.dtype != wide_dtype(values):
                    wide = values.to(wide_dtype(values)).div_(gradient.scale)
                _unscale_in_place(gradient)
                if wide is not None:
                    self._wide[p] = values, version_of(values), wide
                if p.requires_grad and p.is_leaf:
                    self._hooks.append(p.register_post_accumulate_grad_hook(self._on_backward))
            if self._current:
                self._unscaled = {
                    p: None if p.grad is None else weakref.ref(p.grad) for _, p in every
                }
            self._current = {}
        except BaseException:
            self.close(failed=True)
            raise

    def hand_over(self, working: Mapping[Tensor, Tensor]) -> None:
        """Gives each working copy its parameter's gradient, unscaled."""
        for p, copy in working.items():
            gradient = self._current.get(p)
            if gradient is None:
                copy.grad = None
            elif p in self._wide and self._is_untouched(p):
                copy.grad = self._wide[p][2]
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
            left = {p: gradient.scale for p, gradient in self._current.items()}
            self.forget()
            if self._scale.is_used and self.sees_every_pass:
                self._left = left
                self.awaits_scaled_loss = self.awaits_scaled_loss or not failed

    def forget(self) -> None:
        self._unscaled, self._current, self._scale_of_new = {}, {}, None
        self._wide, self._left = {}, {}
        while self._hooks:
            self._hooks[-1].remove()
            self._hooks.pop()

    def _on_backward(self, _: Tensor) -> None:
        """Handles a backward pass after `unscale_` that did not call `reopen`.

        If it adds to the unscaled gradients, as a penalty does, they still count as unscaled. If
        they were dropped, or the pass may have been scaled unseen, its gradients count as new.
        """
        if not (self._scale.is_used and self.sees_every_pass) or self._were_dropped():
            # The hooks stay for now, since autograd is going through them.
            self._unscaled, self._wide = {}, {}

    def _were_dropped(self) -> bool:
        kept = (p.grad is not None and had() is p.grad for p, had in self._unscaled.items() if had)
        return not any(kept)

    def _is_untouched(self, p: Tensor) -> bool:
        values, version, _ = self._wide[p]
        return p.grad is values and version_of(values) == version

    def _of(self, p: Tensor) -> _Gradient:
        values: Any = p.grad
        if p in self._unscaled:
            return _Gradient(values, 1.0, False)
        scale, is_new, version = getattr(values, _NOTE, (1.0, True, None))
        if version == version_of(values):
            return _Gradient(values, scale, is_new)
        return _Gradient(values, self._scale_of_new or self._scale.value, True, True)

    def _remove(self, outer_scale: Tensor) -> None:
        """Divides by a GradScaler's scale as a fused kernel does: in float32 or wider, with the
        result left in `p.grad` too."""
        for gradient in self._current.values():
            given = gradient.values
            gradient.values = given.to(wide_dtype(given)).div_(outer_scale.to(given.device))
            if gradient.values is not given:
                given.copy_(gradient.values)

    def _any_overflows(self, places: Mapping[Tensor, tuple[Any, ...]]) -> bool:
        flags: dict[Tensor, Tensor] = {}
        by_device: dict[Any, list[Tensor]] = {}
        for p in places:
            gradient = self._current[p]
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
            # Make it NaN: once unscaled, a gradient that overflowed the cast would look in range.
            for p, flag in flags.items():
                values = self._current[p].values
                values.mul_(torch.where(flag, math.nan, 1.0).to(values.dtype))
        return True


def _separate(parameters: Iterable[Tensor]) -> None:
    """Autograd may give two parameters one gradient, which would be unscaled in place twice."""
    addresses = set()
    for p in parameters:
        if (gradient := p.grad) is not None and is_plain(gradient):
            if gradient.data_ptr() in addresses or 0 in gradient.stride():
                p.grad = gradient = gradient.clone()
            addresses.add(gradient.data_ptr())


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
