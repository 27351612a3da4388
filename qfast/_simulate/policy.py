"""`Policy`: which cast each role gets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from fnmatch import fnmatchcase

import torch

from qref._formats import Summing, check_choice, check_int, check_summing

from .._cast import Cast, CastSpec, as_cast

PRODUCTS = ("linear", "conv", "attention", "matmul")
OPS = (*PRODUCTS, "norm", "activation", "pooling", "embedding", "loss")
OPERANDS = ("input", "weight", "grad_output")
ROLES = ("input", "weight", "output", "grad_output", "grad_input", "grad_weight", "bias")


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """A cast for each role in the operators that `ops` names. None leaves a role alone.

    `input`, `weight` and `grad_output` are the operands of the three products, and `output`,
    `grad_input` and `grad_weight` their results. An operator that is not a product has only
    `output` and `grad_output`. `accumulator` sums all three products, as in `matmul`. `hadamard` is
    the size of a rotation of the weight gradient's operands, whose signs come from `hadamard_seed`.
    """

    input: Cast | None
    weight: Cast | None
    output: Cast | None
    grad_output: Cast | None
    grad_input: Cast | None
    grad_weight: Cast | None
    bias: Cast | None
    accumulator: Summing | None
    ops: tuple[str, ...]
    hadamard: int | None
    hadamard_seed: int

    def __init__(
        self,
        input: CastSpec | None = None,
        weight: CastSpec | None = None,
        output: CastSpec | None = None,
        grad_output: CastSpec | None = None,
        grad_input: CastSpec | None = None,
        grad_weight: CastSpec | None = None,
        bias: CastSpec | None = None,
        accumulator: Summing | None = None,
        ops: Iterable[str] | str = ("linear", "conv"),
        *,
        hadamard: int | None = None,
        hadamard_seed: int = 0,
    ) -> None:
        specs = (input, weight, output, grad_output, grad_input, grad_weight, bias)
        casts = {role: as_cast(role, spec) for role, spec in zip(ROLES, specs, strict=True)}
        for role in OPERANDS:
            if getattr(getattr(casts[role], "scale", None), "requires_grad", False):
                raise ValueError(f"{role}: a Policy cannot learn a scale. Use a Quantizer for that")
        if accumulator is not None:
            check_summing(accumulator)
        names = (ops,) if isinstance(ops, str) else ops
        if hadamard is not None and check_int("hadamard", hadamard, 2, 4096).bit_count() != 1:
            raise ValueError(f"hadamard must be a power of two, got {hadamard}")
        vars(self).update(
            casts,
            accumulator=accumulator,
            ops=tuple(dict.fromkeys(check_choice("op", name, OPS) for name in names)),
            hadamard=hadamard,
            hadamard_seed=check_int("hadamard_seed", hadamard_seed, 0, 2**64 - 1),
        )
        # Made now, since the compiler could not follow the making.
        vars(self)["_rotation"] = hadamard and _signed_hadamard(hadamard, hadamard_seed)

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in values if value)})"


Policy.__module__ = "qfast"

Policies = Policy | Mapping[str, Policy | None]


def _signed_hadamard(size: int, seed: int) -> torch.Tensor:
    """Sylvester's matrix of ones and minus ones, with the sign of each row drawn."""
    draws = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(seed), device="cpu")
    matrix = torch.ones(1, 1, dtype=torch.int8, device="cpu")
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * (1 - 2 * draws).to(torch.int8)


def assign(model: torch.nn.Module, policies: Policies) -> dict[torch.nn.Module, Policy | None]:
    """The policy of each module that a pattern matches, by one of its names or an ancestor's."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    rules = {"*": policies} if isinstance(policies, Policy) else policies
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(f"give a Policy, or a dict from patterns to policies, not {policies!r}")
    named = list(model.named_modules(remove_duplicate=False))
    assigned: dict[torch.nn.Module, Policy | None] = {}
    for pattern, policy in rules.items():
        if not isinstance(pattern, str) or not isinstance(policy, Policy | None):
            raise TypeError(
                f"a rule maps a string to a Policy or None, got {pattern!r}: {policy!r}"
            )
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            names = [name for name, _ in named if name]
            near = get_close_matches(pattern, names, 5, cutoff=0.3) or names[:5]
            raise ValueError(
                f"the pattern {pattern!r} matches no module. Patterns match the names in "
                f"named_modules(), such as: {', '.join(map(repr, ['*', *near]))}"
            )
        assigned |= {inner: policy for module in matches for inner in module.modules()}
    return assigned
