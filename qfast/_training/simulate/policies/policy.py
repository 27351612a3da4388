"""`Policy`: which cast each role gets."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from qfast._training.casts.cast import Cast, CastSpec, as_cast, warn_if_unsigned
from qref._formats import AnyAccumulator, check_accumulator, check_choice, check_int

from ..operands.layout import has_tensor_scale
from .names import WITH_A_WEIGHT, is_product

PRODUCTS = ("linear", "conv", "attention", "matmul", "recurrent")
OPS = (*PRODUCTS, "norm", "activation", "pooling", "embedding", "loss")
OPERANDS = ("input", "weight", "grad_output")
ROLES = ("input", "weight", "output", "grad_output", "grad_input", "grad_weight", "bias")
_DEFAULT_OPS = ("linear", "conv")


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """A cast for each role in the operators that `ops` names. None leaves a role alone.

    `input`, `weight` and `grad_output` are the operands of the three products, and `output`,
    `grad_input` and `grad_weight` their results. An operator that is not a product has only
    `output` and `grad_output`. `accumulator` sums all three products, as in `matmul`. `hadamard` is
    the size of a rotation of the weight gradient's operands, whose signs come from `hadamard_seed`.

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

    def __init__(
        self,
        input: CastSpec | None = None,
        weight: CastSpec | None = None,
        output: CastSpec | None = None,
        grad_output: CastSpec | None = None,
        grad_input: CastSpec | None = None,
        grad_weight: CastSpec | None = None,
        bias: CastSpec | None = None,
        accumulator: AnyAccumulator | None = None,
        ops: Iterable[str] | str = _DEFAULT_OPS,
        *,
        hadamard: int | None = None,
        hadamard_seed: int = 0,
        skip: Iterable[str] | str = (),
    ) -> None:
        specs = (input, weight, output, grad_output, grad_input, grad_weight, bias)
        casts = {role: as_cast(role, spec) for role, spec in zip(ROLES, specs, strict=True)}
        for role in OPERANDS:
            if getattr(getattr(casts[role], "scale", None), "requires_grad", False):
                raise ValueError(f"{role}: a Policy cannot learn a scale. Use a Quantizer for that")
        if accumulator is not None:
            check_accumulator(accumulator)
        skipped = tuple(dict.fromkeys(map(_check_skipped, _each(skip))))
        names = [check_choice("op", name, OPS) for name in _each(ops)]
        if ops is not _DEFAULT_OPS and (both := [name for name in names if name in skipped]):
            raise ValueError(f"{both[0]!r} is in both ops and skip. Take it out of one")
        if hadamard is not None and check_int("hadamard", hadamard, 2, 4096).bit_count() != 1:
            raise ValueError(f"hadamard must be a power of two, got {hadamard}")
        vars(self).update(
            casts,
            accumulator=accumulator,
            ops=tuple(name for name in dict.fromkeys(names) if name not in skipped),
            skip=skipped,
            hadamard=hadamard,
            hadamard_seed=check_int("hadamard_seed", hadamard_seed, 0, 2**64 - 1),
        )
        warn_if_unsigned("weight", self.weight)
        self._warn_of_ignored_axes()

    def _warn_of_ignored_axes(self) -> None:
        for role in OPERANDS:
            cast = getattr(self, role)
            if cast is not None and cast.axis != -1 and any(op in PRODUCTS for op in self.ops):
                warnings.warn(
                    f"{role}: axis={cast.axis} is ignored in a product, whose blocks always run "
                    "along the dimension that it sums over. Leave the axis out",
                    stacklevel=3,
                )

    def _for(self, op: str) -> "Policy | None":
        """What of it applies to this kind of operator, or None if nothing does."""
        return self if op in self.ops else None

    def _operand(self, name: str, role: str) -> Cast | None:
        """The cast of a product's operand. `name` is its role, or a letter of attention's."""
        return getattr(self, role)

    def _how_to_cover(self, op: str) -> str:
        return f"To round it, add {op!r} to ops. "

    def _casts(self) -> list[Cast]:
        return [getattr(self, role) for role in ROLES if getattr(self, role) is not None]

    def _rounds_product(
        self, roles: tuple[str, str], names: tuple[str, str], has_bias: bool
    ) -> bool:
        """Whether it changes anything in a product whose operands have these roles."""
        used = [self.output, self.grad_output, self.accumulator, self.bias if has_bias else None]
        for i in range(2):
            used += [self._operand(names[i], roles[i]), getattr(self, f"grad_{roles[i]}")]
        return any([each is not None for each in used])  # noqa: C419

    def _has_tensor_scale(self) -> bool:
        return any([has_tensor_scale(cast) for cast in self._casts()])  # noqa: C419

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
