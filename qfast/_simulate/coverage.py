"""What a simulation has rounded, and what it has left out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from qref._formats import Scaled, display_name

from .._cast import Cast
from .._eager import evaluated_while_tracing
from .._text_table import text_table
from .geometry import A, B, C, others
from .policy import Policy

if TYPE_CHECKING:
    from .scope import Scope


class Sighting(NamedTuple):
    op: str
    function: str
    reason: str  # why it was left out, or empty
    roles: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    axes: tuple[tuple[int, ...], ...] = ()  # of both operands, in each product
    has_bias: bool = False


def note(scope: "Scope", sighting: Sighting) -> None:
    _note(scope, *sighting)


@evaluated_while_tracing
def _note(scope: "Scope", *fields: Any) -> None:
    if scope.simulated:
        scope.sightings[Sighting(*fields)] = None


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


@dataclass(frozen=True)
class LeftOut:
    module: str
    op: str
    function: str
    reason: str


@dataclass(frozen=True, repr=False)
class Coverage:
    """What the calls so far have run. It prints as two tables."""

    covered: tuple[Covered, ...]
    left_out: tuple[LeftOut, ...]

    def __repr__(self) -> str:
        rounded = [
            [*_where(entry), entry.product, entry.operand, *_how(entry.cast, entry.axis)]
            for entry in self.covered
            if entry.cast is not None or (entry.product == "forward" and entry.axis)
        ]
        headings = ["Module", "Op", "Function", "Product", "Operand", "Format", "Rounding", "Axis"]
        parts = [text_table(headings, rounded) if rounded else "Nothing has been rounded."]
        if self.left_out:
            rows = [[*_where(entry), entry.reason] for entry in self.left_out]
            parts.append(text_table(["Left out", "Op", "Function", "Why"], rows))
        return "\n\n".join(parts)


def _where(entry: Covered | LeftOut) -> list[str]:
    return [entry.module or "(model)", entry.op, entry.function]


def _how(cast: Cast | None, axis: tuple[int, ...]) -> list[str]:
    how = ["not rounded", ""] if cast is None else [display_name(cast.fmt), cast.rounding]
    return [*how, ",".join(map(str, axis))]


def coverage_of(scopes: Iterable["Scope"], hidden: Iterable[LeftOut]) -> Coverage:
    covered: dict[tuple[Any, ...], Covered] = {}
    left_out = list(hidden)
    for scope in scopes:
        for sighting in scope.sightings:
            where = (scope.name, sighting.op, sighting.function)
            if sighting.reason or scope.policy is None:
                left_out.append(LeftOut(*where, sighting.reason))
                continue
            for product, operand, cast, axis in _tensors(sighting, scope.policy):
                covered[*where, product, operand, axis] = Covered(
                    *where, product, operand, cast, axis
                )
        if not scope.sightings and any(p.ndim > 1 for p in scope.module.parameters(recurse=False)):
            left_out.append(LeftOut(scope.name, "", "", "no known operator has run in it yet"))
    return Coverage(tuple(covered.values()), tuple(left_out))


def _tensors(
    sighting: Sighting, policy: Policy
) -> Iterator[tuple[str, str, Cast | None, tuple[int, ...]]]:
    def result(product: str, role: str) -> tuple[str, str, Cast | None, tuple[int, ...]]:
        cast = getattr(policy, role)
        has_axis = cast is not None and isinstance(cast.fmt, Scaled)
        return product, role, cast, (cast.axis,) if has_axis else ()

    if not sighting.roles:
        yield from (result("forward", "output"), result("backward", "grad_output"))
        return
    roles, names, axes = (
        (*sighting.roles, "grad_output"),
        (*sighting.names, "grad_output"),
        iter(sighting.axes),
    )
    for made in (C, A, B):
        product = "forward" if made == C else f"{names[made]} gradient"
        if made != C and roles[made] == "weight" and policy.hadamard:
            product += f", Hadamard {policy.hadamard}"
        for operand in others(made):
            yield product, names[operand], getattr(policy, roles[operand]), next(axes)
        if made == C and sighting.has_bias:
            yield result(product, "bias")
        yield result(product, "output" if made == C else f"grad_{roles[made]}")
