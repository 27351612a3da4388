"""`Quantizer`: a module that rounds what passes through it."""

from collections.abc import Callable

import torch
from torch import Tensor

from qfast._ops.tracing import exporting_to_onnx
from qfast._torch import ConvertingModule

from .cast import Cast, CastSpec, as_cast, call
from .clipping import round_clipping_gradient
from .gradients import rounding_gradient

_GIVEN = ("scale", "zero_point")


class Quantizer(ConvertingModule):
    """Rounds its input with the cast `forward`, and that input's gradient with `backward`.

    Either may be None. The forward rounding's derivative is 1, or with `clip_gradient` 0 where the
    input was clipped. A tensor that a cast has as its `scale` or `zero_point` becomes a buffer, or
    a parameter if it is one, such as `forward_scale`. It follows the module to another device,
    but not to a dtype narrower than float32. Otherwise the module has no state.
    """

    def __init__(
        self,
        forward: CastSpec | None = None,
        backward: CastSpec | None = None,
        *,
        clip_gradient: bool = False,
    ) -> None:
        super().__init__()
        self._casts = {
            "forward": as_cast("forward", forward, keeps_dtype=False),
            "backward": as_cast("backward", backward),
        }
        if not isinstance(clip_gradient, bool):
            raise TypeError(f"clip_gradient must be True or False, got {clip_gradient!r}")
        if clip_gradient and forward is None:
            raise ValueError("clip_gradient needs a forward cast, whose range does the clipping")
        self.clip_gradient = clip_gradient
        self._held: list[tuple[str, str]] = []
        for direction, cast in self._casts.items():
            for option in _GIVEN:
                value = getattr(cast, option, None)
                if isinstance(value, Tensor):
                    is_parameter = isinstance(value, torch.nn.Parameter)
                    register = self.register_parameter if is_parameter else self.register_buffer
                    register(f"{direction}_{option}", value)  # type: ignore[arg-type]
                    self._held.append((direction, option))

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
        return cast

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
        if not self.clip_gradient or exporting_to_onnx():
            return call(cast, x)
        return round_clipping_gradient(cast, x)

    def extra_repr(self) -> str:
        casts = [f"{name}={cast!r}" for name, cast in self._casts.items() if cast is not None]
        return ", ".join(casts + ["clip_gradient=True"] * self.clip_gradient)


Quantizer.__module__ = "qfast.nn"
