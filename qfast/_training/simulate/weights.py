"""`round_weights`: rounds each weight once, along the axis that its product sums over."""

from typing import Any

import torch
from torch.nn import Module

from .operands.layout import round_operand
from .policies.policy import Policies
from .policies.rules import match, warn_of_overridden
from .uses import find_weights, note_written, refuse_weights_with_state


def round_weights(model: Module, policies: Policies, /, *args: Any, **kwargs: Any) -> list[str]:
    """Give each weight, in place, the value that `simulate` would use in the forward product.

    The model runs once on `args` and `kwargs`, in evaluation mode, to show how it uses each weight.
    Experts, and other parts that these inputs do not reach, are rounded like those that they do.
    Only the policies' `weight` casts and `ops` count. Returns the names of the parameters written,
    and warns of those that a policy asks to round and that are left.

    Raises ValueError, and writes nothing, if a weight is tied to one that needs other values or is
    computed afresh on each call.
    """
    refuse_weights_with_state(model, policies, "round_weights")
    warn_of_overridden(model, *match(model, policies))
    weights = find_weights(model, policies, [(args, kwargs)], "round_weights", fills=False)
    with torch.no_grad():
        for _, parameter, plan in weights:
            original = parameter.detach().clone()
            for use in plan:
                assert use.dims is not None
                values = round_operand(use.cast, use.part.of(original), use.dims)
                use.part.of(parameter).copy_(values)
    note_written(weights)
    return [weight.name for weight in weights]
