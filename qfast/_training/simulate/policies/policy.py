"""`Policy`: which cast each role gets."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from qfast._training.casts.cast import Cast, CastSpec, warn_if_unsigned
from qfast._training.casts.function import Function, FunctionCast, as_cast_or_function
from qfast._training.casts.stateful import refuse_learned
from qref._formats import Accumulator, AnyAccumulator, check_accumulator, check_choice, check_int

from ..operands.layout import has_tensor_scale
from .arithmetic import ARITHMETIC
from .kv_cache import by_token
from .names import WITH_A_WEIGHT, is_product

PRODUCTS = ("linear", "conv", "attention", "matmul", "recurrent")
OPS = (*PRODUCTS, "norm", "activation", "pooling", "embedding", "loss", *ARITHMETIC)
OPERANDS = ("input", "weight", "grad_output")
ROLES = ("input", "weight", "output", "grad_output", "grad_input", "grad_weight", "bias")
# The roles of attention's operands, by the names that reports give them.
ATTENTION = {"Q": "query", "K": "key", "P": "probabilities", "V": "value"}
WRITTEN_OUT = (
    "query, key, value and probabilities apply only in scaled_dot_product_attention and "
    "nn.MultiheadAttention. Have the model call one of those: in transformers, load it with "
    'attn_implementation="sdpa". Or leave those roles out, and round every operand alike with '
    "`input` and 'matmul' in ops"
)
_EVERY_ROLE = (*ROLES, *ATTENTION.values())
_EVERY_OPERAND = (*OPERANDS, *ATTENTION.values())
_DEFAULT_OPS = ("linear", "conv")


Role = CastSpec | Function | None


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """A cast for each role in the operators that `ops` names. None leaves a role alone.

    `input`, `weight` and `grad_output` are the operands of the three products, and `output`,
    `grad_input` and `grad_weight` their results. An operator that is not a product has only
    `output` and `grad_output`. `accumulator` sums all three products, as in `matmul`. `hadamard` is
    the size of a rotation of the weight gradient's operands, whose signs come from `hadamard_seed`.
    `rotation` is the size of the same rotation in all three products.

    `query`, `key`, `probabilities` and `value` each round one operand of attention, whatever `ops`
    has. Unless the probabilities are rounded, `key` and `value` are rounded as a KV cache is.

    A role also takes a `function(tensor, axis)`, which returns the rounded tensor.

    `skip` names the products that are left out on purpose, which `strict` then accepts: kinds, as
    in `ops`, or functions that qfast cannot round, such as "bilinear".
    """

    input: Cast | None
    weight: Cast | None
    output: Cast | None
    grad_output: Cast | None
    grad_input: Cast | None
    grad_weight: Cast | None
    bias: Cast | None
    accumulator: AnyAccumulator | None
    ops: tuple[str, ...]
    hadamard: int | None
    hadamard_seed: int
    skip: tuple[str, ...] = ()  # a pickle from version 0.1.0 has none
    rotation: int | None = None  # nor has it any of these
    query: Cast | None = None
    key: Cast | None = None
    value: Cast | None = None
    probabilities: Cast | None = None

    # Derived, if any of attention's operands has a role: all that applies to attention, the cast
    # that each operand runs with, and whether keys and values are those of a KV cache.
    _attention: ClassVar["Policy | None"] = None
    _by_letter: ClassVar[dict[str, Cast | None]]
    _has_kv_cache: ClassVar[bool] = False
    _has_arithmetic: ClassVar[bool] = False  # whether `ops` has "elementwise" or "reduction"

    def __init__(
        self,
        input: Role = None,
        weight: Role = None,
        output: Role = None,
        grad_output: Role = None,
        grad_input: Role = None,
        grad_weight: Role = None,
        bias: Role = None,
        accumulator: AnyAccumulator | None = None,
        ops: Iterable[str] | str = _DEFAULT_OPS,
        *,
        hadamard: int | None = None,
        hadamard_seed: int = 0,
        skip: Iterable[str] | str = (),
        rotation: int | None = None,
        query: Role = None,
        key: Role = None,
        value: Role = None,
        probabilities: Role = None,
    ) -> None:
        specs = (input, weight, output, grad_output, grad_input, grad_weight, bias)
        given = zip(_EVERY_ROLE, (*specs, query, key, probabilities, value), strict=True)
        casts = {role: as_cast_or_function(role, spec) for role, spec in given}
        for role in _EVERY_OPERAND:
            if getattr(getattr(casts[role], "scale", None), "requires_grad", False):
                raise ValueError(
                    f"{role}: a Policy cannot learn a scale that it is given. Use scale=Learned(), "
                    "or a Quantizer"
                )
        if accumulator is not None:
            check_accumulator(accumulator)
        skipped = tuple(dict.fromkeys(map(_check_skipped, _each(skip))))
        names = [check_choice("op", name, OPS) for name in _each(ops)]
        if ops is not _DEFAULT_OPS and (both := [name for name in names if name in skipped]):
            raise ValueError(f"{both[0]!r} is in both ops and skip. Take it out of one")
        for name, size in (("hadamard", hadamard), ("rotation", rotation)):
            if size is not None and check_int(name, size, 2, 4096).bit_count() != 1:
                raise ValueError(f"{name} must be a power of two, got {size}")
        vars(self).update(
            casts,
            accumulator=accumulator,
            ops=tuple(name for name in dict.fromkeys(names) if name not in skipped),
            skip=skipped,
            hadamard=hadamard,
            rotation=None if rotation is None else int(rotation),
            hadamard_seed=check_int("hadamard_seed", hadamard_seed, 0, 2**64 - 1),
        )
        self._derive()
        self._check_combinations()
        if not isinstance(self.weight, FunctionCast):
            warn_if_unsigned("weight", self.weight)
        self._warn_of_ignored_axes()

    def _replacing(self, changes: dict[str, Any]) -> "Policy":
        """A copy that has not been checked again."""
        policy = object.__new__(Policy)
        vars(policy).update({field.name: getattr(self, field.name) for field in fields(self)})
        vars(policy).update(changes)
        policy._derive()
        return policy

    def _derive(self) -> None:
        if any(op in ARITHMETIC for op in self.ops):
            vars(self)["_has_arithmetic"] = True
        if all(getattr(self, role) is None for role in ATTENTION.values()):
            return
        attention = self
        if "attention" not in self.ops:
            rest = dict.fromkeys((*ROLES, "accumulator", "hadamard"))
            attention = self._replacing(rest | {"ops": ("attention",)})
        casts = {name: attention._given(name, "input") for name in ATTENTION}
        has_kv_cache = casts["P"] is None
        if has_kv_cache:
            casts |= {name: by_token(casts[name]) for name in "KV"}
        vars(self).update(_attention=attention, _by_letter=casts, _has_kv_cache=has_kv_cache)

    def _check_combinations(self) -> None:
        for role in _EVERY_ROLE:
            is_rotated = (
                role in _EVERY_OPERAND if self.rotation else self.hadamard and role == "input"
            )
            if role.startswith("grad_"):
                refuse_learned(role, getattr(self, role), "no gradient reaches a gradient's scale")
            elif is_rotated:
                refuse_learned(role, getattr(self, role), "a rotation differs from pass to pass")
        if self._attention is not None and "attention" in self.skip:
            raise ValueError(
                "skip has 'attention', but query, key, value or probabilities asks to round it. "
                "Take one of them out"
            )
        if self.rotation and self.hadamard:
            raise ValueError(
                "rotation already rotates the weight gradient's operands. Leave hadamard out: "
                "hadamard_seed gives the signs for either"
            )
        has_products = any(op in PRODUCTS for op in self.ops)
        rounds = self.accumulator is not None or any(getattr(self, role) for role in OPERANDS)
        if self.rotation and not (self._attention is not None or (rounds and has_products)):
            raise ValueError(
                "rotation has no effect unless a product's operands are rounded. Give input, "
                "weight or another operand a cast, with a product in ops, or leave rotation out"
            )
        if self.accumulator is not None and not isinstance(self.accumulator, Accumulator):
            for role in _EVERY_OPERAND if "attention" in self.ops else OPERANDS:
                if isinstance(getattr(self, role), FunctionCast):
                    raise ValueError(
                        f"{role}: a tensor core needs its operands' format and scales, which a "
                        "function does not give. Use a Cast, or an Accumulator"
                    )

    def _in(self, module: str) -> "Policy":
        """The policy for one module, whose functions name that module in their errors."""
        casts = {role: getattr(self, role) for role in _EVERY_ROLE}
        named = {
            role: cast._with("module", module)
            for role, cast in casts.items()
            if isinstance(cast, FunctionCast)
        }
        return self._replacing(named) if named else self

    def _warn_of_ignored_axes(self) -> None:
        for role in _EVERY_OPERAND:
            cast = getattr(self, role)
            in_product = role not in OPERANDS or any(op in PRODUCTS for op in self.ops)
            if cast is not None and cast.axis != -1 and cast.block is None and in_product:
                warnings.warn(
                    f"{role}: axis={cast.axis} is ignored in a product, whose blocks always run "
                    "along the dimension that it sums over. Leave the axis out",
                    stacklevel=3,
                )

    def _for(self, op: str) -> "Policy | None":
        """What of it applies to this kind of operator, or None if nothing does."""
        return self if op in self.ops else self._attention if op == "attention" else None

    def _given(self, name: str, role: str) -> Cast | None:
        """The cast of a product's operand. `name` is its role, or a letter of attention's."""
        cast = getattr(self, ATTENTION[name]) if name in ATTENTION else None
        return getattr(self, role) if cast is None else cast

    def _operand(self, name: str, role: str) -> Cast | None:
        """The cast that it runs with, which in a KV cache may have smaller blocks."""
        if self._attention is not None and name in ATTENTION:
            return self._by_letter[name]
        return getattr(self, role)

    def _is_stored(self, name: str) -> bool:
        """Whether a KV cache rounds the operand with this name."""
        return self._has_kv_cache and name in ("K", "V") and self._by_letter[name] is not None

    def _how_to_cover(self, op: str) -> str:
        if op == "matmul" and self._attention is not None:
            return f"If it is attention, {WRITTEN_OUT}. Otherwise add 'matmul' to ops. "
        return f"To round it, add {op!r} to ops. "

    def _casts(self) -> list[Cast]:
        return [getattr(self, role) for role in _EVERY_ROLE if getattr(self, role) is not None]

    def _rounds_product(
        self, roles: tuple[str, str], names: tuple[str, str], has_bias: bool
    ) -> bool:
        """Whether it changes anything in a product whose operands have these roles."""
        used = [self.output, self.grad_output, self.accumulator, self.bias if has_bias else None]
        for i in range(2):
            used += [self._operand(names[i], roles[i]), getattr(self, f"grad_{roles[i]}")]
        return any([each is not None for each in used])  # noqa: C419

    def _has_tensor_scale(self) -> bool:
        """Whether a linear product may take one scale from a whole tensor, as a function may."""
        casts = [getattr(self, role) for role in ROLES if getattr(self, role) is not None]
        own = [c for c in casts if isinstance(c, FunctionCast) or c._state is not None]
        return len(own) > 0 or any([has_tensor_scale(c) for c in casts])  # noqa: C419

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in values if value)})"


Policy.__module__ = "qfast"

Policies = Policy | Mapping[str, Policy | None]


def _each(names: Iterable[str] | str) -> Iterable[str]:
    return (names,) if isinstance(names, str) else names


def _check_skipped(name: str) -> str:
    if isinstance(name, str) and (
        name in PRODUCTS + WITH_A_WEIGHT or "::" in name or is_product(name)
    ):
        return name
    raise ValueError(
        f"skip takes kinds of product ({', '.join(PRODUCTS)}), and the functions that coverage() "
        f"lists as left out, such as 'bilinear'. Got {name!r}"
    )
