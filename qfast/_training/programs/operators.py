"""What must be known of an aten operator, from its name and schema."""

import re
from functools import cache
from typing import Any, NamedTuple

from qfast._torch import is_composite, schema_of

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
# Each copies a tensor, and writes a number over some of it.
OVERWRITES = frozenset(("masked_fill", "index_fill", "constant_pad_nd", "scatter"))
# Each copies from several tensors, and so may turn integers into floats.
JOINS = frozenset(("cat", "stack", "where"))

# torch's result is exact, if its operands have the result's dtype.
_EXACT = """abs amax amin ceil clamp clamp_max clamp_min copysign eye fill floor fmax fmin fmod frac
    full full_like max maximum min minimum neg new_full new_ones new_zeros ones ones_like relu round
    scalar_tensor sgn sign trunc zero zeros zeros_like"""
# Their numbers are operands. Those of any other function are settings, such as a norm's order.
_WITH_OPERANDS = """add addcdiv addcmul addr clamp clamp_max clamp_min copysign div fill
    floor_divide fmod full full_like lerp mul new_full pow remainder rsub scalar_tensor sub xlogy"""
_EXACT_NAMES = frozenset(_EXACT.split())
_NAMES_WITH_OPERANDS = frozenset(_WITH_OPERANDS.split()) | COMPARISONS | OVERWRITES

# Their later results, such as a count or a log-sum-exp, only serve their own backward pass.
_WITH_WORKSPACE = re.compile(r"(batch|layer|group|rms|weight)_norm|_forward$|attention|ctc_loss")
_NUMBER_TYPES = ("Tensor", "number", "Optional[number]")


class Operator(NamedTuple):
    name: str  # as coverage gives it
    stem: str  # without the underscores at its ends
    namespace: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]  # the arguments that it writes to
    outs: tuple[str, ...]  # those of them that it does not read
    operands: tuple[str, ...]  # the arguments in which a number is an operand
    is_view: bool
    is_composite: bool
    is_exact: bool
    has_workspace: bool


@cache
def describe(func: Any) -> Operator:
    schema = schema_of(func)
    namespace, _, name = schema.name.partition("::")
    stem = name.strip("_") if namespace == "aten" else schema.name
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    operands = [each.name for each in schema.arguments if str(each.type) in _NUMBER_TYPES]
    return Operator(
        name="tensor" if stem == "lift_fresh" else stem.removeprefix("native_"),
        stem=stem,
        namespace=namespace,
        arguments=tuple(each.name for each in schema.arguments),
        written=tuple(each.name for each in written),
        outs=tuple(each.name for each in written if each.kwarg_only),
        operands=tuple(operands) if stem in _NAMES_WITH_OPERANDS else (),
        is_view=func.is_view or "inplace_view" in [tag.name for tag in func.tags],
        is_composite=is_composite(func),
        is_exact=stem in _EXACT_NAMES and "decimals" not in schema.overload_name,
        has_workspace=bool(_WITH_WORKSPACE.search(stem)) and "backward" not in stem,
    )
