"""What a simulation has rounded, and what it has left out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from qfast._training.casts.cast import Cast
from qfast._training.text_table import printable, text_table
from qref._formats import AnyAccumulator

from ..operands.geometry import A, B, C, others
from ..operands.layout import has_axis
from .caveats import caveats, name_of
from .policy import Policy
from .record import ALONE, OPERATOR, RAN, UNROUNDED, USED
from .rules import Assignment


class CoverageRecord(NamedTuple):
    """One operator that ran in a module: how it was covered, or why it was left out."""

    op: str
    function: str
    reason: str  # why it was left out, or empty
    roles: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    axes: tuple[tuple[int, ...], ...] = ()  # of both operands, in each pass that is covered
    has_bias: bool = False
    dtype: str = ""  # in which it multiplies
    forward_only: bool = False  # of an operator that is not a product


@dataclass(frozen=True)
class Covered:
    """One tensor of one operator."""

    module: str
    op: str
    function: str  # torch's name for it
    product: str  # "forward", or the gradient that is being made
    operand: str
    cast: Cast | None  # None if the policy leaves this role alone
    axis: tuple[int, ...]  # the dimensions that the product sums over, or a result's own axis
    accumulator: AnyAccumulator | None = None  # what sums the product. None is torch's own sum


@dataclass(frozen=True)
class LeftOut:
    module: str
    op: str
    function: str
    reason: str


@dataclass(frozen=True, repr=False)
class Coverage:
    """What the calls so far have run. It prints as tables, and any notes."""

    covered: tuple[Covered, ...]
    left_out: tuple[LeftOut, ...]
    unrounded: tuple[str, ...] = ()  # weights that a policy asks to round, and that ran unrounded
    notes: tuple[str, ...] = ()  # what else to know before trusting a result

    def __repr__(self) -> str:
        rounded = [
            [*_where(entry), entry.product, entry.operand, *_how(entry.cast, entry.axis)]
            for entry in self.covered
            if entry.cast is not None or (entry.product.startswith("forward") and entry.axis)
        ]
        headings = ["Module", "Op", "Function", "Product", "Operand", "Format", "Rounding", "Axis"]
        parts = [text_table(headings, rounded) if rounded else "Nothing has been rounded."]
        sums = {(*_where(x), str(x.accumulator)): 0 for x in self.covered if x.accumulator}
        if sums:
            parts.append(text_table(["Summed", "Op", "Function", "By"], list(map(list, sums))))
        if self.left_out:
            rows = [[*_where(entry), entry.reason] for entry in self.left_out]
            parts.append(text_table(["Left out", "Op", "Function", "Why"], rows))
        if self.unrounded:
            parts.append(f"These weights ran unrounded: {printable(', '.join(self.unrounded))}.")
        return "\n\n".join(parts + [f"Note: {printable(note)}." for note in self.notes])


def _where(entry: Covered | LeftOut) -> list[str]:
    return [entry.module or "(model)", entry.op, entry.function]


def _how(cast: Cast | None, axis: tuple[int, ...]) -> list[str]:
    how = ["not rounded", ""] if cast is None else [name_of(cast), cast.rounding]
    return [*how, ",".join(map(str, axis))]


def coverage_of(
    members: Iterable[tuple[str, Module | None, Assignment]], notes: Iterable[str]
) -> Coverage:
    """Each member is a name, a module (None if it has been freed) and its assignment."""
    covered: dict[tuple[Any, ...], Covered] = {}
    left_out: list[LeftOut] = []
    unrounded: list[str] = []
    remarks, alone = list(notes), []
    for name, module, assignment in members:
        record = assignment.record
        operators = [CoverageRecord(*fields) for fields in record.facts(OPERATOR)]
        for operator in operators:
            where = (name, operator.op, operator.function)
            policy = assignment.policy and assignment.policy._for(operator.op)
            if operator.reason or policy is None:
                left_out.append(LeftOut(*where, operator.reason))
                continue
            accumulator = policy.accumulator if operator.roles else None
            for product, operand, cast, axis in _tensors(operator, policy):
                entry = Covered(*where, product, operand, cast, axis, accumulator)
                covered[*where, product, operand, axis] = entry
            remarks += caveats(policy, operator.op, operator.roles, operator.names, operator.dtype)
        alone += [name] * len(record.facts(ALONE))
        weights = [own for (own,) in record.facts(UNROUNDED)]
        if module is not None:
            if isinstance(module, torch.jit.ScriptModule):
                left_out.append(LeftOut(name, "", "", "qfast cannot see inside TorchScript"))
            elif matrices_of(module) and not operators and not record.facts(USED):
                left_out.append(LeftOut(name, "", "", "no known operator has run in it yet"))
            weights += _unseen_weights(module, assignment)
        unrounded += [f"{name}.{own}" if name else own for own in weights]
    if alone:
        remarks.append(
            f"modules were called from outside the model's forward, first {alone[0]}. Operators "
            "that ran between such calls were not seen"
        )
    distinct = (tuple(dict.fromkeys(each)) for each in (left_out, unrounded, remarks))
    return Coverage(tuple(covered.values()), *distinct)  # type: ignore[arg-type]


def matrices_of(module: Module) -> list[str]:
    return [
        name
        for name, parameter in module.named_parameters(recurse=False)
        if not torch.nn.parameter.is_lazy(parameter) and parameter.ndim > 1
    ]


def _unseen_weights(module: Module, assignment: Assignment) -> list[str]:
    """The weight matrices of a module that ran without being seen to use any, as happens inside
    TorchScript or a custom kernel."""
    policy, record = assignment.policy, assignment.record
    ran = record.facts(RAN) or isinstance(module, torch.jit.ScriptModule)
    asks = policy is not None and policy.weight is not None
    return matrices_of(module) if asks and ran and not record.facts(USED) else []


def _tensors(
    operator: CoverageRecord, policy: Policy
) -> Iterator[tuple[str, str, Cast | None, tuple[int, ...]]]:
    def result(product: str, role: str) -> tuple[str, str, Cast | None, tuple[int, ...]]:
        cast = getattr(policy, role)
        return product, role, cast, (cast.axis,) if has_axis(cast) else ()

    if not operator.roles:
        yield result("forward", "output")
        if not operator.forward_only:
            yield result("backward", "grad_output")
        return
    roles, names, axes = (
        (*operator.roles, "grad_output"),
        (*operator.names, "grad_output"),
        iter(operator.axes),
    )
    casts = [policy._given(names[i], roles[i]) for i in (A, B, C)]
    is_stored = policy._is_stored(names[B])
    for made in (C, A, B)[: len(operator.axes) // 2]:
        product = "forward" if made == C else f"{names[made]} gradient"
        if made != C and roles[made] == "weight" and policy.hadamard:
            product += f", Hadamard {policy.hadamard}"
        rounded = [i for i in others(made) if not (i == B and is_stored and made != C)]
        unrotated = product
        if policy.rotation and (policy.accumulator or any(casts[i] for i in rounded)):
            product += f", Hadamard {policy.rotation}"
        for operand in others(made):
            axis = next(axes)
            if operand == B and is_stored:  # along the head dimension, whatever the pass
                last = operator.axes[1][0]  # K is transposed, and V is not
                axis = (last,) if names[B] == "K" else (last + 1,)
            if (cast := casts[operand]) is not None and cast.block is not None:
                axis = (cast.axis,)  # given scales have their own blocks, in every pass
            # A KV cache's values are rotated back before they meet the probabilities.
            is_apart = made == C and is_stored and names[operand] == "P"
            yield unrotated if is_apart else product, names[operand], cast, axis
        if made == C and operator.has_bias:
            yield result(product, "bias")
        yield result(product, "output" if made == C else f"grad_{roles[made]}")
