"""Finds how a model uses each weight: with which cast, and summed along which axes."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from qfast._backends.memory import overlap, view_of

from ..casts.cast import Cast, refuse_state
from ..text_table import printable
from .frames.listener import Listener, ModuleCall
from .frames.site import is_dense_float
from .modules.membership import listen
from .operands import layers, whole
from .operands.geometry import C
from .operands.layout import Dims
from .operands.whole import Part
from .policies.coverage import Coverage
from .policies.policy import Policies, Policy
from .policies.rules import Rule, label, match
from .products.product import Product
from .rounded import note_rounded
from .simulation import start

# An expert's number: the 3 in "experts.3.w1.weight" or "experts.expert_3.wi.weight", but not the 1.
_NUMBER = re.compile(r"\d+(?=\.|$)(?<!\.[a-z]\d)")


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Use(NamedTuple):
    """`round_operand(cast, part.of(parameter), dims)` is what the forward pass multiplies."""

    part: Part
    cast: Cast | None
    dims: Dims | None  # None where it is not an operand of a product
    where: str  # the module, for messages


class Weight(NamedTuple):
    name: str  # in `named_parameters()`, so the first of a tied weight's names
    parameter: Tensor
    uses: list[Use]  # they cover the parameter. Where two overlap, the later one counts


class _Step(NamedTuple):
    """How a weight was made. Weights among the arguments are replaced by their own steps."""

    call: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    result: int  # which of the call's results it is

    def redone(self, parameter: Tensor, instead: Tensor) -> Tensor:
        def change(x: Any) -> Any:
            if isinstance(x, _Step):
                return x.redone(parameter, instead)
            return instead if x is parameter else x

        y = self.call(*mapped(change, self.args), **mapped(change, self.kwargs))
        return y if isinstance(y, Tensor) else y[self.result]


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is dict:
        return {key: mapped(function, value) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(mapped(function, each) for each in x)
    return function(x)


class Tracer(Listener):
    """Follows how weights are made from a model's parameters."""

    def __init__(self, model: Module) -> None:
        self._steps = WeakTensorKeyDictionary()
        self._by_memory: dict[int, list[Tensor]] = defaultdict(list)
        for parameter in model.parameters():
            if not torch.nn.parameter.is_lazy(parameter) and parameter.layout == torch.strided:
                self._by_memory[parameter.untyped_storage().data_ptr()].append(parameter)

    def derived(self, weights: list[Tensor], call: Callable[..., Any], *arguments: Any) -> None:
        args, kwargs = mapped(
            lambda x: self._steps.get(x, x) if isinstance(x, Tensor) else x, arguments
        )
        for index, x in enumerate(weights):
            if not isinstance(x, torch.nn.Parameter):
                self._steps[x] = _Step(call, args, kwargs, index)

    def viewed_by(self, x: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that `x` shares memory with."""
        memory = x.untyped_storage().data_ptr()
        # A lazy module's parameter had no memory when `_by_memory` was made.
        sharing = self._by_memory.get(memory) or [
            p for p in sources if p.untyped_storage().data_ptr() == memory
        ]
        return [p for p in sharing if overlap(view_of(p), view_of(x))]

    def redone(self, x: Tensor, parameter: Tensor, instead: Tensor) -> Tensor:
        """What `x` would be if it had been made from `instead`. KeyError if that is unknown."""
        step: _Step = self._steps[x]
        return step.redone(parameter, instead)


class _Finder(Tracer):
    """Notes which part of which parameter each product uses, and how."""

    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.uses: dict[Tensor, dict[tuple[Any, ...], Use]] = defaultdict(dict)

    def operand(
        self, frame: ModuleCall, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        if product.roles[index] == "weight":
            self._add(frame, x, product.cast(index), product.dims(index, C))
        elif frame.origin(x).sources:
            self.mixed(frame, x)
        return x

    def mixed(self, frame: ModuleCall, weight: Tensor) -> None:
        if is_dense_float(weight):
            self._add(frame, weight, None, None)

    def _add(self, frame: ModuleCall, x: Tensor, cast: Cast | None, dims: Dims | None) -> None:
        if not x.numel():
            return
        sources, where = frame.origin(x).sources, frame.label()
        parts = {p: whole.viewed(p, x) for p in self.viewed_by(x, sources)}
        if not parts and len(sources) == 1 and dims is not None and cast is not None:
            parts = self._copied(sources[0], x, dims)
        if not parts and cast is not None:
            raise ValueError(
                f"the weight in {where} is computed on each call, so it cannot be rounded once. "
                "Give that module the policy None, or use simulate"
            )
        # An unrounded tensor that is computed from a parameter needs all of it to stay unrounded.
        for p, part in (parts or {p: whole.viewed(p, p) for p in sources}).items():
            self.uses[p].setdefault((part, id(cast), dims), Use(part, cast, dims, where))

    def _copied(self, parameter: Tensor, x: Tensor, dims: Dims) -> dict[Tensor, Part]:
        """The part of `parameter` that `x` is a copy of, if it is one.

        Repeating the steps that made `x` on a tensor of positions shows where each element is from.
        """
        try:
            places = self.redone(x, parameter, whole.positions(parameter))
            memory = Part(0, (parameter.numel(),), (1,)).of(parameter)
            found = memory[places.long().clamp(0, len(memory) - 1)]
        except (KeyError, RuntimeError):  # not made by torch, or by what takes no other dtype
            return {}
        same = found.shape == x.shape and bool(((found == x) | (found.isnan() & x.isnan())).all())
        return {parameter: whole.gathered(parameter, places, dims)} if same else {}


def arguments_of(batch: Any) -> Arguments:
    """A batch is a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def held(batches: Iterable[Any]) -> list[Any]:
    """An iterator may fill one buffer again and again, so its tensors are copied."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. For one batch, "
            "give [batch]"
        )
    if not isinstance(batches, Sequence):
        batches = (mapped(_copy_if_tensor, batch) for batch in batches)
    if not (batches := list(batches)):
        raise ValueError("batches is empty. If it is an iterator, it may have been used up")
    return batches


def _copy_if_tensor(x: Any) -> Any:
    return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x


def note_written(weights: Iterable[Weight]) -> None:
    for _, parameter, uses in weights:
        for use in uses:
            note_rounded(parameter, use.cast, use.part.of(parameter), use.dims)


def refuse_weights_with_state(model: Module, policies: Policies, caller: str) -> None:
    for rule in match(model, policies)[1].values():
        if rule.policy is not None:
            refuse_state("weight", rule.policy.weight, caller)


def find_uses(
    model: Module, policies: Policies, calls: Iterable[Arguments] | None, fills: bool = False
) -> tuple[dict[Tensor, list[Use]], list[str]]:
    """Each parameter's uses, rounded or not, and the names of the weights that a policy asks to
    round and that have no rounded use. With no `calls`, the modules' classes say what the uses are.

    The model runs on each of `calls` in turn, until no weight is left. With `fills`, the classes
    then say how the layers that did not run use theirs.
    """
    matched = match(model, policies)[1]
    if calls is None:
        return _by_class(model, {module: rule.policy for module, rule in matched.items()}), []
    finder, modes = _Finder(model), {module: module.training for module in model.modules()}
    uses: dict[Tensor, list[Use]] = {}
    left: list[str] = []
    with start(model, policies) as simulation, torch.no_grad():
        for rule in simulation._rules.rules:
            rule.has_casts = False  # no warning of idle patterns: `find_weights` gives its own
        if simulation._rules.scales is not None:
            simulation._rules.scales.seen = {}  # as in calibration, which needs no scale yet
        stop = listen(model, finder, borrows=True)
        try:
            for args, kwargs in calls:
                model.eval()(*args, **kwargs)
                uses = {p: list(each.values()) for p, each in finder.uses.items()}
                left = _complete(model, matched, uses, simulation.coverage())
                if not left:
                    break
            if fills:
                left = fill_by_class(model, matched, uses, left, simulation.coverage())
        finally:
            for module, training in modes.items():
                module.training = training
            stop()
    return uses, left


def find_weights(
    model: Module,
    policies: Policies,
    calls: Iterable[Arguments] | None,
    caller: str,
    fills: bool = True,
) -> list[Weight]:
    """The weights that the policies round, in the order of their first use. Each can be replaced
    by one rounded tensor, or this raises ValueError. It warns of those that are left."""
    uses, left = find_uses(model, policies, calls, fills)
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    rounded = [p for p in uses if any(use.cast is not None for use in uses[p])]
    if not rounded and calls is None:
        raise ValueError("the policies give no layer of this model a `weight` cast")
    if not rounded:
        raise ValueError("no product that has a `weight` cast ran on these inputs")
    for parameter in rounded:
        for use in uses[parameter]:
            if use.cast is not None and use.dims is not None and use.dims.rotation is not None:
                raise ValueError(
                    f"the weight in {use.where} is rounded after a rotation, which its input needs "
                    "too. Leave rotation out, or use simulate with cache_weights=True"
                )
        if parameter not in names:
            raise ValueError(
                f"the weight in {uses[parameter][0].where} is not a parameter of the model between "
                "calls, as when it is offloaded or sharded. Round it first, or use simulate"
            )
        _check_agreement(parameter, uses[parameter])
    weights = [Weight(names[p], p, cover(printable(names[p]), p, uses[p])) for p in rounded]
    if left:
        warnings.warn(
            f"{caller} left these unrounded, since no product that it can round used them on "
            f"these inputs: {printable(', '.join(left))}. Give their modules the policy None "
            "to say so",
            stacklevel=3,
        )
    return weights


def _by_class(model: Module, policies: dict[Module, Policy | None]) -> dict[Tensor, list[Use]]:
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    for name, module in model.named_modules():
        for parameter, own in _own_uses(name, module, policies.get(module)).items():
            uses[parameter] += own
    return dict(uses)


def _own_uses(name: str, module: Module, policy: Policy | None) -> dict[Tensor, list[Use]]:
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    where, asked = label(name, module), None if policy is None else policy.weight
    for parameter, op, dims in layers.operands(module, where, asked):
        cast = None
        if policy is not None and dims is not None and op in policy.ops:
            cast = policy._in(name).weight
            rotation = policy.rotation and (policy.rotation, policy.hadamard_seed)
            dims = dims._replace(rotation=rotation or None)
        uses[parameter].append(Use(whole.viewed(parameter, parameter), cast, dims, where))
    return uses


def fill_by_class(
    model: Module,
    matched: dict[Module, Rule],
    uses: dict[Tensor, list[Use]],
    left: list[str],
    coverage: Coverage,
) -> list[str]:
    """Adds the uses of torch's own layers that did not run. Returns the names still left."""
    still = []
    for name in left:
        where = name.rpartition(".")[0]
        found: list[Use] = []
        if name not in coverage.unrounded:
            module, parameter = model.get_submodule(where), model.get_parameter(name)
            with suppress(ValueError):  # its class does not show it
                found = _own_uses(where, module, matched[module].policy).get(parameter, [])
                uses[parameter] = found
        still += [] if found else [name]
    return still


def _complete(
    model: Module, matched: dict[Module, Rule], uses: dict[Tensor, list[Use]], coverage: Coverage
) -> list[str]:
    """Adds the uses of experts that did not run. Returns the names of the weights that are left."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    unreached: dict[Tensor, Policy] = {
        parameter: rule.policy
        for module, rule in matched.items()
        if rule.policy is not None and rule.policy.weight is not None
        for parameter in module.parameters(recurse=False)
        if parameter not in uses and names[parameter] not in coverage.unrounded
    }
    uses |= _like_their_siblings(model, uses, unreached)
    unused = {entry.module for entry in coverage.left_out if not entry.op}
    left = [
        names[p]
        for p in unreached
        if p not in uses and p.ndim > 1 and names[p].rpartition(".")[0] in unused
    ]
    return [*coverage.unrounded, *left]


def _like_their_siblings(
    model: Module, uses: dict[Tensor, list[Use]], unreached: dict[Tensor, Policy]
) -> dict[Tensor, list[Use]]:
    """Uses for experts that are separate modules and did not run. Each copies those of a parameter
    that has the same class of owner, the same layout, and the same name apart from numbers."""

    def kinds() -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
        for name, p in model.named_parameters():
            owner = type(model.get_submodule(name.rpartition(".")[0]))
            if not torch.nn.parameter.is_lazy(p) and p.layout == torch.strided:
                yield p, (_NUMBER.sub("", name), owner, p.shape, p.stride())

    seen = {kind: uses[p] for p, kind in kinds() if p in uses and all(u.cast for u in uses[p])}
    return {
        p: [use._replace(cast=unreached[p].weight) for use in seen[kind]]
        for p, kind in kinds()
        if p in unreached and kind in seen
    }


def cover(name: str, parameter: Tensor, uses: list[Use]) -> list[Use]:
    """What to write, in order. The parts that were used come last, and so keep their own values."""
    if sum(torch.Size(use.part.sizes).numel() for use in uses) >= parameter.numel():
        reached = torch.zeros_like(parameter, dtype=torch.bool)
        for use in uses:
            use.part.of(reached).fill_(True)
        if reached.all():
            return uses
    first = next(use for use in uses if use.cast is not None)
    parts = whole.like_parts(first.part, parameter.numel())
    if parts is None or any((use.cast, use.dims) != (first.cast, first.dims) for use in uses):
        raise ValueError(
            f"{first.where} used only part of {name}, which does not show how to round the rest. "
            "Give inputs that reach all of it, give that module the policy None, or use simulate"
        )
    used = {use.part for use in uses}
    return [first._replace(part=part) for part in parts if part not in used] + uses


def _check_agreement(parameter: Tensor, uses: list[Use]) -> None:
    for first, second in combinations(uses, 2):
        views = view_of(first.part.of(parameter)), view_of(second.part.of(parameter))
        same = first.cast == second.cast and (
            first.cast is None or (first.part, first.dims) == (second.part, second.dims)
        )
        if not same and overlap(*views):
            raise ValueError(
                f"{first.where} and {second.where} share a weight, but round it differently. "
                "Give them the policy None, untie them, or use simulate. If search chose these "
                "policies, search again with both in `keep`, so that the budget still holds"
            )
