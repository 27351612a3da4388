"""Gathers statistics one block of layers at a time, for about one pass over the batches.

Each stage calls the model itself, so whatever it does around its blocks still happens. A block that
has run returns its saved output, and the call is cut short after the stage's own block. Once a
block's successor has run, its output is dropped and NaN stands in for it. That is right only if
blocks form a chain, so each stage must reproduce the inputs that an ordinary call gave. If one does
not, every stage runs the whole model instead.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..simulate.frames.listener import ModuleCall
from ..simulate.operands.geometry import C
from ..simulate.operands.layout import Dims
from ..simulate.policies.policy import Policy
from ..simulate.products.product import Product
from ..simulate.uses import Arguments, Tracer, mapped
from .matrices import Matrices
from .statistics import Squares, Statistics

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)

Stage = dict[Tensor, Statistics]
_Call = tuple[nn.Module, int]  # a block, and how often the batch had called it before


class NoChain(Exception):
    """Skipping blocks has changed what a layer gets."""


class _Stop(BaseException):
    """Ends a call of the model. It is no Exception, which the model might catch."""


class _Dropped(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def blocks_of(model: nn.Module) -> dict[nn.Module, nn.Module | None]:
    """The blocks, each with the list that it is in, if any. They are the entries of the outermost
    lists of modules, and the modules beside those. One that is most of the model is divided."""

    def size(module: nn.Module) -> int:
        return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))

    blocks: dict[nn.Module, nn.Module | None] = {}
    total = size(model)

    def divide(parent: nn.Module) -> None:
        is_list = isinstance(parent, _CONTAINERS)
        for child in parent.children():
            has_list = any(isinstance(each, _CONTAINERS) for each in child.modules())
            is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if has_list and not (is_list and is_called and 2 * size(child) <= total):
                divide(child)
            elif is_list or size(child):
                blocks[child] = parent if is_list else None

    divide(model)
    return blocks


class Stages(Tracer):
    """A listener to a model that is simulated with no casts."""

    def __init__(
        self,
        model: nn.Module,
        calls: Sequence[Arguments],
        stacks: dict[Tensor, list[Matrices]],
        names: dict[Tensor, str],
    ) -> None:
        super().__init__(model)
        self._model, self._calls, self._stacks, self._names = model, calls, stacks, names
        self._blocks = blocks_of(model)
        # The blocks that use each weight. None stands for the code outside them all.
        self._homes: dict[Tensor, set[nn.Module | None]] = defaultdict(set)
        self._skips = False
        self._saved: list[dict[_Call, Any]] = []
        self._unsaved: set[nn.Module] = set()
        self._done: set[Tensor] = set()
        self._stage: Stage = {}
        self._needed: set[nn.Module | None] = set()
        self._last: nn.Module | None = None  # the block after which to stop
        self._is_probing = False
        self._squares = Squares()
        self._begin({}, False)

    def _begin(self, saved: dict[_Call, Any], checks: bool) -> None:
        """The state of one call of the model."""
        self._outputs, self._counts = saved, Counter[nn.Module]()
        self._inside: nn.Module | None = None
        self._previous: _Call | None = None
        self._operands: dict[int, tuple[Product, Tensor]] = {}
        self._seen: dict[Tensor, list[Tensor]] | None = defaultdict(list) if checks else None

    def _run(self, call: Arguments, saved: dict[_Call, Any], checks: bool) -> None:
        self._begin(saved, checks)
        with suppress(_Stop):
            self._model(*call[0], **call[1])

    def probe(self) -> list[list[Tensor]]:
        """Makes one ordinary call, and returns the weights of each stage, in order."""
        self._is_probing = True
        self._run(self._calls[0], {}, True)
        self._is_probing = False
        self._expected, self._usual = self._seen or {}, self._counts
        owners: dict[Tensor, nn.Module] = {p: b for b in self._blocks for p in b.parameters()}
        order = {block: i for i, block in enumerate(dict.fromkeys([*self._usual, *self._blocks]))}
        stages: dict[int, list[Tensor]] = defaultdict(list)
        for parameter in self._stacks:
            homes = self._homes[parameter]
            if not homes:
                homes.add(owners.get(parameter))
            stages[min(len(order) if each is None else order[each] for each in homes)].append(
                parameter
            )
        # No stage needs these outputs, and a head's logits for all batches can outweigh the model.
        final = max(stages, default=0)
        self._unsaved = {block for block, place in order.items() if place >= final}
        return [stages[place] for place in sorted(stages)]

    def quickly(self, stages: list[list[Tensor]]) -> Iterator[Stage]:
        """Each stage's statistics, which last until the next is asked for. It may raise NoChain."""
        self._skips, self._saved = True, [{} for _ in self._calls]
        try:
            for weights in stages:
                self._needed = {home for p in weights for home in self._homes[p]}
                block = next(iter(self._needed))
                # The last stage runs to the end, which shows any use that the others cut off.
                stops = weights is not stages[-1] and len(self._needed) == 1
                self._last = block if stops and block and self._usual[block] <= 1 else None
                if weights is stages[-1]:
                    self._unsaved = set(self._blocks)
                yield self._gather(weights)
                self._done.update(weights)
        finally:
            self._skips, self._saved = False, []
            self._begin({}, False)

    def slowly(self, stages: list[list[Tensor]]) -> Iterator[Stage]:
        for weights in stages:
            yield self._gather(weights)

    def _gather(self, weights: list[Tensor]) -> Stage:
        self._stage.clear()
        self._stage.update({p: Statistics(p, self._stacks[p]) for p in weights})
        for i, call in enumerate(self._calls):
            try:
                self._run(call, self._saved[i] if self._skips else {}, self._skips and not i)
            except Exception as error:
                if not self._skips:
                    raise
                raise NoChain from error
            seen = self._seen
            if seen is not None and not all(
                _agree(seen[p], self._expected.get(p, [])) for p in weights
            ):
                raise NoChain
        self._squares = Squares()
        for parameter, statistics in self._stage.items():
            if not all(bool(sums.diagonal(0, 1, 2).isfinite().all()) for sums in statistics.sums):
                raise NoChain if self._skips else _not_finite(self._names[parameter])
        return self._stage

    def run_module(
        self, frame: ModuleCall, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        block = frame.module
        if self._inside is not None or block not in self._blocks:
            return frame.run(forward, *args, **kwargs)
        call, previous = (block, self._counts[block]), self._previous
        self._counts[block] += 1
        self._previous = call
        if self._skips and call in self._outputs and block not in self._needed:
            return mapped(_stand_in, self._outputs[call])
        self._inside = block
        try:
            output = frame.run(forward, *args, **kwargs)
        finally:
            self._inside = None
        if not self._skips or block in self._unsaved:
            self._previous = None
            return output
        self._outputs[call] = mapped(_copy, output)
        siblings = self._blocks[block]
        if previous is not None and siblings is not None and self._blocks[previous[0]] is siblings:
            self._outputs[previous] = mapped(_dropped, self._outputs[previous])
        if block is self._last:
            raise _Stop
        return output

    def operand(
        self, frame: ModuleCall, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        self._operands[index] = product, x
        return x

    def result(
        self, frame: ModuleCall, op: str, policy: Policy, name: str, y: Tensor, dims: Dims | None
    ) -> Tensor:
        """The product has run, so its operands fit each other."""
        operands, self._operands = self._operands, {}
        if len(operands) == 2 and all(x.numel() for _, x in operands.values()):
            for i, (product, x) in operands.items():
                if product.roles[i] == "weight":
                    self._add(frame, product, i, x, operands[1 - i][1])
        return y

    def _add(self, frame: ModuleCall, product: Product, i: int, weight: Tensor, x: Tensor) -> None:
        sources = frame.origin(weight).sources
        viewed = self.viewed_by(weight, sources)
        for parameter in [p for p in viewed or sources if p in self._stacks]:
            if self._is_probing:
                self._homes[parameter].add(self._inside)
            elif self._skips and self._missed(parameter):
                raise NoChain
            if self._seen is not None and (self._is_probing or parameter in self._stage):
                self._seen[parameter].append(_summary(x, product.dims(1 - i, C).unsplit()))
                if self._is_probing and not bool(x.isfinite().all()):
                    raise _not_finite(self._names[parameter])
            if (statistics := self._stage.get(parameter)) is None:
                continue
            if viewed:
                offset = weight.storage_offset() - parameter.storage_offset()
                labels = statistics.labels.as_strided(weight.shape, weight.stride(), offset)
            else:
                labels = self.redone(weight, parameter, statistics.labels)
            try:
                with torch.autocast(x.device.type, enabled=False):
                    statistics.add(product.geometry, i, labels, x, self._squares)
            except ValueError as error:
                raise ValueError(f"gptq cannot round {self._names[parameter]}: {error}") from None

    def _missed(self, parameter: Tensor) -> bool:
        """Whether the weight's own stage skips this use of it, or was cut off before it."""
        block = self._inside
        if block not in self._homes[parameter]:
            return True
        is_extra = block is not None and self._counts[block] > max(self._usual[block], 1)
        return is_extra and parameter in self._done


def _summary(x: Tensor, summed: tuple[int, ...]) -> Tensor:
    """The size of each feature of an input."""
    others = [d for d in range(x.ndim) if d not in summed]
    return x.abs().mean(others, dtype=torch.float32) if others else x.abs().float()


def _agree(seen: list[Tensor], expected: list[Tensor]) -> bool:
    """To within what a device's order of summation explains."""
    return len(seen) == len(expected) and all(
        a.shape == b.shape and bool((a - b).abs().sum() <= 1e-3 * b.sum())
        for a, b in zip(seen, expected, strict=True)
    )


def _not_finite(name: str) -> ValueError:
    return ValueError(
        f"gptq cannot round {name}: its inputs on these batches hold NaN or infinity, or are too "
        "large to square"
    )


def _copy(x: Any) -> Any:
    """Since the model may write to a block's output."""
    return x.clone() if isinstance(x, Tensor) else x


def _dropped(x: Any) -> Any:
    is_float = type(x) is Tensor and x.is_floating_point() and x.layout == torch.strided
    return _Dropped(x.shape, x.dtype, x.device) if is_float and not x.is_nested else x


def _stand_in(x: Any) -> Any:
    if isinstance(x, _Dropped):
        return torch.full(x.shape, math.nan, dtype=x.dtype, device=x.device)
    return _copy(x)
