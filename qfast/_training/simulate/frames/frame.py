"""One call of a module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.utils.parametrize import ParametrizationList

from qfast._torch import (
    first_in_this_graph,
    hide_this_graph_from_traced_modes,
    never_compiled_alone,
    own_parameters,
    with_side_effects,
)

from ..operands.cache import WeightCache
from ..policies.rules import Assignment, label, warn
from .attachment import Attachment, attachment_of
from .held import hold_all
from .listener import Listener
from .origins import Held, Origin, origin_of


class Frame:
    """Which policy and listener apply to the operators that run during one call of a module."""

    _traced_table: Held
    # For scales with state: the names of its products so far, the frame that keeps them if another
    # one does, and whether it is the outermost call of its simulation.
    products: tuple[str, ...] = ()
    continues: "Frame | None" = None
    ends_step = False
    scores: int | None = None  # the size of its last product of activations, if attention needs it

    def __init__(
        self,
        module: Module,
        assignment: Assignment | None,
        outer: "Frame | None",
        held: Held,
        runner: Callable[..., Any],
    ) -> None:
        """`outer` is the caller's frame. `runner` is `run_in`, from modules/interceptor.py."""
        self.module, self.assignment, self.outer = module, assignment, outer
        self.table, self._runner = held, runner  # code that may be compiled calls `held` for it
        self.policy = None if assignment is None else assignment.policy
        self.listener: Listener | None = None if outer is None else outer.listener
        self.listener_name: str = ""
        if outer is not None and outer.listener is not None:
            self.listener_name = outer.listener_name
        self.opener = ""  # the kind of wrapper that made this frame
        self.in_hooks = False
        self.in_parametrization: bool = type(module) is ParametrizationList or (
            outer is not None and outer.in_parametrization
        )
        # Inside multi-head attention, the weight of its output projection.
        self.projection: Tensor | None = None
        self.traced, self.had_gradients = is_dynamo_compiling(), is_grad_enabled()

    @never_compiled_alone(calls=False)
    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, with its operators intercepted as this module's."""
        return self._runner(self, function, *args, **kwargs)

    def listen(self, attachment: Attachment | None) -> None:
        """Takes the module's own listener. Without one, its operators count as its caller's."""
        if attachment is not None and attachment.listener is not None:
            self.listener, self.listener_name = attachment.listener, attachment.listener_name

    def inside(self, module: Module, assignment: Assignment | None) -> "Frame":
        return Frame(module, assignment, self, self.held(), self._runner)

    def in_attention(self, projection: Tensor) -> "Frame":
        frame = self.inside(self.module, self.assignment)
        frame.projection, frame.continues = projection, self
        return frame

    def counter(self) -> "Frame":
        return self if self.continues is None else self.continues.counter()

    def numbered(self, product: str) -> str:
        """The name of a product that is about to run, with its number if it is not the first."""
        frame = self.counter()
        earlier = frame.products.count(product)
        with_side_effects(setattr, frame, "products", (*frame.products, product))
        return f"{product}#{earlier + 1}" if earlier else product

    def held(self) -> Held:
        if self.traced or not is_dynamo_compiling():
            return self.table
        held = self.traced_table()
        if first_in_this_graph("own tensors"):
            with_side_effects(hold_all, held, list(self.module.modules()))
        return held

    def traced_table(self) -> Held:
        """The table of origins for a graph that starts inside this eager call.

        The call's own table is keyed by tensors, and a traced one by ids of their memory.
        """
        if first_in_this_graph("table"):
            hide_this_graph_from_traced_modes()
            with_side_effects(setattr, self, "_traced_table", {})
        return self._traced_table

    def origin(self, x: Tensor) -> Origin:
        return origin_of(x, self.held())

    def cache(self) -> WeightCache | None:
        if self.assignment is None or self.assignment.rules.cache is None:
            return None
        if is_dynamo_compiling():
            warn("cache_weights=True has no effect in compiled code. Use round_weights there")
            return None
        return self.assignment.rules.cache

    def label(self) -> str:
        name = self.listener_name if self.assignment is None else self.assignment.name
        return label(name, self.module)

    def owner(self, parameter: Tensor) -> tuple[Assignment, str] | None:
        """The nearest simulated module that has this parameter, and its name there."""
        found = _own(self.module, parameter)
        if found is not None:
            return found
        for module in self.module.modules():
            found = _own(module, parameter)
            if found is not None:
                return found
        return None if self.outer is None else self.outer.owner(parameter)


def _own(module: Module, parameter: Tensor) -> tuple[Assignment, str] | None:
    attachment = attachment_of(module)
    assignment = None if attachment is None else attachment.current()
    if attachment is None or assignment is None:
        return None
    for name, each in own_parameters(module).items():
        if each is parameter:
            return assignment, name
    for name in attachment.replicated:
        if getattr(module, name, None) is parameter:
            return assignment, name
    return None
