"""Tells weights from activations, by following what each tensor was made from.

A tensor that is not an activation carries its origin as an attribute, so a look-up takes constant
time and the origin is freed with the tensor. While the compiler traces, origins are also kept in a
table, keyed by the tensors' memory.
"""

from collections import OrderedDict
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from qfast._torch import base_of, traced_input, traced_tensor, with_side_effects

# The kinds of origin:
# - ACTIVATION depends on the model's input, or on something unknown.
# - TERMS is an activation times a weight matrix, element by element. Its sum is a product.
# - CONSTANT comes from a factory such as `torch.zeros`, or is a module's plain attribute.
# - BUFFER comes from buffers alone.
# - SELECTED is rows of a weight that indices chose, or a weight given as the model's input. It
#   could be an embedding, so it is the input of a product whose other operand is a WEIGHT.
# - WEIGHT comes from parameters, with or without constants and buffers.
ACTIVATION, TERMS, CONSTANT, BUFFER, SELECTED, WEIGHT = range(6)

_MARK = "_qfast_origin"
# Only the first argument of these gives the result its values.
_LIKE_ANOTHER = ("to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_")
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_MOVES = """__get__ __getitem__ bfloat16 clone contiguous double flatten float half movedim permute
    reshape squeeze t transpose type unflatten unsqueeze view"""
_REARRANGING = (*_LIKE_ANOTHER, *_MOVES.split())
MULTIPLY = ("mul", "mul_", "multiply", "__mul__", "__rmul__")
# The usual types of arguments and results that neither are tensors nor hold any.
NOT_TENSORS = frozenset(
    (int, float, bool, str, slice, NoneType, EllipsisType, torch.Size, torch.dtype, torch.device)
)


class Origin:
    def __init__(
        self, kind: int, sources: tuple[Tensor, ...] = (), start: int = 0, is_gathered: bool = False
    ) -> None:
        self.kind, self.sources = kind, sources  # the parameters that it came from
        # Only scales.py sets these: where in its parameter a copy starts, and whether it is of
        # matrices that the input chose.
        self.start, self.is_gathered = start, is_gathered

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved tensor takes no parameters with it, and still loads with `weights_only`."""
        return OrderedDict, ()


OF_ACTIVATION, OF_CONSTANT, OF_BUFFER = Origin(ACTIVATION), Origin(CONSTANT), Origin(BUFFER)

# The origins of tensors that modules hold. Those outlive the call, so they get no attribute.
Held = dict[Tensor | int, Origin]


def is_parameter(x: Tensor) -> bool:
    """Exact types come first, since `isinstance` runs Parameter's slow metaclass check."""
    return type(x) is Parameter or (type(x) is not Tensor and isinstance(x, Parameter))


def key_of(x: Tensor) -> Tensor | int:
    return traced_tensor(x)[0] if is_dynamo_compiling() else x


def origin_of(x: Tensor, held: Held) -> Origin:
    traced = is_dynamo_compiling()
    if traced:
        key = key_of(x)
        if key in held:
            return held[key]
        x = traced_input(x)
    mark = getattr(x, _MARK, None)
    if isinstance(mark, Origin):
        # An activation may have been written to the tensor that this is a view of.
        written = not traced and getattr(base_of(x), _MARK, None) is OF_ACTIVATION
        return OF_ACTIVATION if written else mark
    if not traced and held and x in held:
        return held[x]
    return Origin(WEIGHT, (x,)) if is_parameter(x) else OF_ACTIVATION


def is_activation(x: Any, held: Held) -> bool:
    """A quick test for eager code. False may also mean that it could not tell."""
    return type(x) is Tensor and not hasattr(x, _MARK) and -id(x) not in held


def starts_with_activation(values: Any, held: Held) -> bool:
    """Whether the first tensor among `values` `is_activation`, and no other can be a weight."""
    found = False
    for x in values:
        kind = type(x)
        if kind is Tensor:
            mark = getattr(x, _MARK, None)
            if mark is None and -id(x) not in held:
                found = True
            elif not (found and (mark is OF_CONSTANT or mark is OF_BUFFER)):
                return False
        elif kind is tuple or kind is list:
            for each in x:
                if type(each) not in NOT_TENSORS and not (found := is_activation(each, held)):
                    return False
        elif kind not in NOT_TENSORS:
            return False
    return found


