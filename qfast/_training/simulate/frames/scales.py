"""Tells one product from another, so that each operand has its own scale with state.

A product is known by its module and its weight, or else by its kind. Products that are alike in
that are numbered as they run, within one call of the module. Weights come first because a mixture
of experts runs different products on each call.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qfast._torch import sharing_memory, traced_offset
from qfast._training.casts.cast import Cast, call
from qfast._training.casts.state.binding import bound, learning, settled
from qfast._training.casts.state.store import Table

from ..policies.policy import Policy
from .frame import Frame
from .origins import ACTIVATION, SELECTED, Origin, key_of

_RESULTS = ("output", "grad_output", "grad_input", "grad_weight")


class Scales:
    """Binds the casts of one operator."""

    def __init__(self, table: Table, product: str, training: bool, policy: Policy) -> None:
        self.table, self.product, self.training = table, product, training
        # A rotated backward pass finds state of its own through the bound cast.
        self.settles = not (torch.is_grad_enabled() and (policy.rotation or policy.hadamard))

    def bound(self, cast: Cast | None, role: str, suffix: str = "") -> Cast | None:
        """`suffix` tells apart two operands that have the same role."""
        if cast is None or cast._state is None:
            return cast
        cast = bound(self.table, f"{self.product}/{role}{suffix}", cast, self.training)
        return settled(cast) if self.settles else cast

    def rounded(self, cast: Cast, role: str, x: Tensor) -> Tensor:
        """For a tensor that is rounded once, in the forward pass."""
        return call(*learning(self.bound(cast, role), x))  # type: ignore[arg-type]

    def running(self, policy: Policy) -> Policy:
        """Calibration leaves operands unrounded, which a tensor core could not take."""
        if policy.accumulator is None or torch.compiler.is_compiling():
            return policy
        return policy if self.table.store.seen is None else _changed(policy, accumulator=None)

    def shown(self, policy: Policy, suffix: str = "") -> Policy:
        """For a listener, which takes the casts of results from the policy."""
        casts = {role: self.bound(getattr(policy, role), role, suffix) for role in _RESULTS}
        return _changed(policy, **casts)


def _changed(policy: Policy, **fields: object) -> Policy:
    policy = copy.copy(policy)
    vars(policy).update(fields)
    return policy


def product_name(frame: Frame, kind: str, weights: Sequence[Tensor]) -> str:
    parts = [_weight_name(frame, x) for x in weights if frame.origin(x).sources]
    return ("hook:" if frame.in_hooks else "") + ("@".join(parts) or kind).replace("/", "_")


def _weight_name(frame: Frame, x: Tensor) -> str:
    """The names of its parameters, and where in them it starts, as an expert's matrix does."""
    origin, names = frame.origin(x), []
    for parameter in origin.sources:
        owner = frame.owner(parameter)
        if owner is not None:
            is_own = owner[0] is frame.assignment or not owner[0].name
            names.append(owner[1] if is_own else f"{owner[0].name}.{owner[1]}")
    name = "*".join(names) or "parameter"
    if origin.is_gathered:
        raise ValueError(
            f"{frame.label()} multiplies by copies of the matrices in {name}, which its input "
            "chooses, so a scale with state cannot follow each expert. Have it take one expert at "
            'a time, or use grouped_mm: in transformers, experts_implementation="eager"'
        )
    start = _start(x, origin)
    return f"{name}+{start}" if start else name


def _start(x: Tensor, origin: Origin) -> int:
    """How many elements into its parameter a weight starts."""
    if _share_memory(x, origin.sources[0]):
        return _offset(x) - _offset(origin.sources[0])
    return origin.start + _offset(x)


def _share_memory(x: Tensor, y: Tensor) -> bool:
    return key_of(x) == key_of(y) if is_dynamo_compiling() else bool(sharing_memory(x, [y]))  # type: ignore[return-value]


def _offset(x: Tensor) -> int:
    if x.layout != torch.strided:
        return 0
    return traced_offset(x) if is_dynamo_compiling() else int(x.storage_offset())


def placed(origin: Origin, result: Tensor, inputs: list[Tensor], known: list[Origin]) -> Origin:
    """The origin of a weight that a call has made, with the part of its parameter that it is."""
    i = next(i for i in range(len(inputs)) if known[i].kind >= SELECTED)
    start, is_gathered = known[i].start, known[i].is_gathered
    if not _share_memory(result, inputs[i]):
        start = _start(inputs[i], known[i])
        is_chosen = ACTIVATION in [each.kind for each in known]
        is_gathered = is_gathered or (is_chosen and inputs[i].ndim > 2)
    return Origin(origin.kind, origin.sources, start, is_gathered)
