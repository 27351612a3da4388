"""The origins of tensors that were made outside any forward pass, where no mode saw them made."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter

from qfast._torch import is_plain, own_buffers, own_parameters, sharing_memory, transforms_active

from .attachment import Attachment, attachment_of
from .origins import (
    ACTIVATION,
    OF_BUFFER,
    OF_CONSTANT,
    SELECTED,
    WEIGHT,
    Held,
    Origin,
    key_of,
    origin_of,
    put,
)

# Autograd does not record an operand that needs no gradient. In these nodes, such an operand is
# assumed to be a constant, such as a mask. In any other it may be an activation.
_ELEMENTWISE = ("MulBackward", "DivBackward", "AddBackward", "SubBackward", "WhereBackward")
_LONGEST_HISTORY = 64
_TENSOR, _PARAMETER_OR_NONE = frozenset((Tensor,)), frozenset((Parameter, type(None)))


def plain_attributes(module: Module) -> tuple[str, ...]:
    if _TENSOR.isdisjoint(map(type, vars(module).values())):  # the usual case, and quicker to see
        return ()
    return tuple([name for name, value in vars(module).items() if type(value) is Tensor])


def hold(held: Held, module: Module) -> None:
    """Adds the origins of the module's own parameters, buffers and plain tensors to `held`."""
    for x in own_parameters(module).values():
        if x is not None and not isinstance(x, Parameter):  # as under torch.func
            put(held, x, Origin(WEIGHT, (x,)))
    for x in own_buffers(module).values():
        if x is not None:
            put(held, x, OF_BUFFER)
    attachment = attachment_of(module)
    if attachment is not None:
        for name in attachment.attributes:
            x = getattr(module, name, None)
            if isinstance(x, Tensor) and key_of(x) not in held:
                origin = origin_of(x, held)
                origin = OF_CONSTANT if origin.kind == ACTIVATION else origin
                put(held, x, Origin(WEIGHT, (x,)) if name in attachment.replicated else origin)


def may_hold(module: Module, attachment: Attachment) -> bool:
    """False only if `hold` would do nothing. It takes less time."""
    if attachment.attributes or own_buffers(module):
        return True
    return not _PARAMETER_OR_NONE.issuperset(map(type, own_parameters(module).values()))


def hold_all(held: Held, modules: list[Module]) -> None:
    for module in modules:
        hold(held, module)


def held_by(modules: list[Module], holders: list[Module], inputs: list[Tensor]) -> Held:
    """The table of origins that the outermost call starts with. `inputs` are its arguments, and
    `holders` has each of the modules that `hold` would find anything in."""
    held: Held = {}
    hold_all(held, holders)
    for x in inputs:
        origin = origin_of(x, held)
        if origin.kind == WEIGHT:
            put(held, x, Origin(SELECTED, origin.sources))
    if not (is_dynamo_compiling() or transforms_active()):
        unknown = [x for x in inputs if x not in held]
        unknown += [
            x for x, origin in held.items() if origin is OF_CONSTANT and isinstance(x, Tensor)
        ]
        _add_derived(held, modules, [x for x in unknown if x.ndim > 1 and x.is_floating_point()])
    return held


def _add_derived(held: Held, modules: list[Module], unknown: list[Tensor]) -> None:
    """Adds each unknown tensor that is a view of a parameter, or whose autograd history has only
    parameters in it."""
    unknown = [x for x in unknown if is_plain(x)]
    if not unknown:
        return
    parameters = [p for m in modules for p in own_parameters(m).values() if type(p) is Parameter]
    for x in unknown:
        sources = sharing_memory(x, parameters)[:1] or _leaves(x)
        if sources:
            put(held, x, Origin(SELECTED, tuple(sources)))


def _leaves(x: Tensor) -> list[Tensor]:
    """The parameters that `x` was made from, or none if anything but a constant went in too."""
    leaves: dict[Tensor, None] = {}
    nodes: list[Any] = [] if x.grad_fn is None else [x.grad_fn]
    for node in nodes:
        following = [each for each, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if leaf is not None:
            leaves[leaf] = None
        unrecorded = None in following and not node.name().startswith(_ELEMENTWISE)
        if unrecorded or node.name().startswith("Embedding") or len(nodes) > _LONGEST_HISTORY:
            return []
        nodes += [each for each in following if each is not None and each not in nodes]
    from_parameters = all(isinstance(leaf, Parameter) for leaf in leaves)
    # A tensor with more dimensions than any of its parameters has a batch, so is no weight.
    fits = any(leaf.ndim >= x.ndim for leaf in leaves)
    return list(leaves) if from_parameters and fits else []
