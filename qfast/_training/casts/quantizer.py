"""`Quantizer`: a module that rounds what passes through it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qfast._ops.tracing import exporting_to_onnx
from qfast._torch import ConvertingModule

from .cast import GIVEN, Cast, CastSpec, call
from .clipping import round_clipping_gradient
from .function import Function, as_cast_or_function
from .gradients import rounding_gradient
from .state.binding import bound, end_step, learning, settled
from .state.slots import LearnedSlot
from .state.store import Store, Table
from .state.stored import checked
from .stateful import refuse_learned


class Quantizer(ConvertingModule):
    """Rounds its input with the cast `forward`, and that input's gradient with `backward`.

    Either may be None, or a `function(tensor, axis)`. The forward rounding's derivative is 1, or
    with `clip_gradient` 0 where the input was clipped.

    A tensor that a cast has as a scale or a zero point becomes a buffer, or a
    parameter if it is one, such as `forward_scale`. It follows the module to another device,
    but not to a dtype narrower than float32.

    The state of a `Static`, `Delayed` or `Learned` scale is in the module's `state_dict` too, and
    each call is a step. `qfast.calibrate` calibrates it. Otherwise the module has no state.
    """

    _scales: Table | None = None

    def __init__(
        self,
        forward: CastSpec | Function | None = None,
        backward: CastSpec | Function | None = None,
        *,
        clip_gradient: bool = False,
    ) -> None:
        super().__init__()
        self._casts = {
            "forward": as_cast_or_function("forward", forward, False, "a Quantizer"),
            "backward": as_cast_or_function("backward", backward, True, "a Quantizer"),
        }
        if not isinstance(clip_gradient, bool):
            raise TypeError(f"clip_gradient must be True or False, got {clip_gradient!r}")
        if clip_gradient and getattr(self._casts["forward"], "fmt", None) is None:
            raise ValueError("clip_gradient needs a forward cast, whose format does the clipping")
        self.clip_gradient = clip_gradient
        self._held: list[tuple[str, str]] = []
        for direction, cast in self._casts.items():
            for option in GIVEN:
                value = getattr(cast, option, None)
                if isinstance(value, Tensor):
                    is_parameter = isinstance(value, torch.nn.Parameter)
                    register = self.register_parameter if is_parameter else self.register_buffer
                    register(f"{direction}_{option}", value)  # type: ignore[arg-type]
                    self._held.append((direction, option))
        refuse_learned(
            "backward", self._casts["backward"], "no gradient reaches a gradient's scale"
        )
        self._add_state({d: c for d, c in self._casts.items() if c and c._state is not None})

    def _add_state(self, casts: dict[str, Cast]) -> None:
        if not casts:
            return
        self._scales = Table(Store(list(casts.items()), False), "a Quantizer", casts, None)
        for direction in casts:
            slot = self._scales.slot(direction)
            if isinstance(slot, LearnedSlot):
                self.forward_scale = slot.parameter
        self.register_state_dict_post_hook(_save_state)
        self.register_load_state_dict_pre_hook(_load_state)

    def _learned(self) -> Tensor | None:
        """The learned scale, which a load or a move may have replaced."""
        table: Any = self._scales
        slot = table.slots.get("forward")
        if not isinstance(slot, LearnedSlot):
            return None
        own = self.forward_scale
        is_new = not torch.compiler.is_compiling() and own is not slot.parameter
        if is_new and isinstance(own, torch.nn.Parameter):
            slot.parameter, slot.has_started = own, False
            table.follow(slot)
        return own

    @property
    def forward_cast(self) -> Cast | None:
        return self._current("forward")

    @property
    def backward_cast(self) -> Cast | None:
        return self._current("backward")

    def _current(self, direction: str) -> Cast | None:
        """The cast with the module's present tensors, since `to` or a load may replace them."""
        cast = self._casts[direction]
        for held, option in self._held:
            if held == direction and cast is not None:
                cast = cast._with(option, getattr(self, f"{direction}_{option}"))
        if self._scales is None or cast is None or cast._state is None:
            return cast
        return settled(bound(self._scales, direction, cast, self.training))

    def _converted(self, convert: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Keeps a scale out of 16-bit dtypes, where rounding it would change every result."""
        y = convert(x)
        holds_it = x.is_floating_point() and y.dtype in (torch.float32, torch.float64)
        return y if y.dtype == x.dtype or holds_it else x.to(y.device)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"a Quantizer takes one tensor, got {type(x).__name__}")
        cast = self.forward_cast
        x = rounding_gradient(x, self.backward_cast, copies=cast is None)
        if cast is None:
            return x
        if self._scales is not None:
            cast, x = learning(cast, x, self._learned())
            y = self._round(cast._for(x), x)
            end_step(self._scales, self.training, y)
            return y
        return self._round(cast, x)

    def _round(self, cast: Cast, x: Tensor) -> Tensor:
        if not self.clip_gradient or exporting_to_onnx():
            return call(cast, x)
        return round_clipping_gradient(cast, x)

    def extra_repr(self) -> str:
        casts = [f"{name}={cast!r}" for name, cast in self._casts.items() if cast is not None]
        return ", ".join(casts + ["clip_gradient=True"] * self.clip_gradient)


Quantizer.__module__ = "qfast.nn"


def _unregistered(module: Any, prefix: str) -> dict[str, Any]:
    """The slots that torch knows nothing of, by their keys. As buffers they would follow the module
    to a device, where each use would wait for it."""
    return {
        f"{prefix}{direction}_{slot.field}": slot
        for direction, slot in module._scales.slots.items()
        if not isinstance(slot, LearnedSlot)
    }


def _save_state(module: Quantizer, state: dict[str, Any], prefix: str, _: object) -> None:
    state.update({name: slot.stored() for name, slot in _unregistered(module, prefix).items()})


def _load_state(module: Any, state: dict[str, Any], prefix: str, *report: Any) -> None:
    _, _, missing, _, errors = report
    for slot in module._scales.slots.values():
        if isinstance(slot, LearnedSlot):
            value = state.get(f"{prefix}forward_scale")
            slot.has_started = isinstance(value, Tensor) and bool(value.any())
            slot.is_local = False
    for name, slot in _unregistered(module, prefix).items():
        try:
            slot.load(checked(name, state.pop(name), slot))
        except KeyError:
            missing.append(name)
        except ValueError as error:
            errors.append(str(error))
