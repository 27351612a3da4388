"""Simulates policies for a while with a listener, and leaves the model as it was."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.nn import Module

from qfast._torch import force_eager

from ..casts.state.calibration import _kept
from ..simulate.frames.listener import Listener
from ..simulate.modules.membership import listen
from ..simulate.policies.policy import Policies
from ..simulate.simulation import Simulation, start


@contextmanager
def trial(
    model: Module, policies: Policies, listener: Listener, has_scales: bool = True
) -> Iterator[Simulation]:
    """The model is in evaluation mode. Without `has_scales`, casts with state round nothing."""
    with ExitStack() as stack:
        simulation = stack.enter_context(start(model, policies))
        stack.callback(listen(model, listener, borrows=True))
        stack.enter_context(_kept(model))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it is slow
            stack.callback(force_eager()[1])
        for rule in simulation._rules.rules:
            rule.has_casts = False  # no warning of idle patterns: the caller gives its own
        if not has_scales and simulation._rules.scales is not None:
            simulation._rules.scales.seen = {}  # as in calibration
        for module in model.modules():
            module.training = False  # `eval` may do more, such as merge an adapter into its weight
        yield simulation
