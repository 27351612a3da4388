"""What one candidate does to the loss, for every layer from the same backward pass.

Each product runs both rounded and exact, on the same operands. The difference, dotted with the
loss's gradient there, is the first-order change in the loss that each token causes. The sum of the
squares is the Fisher information's estimate of the second-order change, which is what remains in a
trained model. The exact result goes on, so no layer is judged on another's errors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..casts.cast import Cast, call
from ..casts.state.calibration import Loss
from ..simulate.frames.listener import ModuleCall
from ..simulate.operands.geometry import A, B
from ..simulate.operands.layout import Dims
from ..simulate.policies.policy import Policy
from ..simulate.products.product import Product
from .bits import Inventory, Size
from .trial import trial

_BACKWARD = dict.fromkeys(("grad_output", "grad_input", "grad_weight", "hadamard"))


class Measurement(NamedTuple):
    sensitivities: dict[Module, float]  # of each module in which the candidate rounds something
    sizes: dict[Hashable, Size]
    users: dict[Hashable, set[Module]]
    skipping: set[str]  # the modules that ran a product which the candidate skips
    unknown: list[str]  # weights that did not run, and whose use nothing else shows
    blind: set[Module]  # those of the modules that no gradient reached
    first_squares: float = 0.0  # the sum of all squared changes on the first batch
    has_errors: bool = False  # whether it changed any result that a gradient reached


def measure(
    model: Module,
    candidate: Policy,
    kept: list[str],
    batches: list[Any],
    loss: Loss,
    step: Callable[[], None],
    *,
    passes_rounded: bool,
    calibrates: bool,
) -> Measurement:
    """`step` is called after each batch. Unless it `calibrates`, casts with state round nothing.

    With `passes_rounded` the rounded results go on instead, for a loss that otherwise has no
    gradient. Half of each first-order change is then that layer's part of a quadratic loss.
    """
    policies: dict[str, Policy | None] = {"*": candidate._replacing(_BACKWARD)}
    policies |= dict.fromkeys(kept)
    totals: dict[Module, float] = defaultdict(float)
    with (
        torch.inference_mode(False),
        trial(model, policies, probe := _Probe(model), calibrates) as simulation,
    ):
        if calibrates and simulation._rules.scales is not None:
            simulation.calibrate(batches, partial(probe.forward_only, loss))
        for index, batch in enumerate(batches):
            value, sums = probe.run(loss, batch, passes_rounded)
            if not (passes_rounded or (value.isfinite() and probe.has_finite_gradients)):
                raise ValueError(
                    f"the loss or its gradient is not finite on batch {index}, where the loss is "
                    f"{value.item()}. Check the batch, the model, and any `output` cast of "
                    f"{candidate!r}"
                )
            for module, (linear, squares) in sums.items():
                totals[module] += (linear / 2 if passes_rounded else squares) / len(batches)
            if index == 0:
                first_squares = sum(squares for _, squares in sums.values())
            step()
    coverage = simulation.coverage()
    sizes, unknown = probe.sizes(policies, coverage)
    rounding = probe.rounding | probe.unreached
    found = {module: totals.get(module, 0.0) for module in rounding}
    return Measurement(
        {module: max(x, 0.0) if math.isfinite(x) else math.inf for module, x in found.items()},
        sizes,
        probe.users,
        {x.module for x in coverage.left_out if x.reason == "its policy skips it"},
        unknown,
        rounding - set(totals),
        first_squares,
        probe.has_errors,
    )


class _Tap(torch.autograd.Function):
    """Gives `value` in the place of `exact`, and shows the gradient to `note`.

    Asking for the gradient of `anchor` alone runs every tap, whether or not the model is frozen,
    and computes no gradient of a weight.
    """

    @staticmethod
    def forward(
        ctx: Any, exact: Tensor, anchor: Tensor, value: Tensor, note: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.note = note
        return value.clone()  # an in-place operator may follow

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.note(gradients[0])
        ctx.note = None  # frees the difference
        return gradients[0], None, None, None


class _Probe(Inventory):
    """Unlike other listeners, it changes the values of results."""

    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.rounding: set[Module] = set()
        self.has_errors, self.has_finite_gradients = False, True
        self._anchor = torch.zeros((), requires_grad=True, device="cpu")
        self._passes_rounded = False
        self._notes: list[tuple[Module, Tensor]] = []
        self._product: Product | None = None
        self._operands: dict[int, Tensor] = {}
        self._bias: Tensor | None = None

    def forward_only(self, loss: Loss, model: Module, batch: Any) -> Tensor:
        """A loss for `calibrate`, whose backward pass has nothing to do."""
        with torch.no_grad():
            loss(model, batch)
        return self._anchor.clone()

    def run(
        self, loss: Loss, batch: Any, passes_rounded: bool
    ) -> tuple[Tensor, dict[Module, tuple[float, float]]]:
        """The loss, and each module's sum of first-order changes and of their squares."""
        self._passes_rounded, self._notes = passes_rounded, []
        with torch.enable_grad():
            value = loss(self.model, batch)
            if not (isinstance(value, Tensor) and value.numel() == 1):
                got = (
                    f"shape {tuple(value.shape)}"
                    if isinstance(value, Tensor)
                    else repr(type(value))
                )
                raise TypeError(f"loss must return a tensor of one element, got {got}")
            if value.requires_grad:
                torch.autograd.grad(value, self._anchor, allow_unused=True)
        sums: dict[Module, tuple[float, float]] = {}
        self.has_finite_gradients = True
        for module, note in self._notes:
            linear, squares, largest_error, largest_gradient = note.tolist()
            before = sums.get(module, (0.0, 0.0))
            sums[module] = before[0] + linear, before[1] + squares
            self.has_errors |= largest_error != 0
            self.has_finite_gradients &= largest_gradient < math.inf
        return value.detach(), sums

    def operand(
        self, frame: ModuleCall, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        self._product, self._operands[index] = product, x
        return super().operand(frame, op, product, index, name, x)

    def bias(self, frame: ModuleCall, op: str, cast: Cast | None, bias: Tensor) -> None:
        self._bias = bias

    def result(
        self, frame: ModuleCall, op: str, policy: Policy, name: str, y: Tensor, dims: Dims | None
    ) -> Tensor:
        product, operands, bias = self._product, self._operands, self._bias
        self._product, self._operands, self._bias = None, {}, None
        changes = product is not None and any(
            each is not None
            for each in (*product.casts, policy.accumulator, None if bias is None else policy.bias)
        )
        if not (changes or policy.output is not None):
            return y
        self.rounding.add(frame.module)
        exact = y
        if changes and product is not None:
            exact = product.native(operands[A], operands[B], bias).to(y.dtype)
        if not (torch.is_grad_enabled() and y.numel()):
            return y if self._passes_rounded else exact
        y = y.detach()
        with torch.no_grad():
            error = (y if policy.output is None else call(policy.output, y)) - exact
        features = dims.unsplit() if dims is not None else (-1,) * (y.ndim > 0)
        note = partial(self._note, frame.module, error, features)
        return _Tap.apply(exact, self._anchor, y if self._passes_rounded else exact.detach(), note)

    def _note(
        self, module: Module, error: Tensor, features: tuple[int, ...], gradient: Tensor
    ) -> None:
        wide = torch.promote_types(error.dtype, torch.float32)
        changes = gradient.to(wide) * error
        changes = (changes.sum(features) if features else changes).cpu().double()
        largest = [x.abs().amax().cpu().double() for x in (error, gradient)]
        self._notes.append((module, torch.stack([changes.sum(), changes.square().sum(), *largest])))
