"""The `*_quantize` functions give no gradient. `quantizer` makes a function that does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from qfast._training.casts.cast import Cast
from qfast._training.casts.clipping import clipped, shared_draws
from qfast._training.casts.gradients import on_gradient

from ..._casts import check_rounding, check_tensor
from ..number import BlockFloatingPoint, FixedPoint, FloatingPoint, Number

__all__ = ["block_quantize", "fixed_point_quantize", "float_quantize", "quantizer"]

Hook = Callable[[Tensor], Tensor]


def fixed_point_quantize(
    x: Tensor,
    wl: int,
    fl: int,
    clamp: bool = True,
    symmetric: bool = False,
    rounding: str = "stochastic",
) -> Tensor:
    return FixedPoint(wl, fl, clamp, symmetric)._round(check_tensor(x).detach(), rounding)


def block_quantize(x: Tensor, wl: int, dim: int = -1, rounding: str = "stochastic") -> Tensor:
    return BlockFloatingPoint(wl, dim)._round(check_tensor(x).detach(), rounding)


def float_quantize(x: Tensor, exp: int, man: int, rounding: str = "stochastic") -> Tensor:
    return FloatingPoint(exp, man)._round(check_tensor(x).detach(), rounding)


def quantizer(
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
    clamping_grad_zero: bool = False,
    backward_hooks: Sequence[Hook] = [],
) -> Hook:
    """A function that rounds a tensor, and that tensor's gradient.

    With `clamping_grad_zero` and a backward number, the gradient goes through `backward_hooks`, is
    rounded, and is then zeroed where fixed point clamped the input.
    """
    for number in (forward_number, backward_number):
        if not isinstance(number, Number | None):
            raise TypeError(f"a format must be a Number, such as FixedPoint(8, 4), got {number!r}")
    clamps = isinstance(forward_number, FixedPoint) and forward_number.clamp
    if clamping_grad_zero and forward_number is not None and not clamps:
        raise ValueError("clamping_grad_zero needs a forward FixedPoint with clamp=True")
    roundings = check_rounding(forward_rounding), check_rounding(backward_rounding)
    return _TwoWays(forward_number, backward_number, *roundings, clamping_grad_zero, backward_hooks)


@dataclass(frozen=True)
class _TwoWays:
    forward: Number | None
    backward: Number | None
    forward_rounding: str
    backward_rounding: str
    zeroes: bool
    hooks: Sequence[Hook]

    def __call__(self, x: Tensor) -> Tensor:
        x, forward = check_tensor(x), self.forward
        if self.backward is not None and self.zeroes and forward is not None:
            return self._masking(forward._cast(self.forward_rounding), x.contiguous())
        if self.backward is not None:
            x = on_gradient(x, partial(self._gradient, None), copies=forward is None)
        return x if forward is None else forward._round(x, self.forward_rounding)

    def _masking(self, cast: Cast, x: Tensor) -> Tensor:
        draws = shared_draws(cast, x)
        return cast(
            on_gradient(x, partial(self._gradient, clipped(cast, x, **draws)), False), **draws
        )

    def _gradient(self, mask: Tensor | None, gradient: Tensor) -> Tensor:
        assert self.backward is not None
        for hook in self.hooks if self.zeroes else ():
            gradient = hook(gradient)
        gradient = self.backward._round(gradient, self.backward_rounding)
        return gradient if mask is None else gradient.masked_fill(mask, 0)