def scales_activation(values: Any, held: Held) -> bool:
    """Whether these are a vector of parameters and a real activation, as in a norm's last step."""
    if len(values) != 2:
        return False
    vector, x = values if type(values[0]) is Parameter else values[::-1]
    is_vector = type(vector) is Parameter and vector.ndim == 1
    return is_vector and is_activation(x, held) and x.is_floating_point()


def put(held: Held, x: Tensor, origin: Origin) -> None:
    held[key_of(x)] = origin
    if not is_dynamo_compiling():
        # A second key, quicker to look up. It is negated since the id is the hash of the first.
        held[-id(x)] = origin


def mark(x: Tensor, origin: Origin, held: Held) -> None:
    if is_parameter(x):
        return
    if is_dynamo_compiling():
        key, takes_attributes = traced_tensor(x)
        with_side_effects(_put, held, key, origin)
        if not takes_attributes:
            return
    if origin.kind != ACTIVATION or getattr(x, _MARK, None) is not None:
        with_side_effects(setattr, x, _MARK, origin)


def _put(held: Held, key: int, origin: Origin) -> None:
    held[key] = origin


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [x for x in value if isinstance(x, Tensor)]
    return found


def is_in_place(name: str) -> bool:
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def ignores_values(name: str) -> bool:
    """Whether the function takes only a shape, a dtype or the like from its tensors."""
    return name.startswith("new_") or name.endswith("_like") or name == "zero_"


def inputs_of(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values reach a call's result."""
    if ignores_values(name):
        return []
    inputs = tensors_in(args)
    if kwargs:
        inputs += tensors_in([value for key, value in kwargs.items() if key != "out"])
    return inputs[:1] if name in _LIKE_ANOTHER else inputs[1:] if name == "copy_" else inputs


def combined(name: str, is_product: bool, inputs: list[Tensor], origins: list[Origin]) -> Origin:
    """The origin of a call's result."""
    if is_product and origins and origins[0] is OF_ACTIVATION and inputs[0].is_floating_point():
        return OF_ACTIVATION
    weights = [i for i in range(len(inputs)) if origins[i].kind >= SELECTED]
    if not weights:
        if origins and origins[0].kind == TERMS and name in _REARRANGING:
            return origins[0]
        lowest = min([origin.kind for origin in origins]) if origins else CONSTANT
        return OF_BUFFER if lowest == BUFFER else OF_CONSTANT if lowest > TERMS else OF_ACTIVATION
    # A layer's output is an activation even if its input was learned, as a decoder's queries are.
    is_layer = name.startswith("conv") or (
        name == "linear" and (inputs[0].ndim, len(inputs)) != (2, 2)
    )
    if is_layer or name.startswith("embedding"):
        return OF_ACTIVATION
    ndim = max([inputs[i].ndim for i in weights])
    kind, indices = min([origins[i].kind for i in weights]), 0
    for i, x in enumerate(inputs):
        if origins[i].kind > CONSTANT:
            continue
        if not (x.is_floating_point() or x.is_complex()):
            indices += 1
        elif origins[i].kind < CONSTANT:
            terms = name in MULTIPLY and kind == WEIGHT and _is_matrix(inputs[weights[0]])
            return Origin(TERMS, origins[weights[0]].sources) if terms else OF_ACTIVATION
        elif is_product or x.ndim > ndim:  # such as a batch of noise, or a first state of zeros
            return OF_ACTIVATION
    if is_product and kind == SELECTED:
        return OF_ACTIVATION
    # Indexing that picks rows may be an embedding. Picking whole matrices, such as experts, is not.
    if indices and ndim - indices < 2:
        kind = SELECTED
    sources = {key_of(source): source for i in weights for source in origins[i].sources}
    return Origin(kind, tuple(sources.values()))


def _is_matrix(x: Tensor) -> bool:
    return len([size for size in x.shape if size > 1]) > 1


def mark_written(x: Tensor, origin: Origin, held: Held) -> None:
    """Updates the origin of `x` after a write, and that of the tensor that `x` is a view of."""
    base = x if is_dynamo_compiling() else base_of(x)  # a traced view shares its base's entry
    whole = combined("", False, [base, base], [origin_of(base, held), origin])
    mark(base, whole, held)
    if not is_dynamo_compiling():
        mark(x, origin, held)
