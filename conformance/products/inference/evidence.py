"""The results that a model must fit, held so that the kernels can try hundreds of models."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from ..models import Model, by_kernels, differ
from ..operands import Operands, Pair, has_tensor_scale
from ..trial import Call

_MOST_PRODUCTS = 30_000  # in a stack, unless one call has more
_LENGTHS = ("block", "chunk", "promote")


class Stack:
    """Calls of one shape, which the kernels take at once."""

    def __init__(self, calls: list[Call]) -> None:
        parts = zip(*(call.operands for call in calls), strict=True)
        self._operands = Operands(*map(np.stack, parts))
        self._got = np.stack([call.got for call in calls])
        self._counts: dict[tuple[object, ...], int] = {}
        self.length, self.results = self._operands.shape[1], self._got.size

    def wrong(self, model: Model) -> int:
        # Blocks and runs that are no shorter than the sum are all alike.
        values = (
            min(value, self.length) if name in _LENGTHS and value else value
            for name, value in vars(model).items()
        )
        if (key := (type(model), *values)) not in self._counts:
            self._counts[key] = int(differ(by_kernels(model, self._operands), self._got).sum())
        return self._counts[key]


class Evidence:
    def __init__(self, inputs: Pair) -> None:
        # Stacking calls would change their tensor scales.
        self._may_stack = not any(map(has_tensor_scale, inputs))
        self.stacks: list[Stack] = []  # the shortest sums first

    def add(self, calls: Iterable[Call]) -> None:
        groups: list[list[Call]] = []
        for call in sorted(calls, key=lambda call: call.operands.shape):
            shape = call.operands.shape
            joins = self._may_stack and groups and groups[-1][0].operands.shape == shape
            if not (joins and (len(groups[-1]) + 1) * np.prod(shape) <= _MOST_PRODUCTS):
                groups.append([])
            groups[-1].append(call)
        self.stacks = sorted([*map(Stack, groups), *self.stacks], key=lambda stack: stack.length)

    def fits(self, model: Model) -> bool:
        return not any(stack.wrong(model) for stack in self.stacks)

    def wrong(self, model: Model) -> int:
        return sum(stack.wrong(model) for stack in self.stacks)

    def failures(self, model: Model) -> list[Stack]:
        return [stack for stack in self.stacks if stack.wrong(model)]

    def best(self, model: Model, rivals: Iterable[Model], focus: Stack) -> Model:
        """The rival that gets fewest wrong in `focus`, of those that get fewer wrong in all.

        Most rivals then cost one call of the kernels.
        """
        bound, better = focus.wrong(model), []
        for rival in rivals:
            if focus.wrong(rival) < bound:
                better.append(rival)
                if not focus.wrong(rival) and self.fits(rival):
                    return rival
        total = self.wrong(model)
        chosen = sorted(better, key=focus.wrong)[:3]
        return min([model, *(each for each in chosen if self._below(each, total))], key=self.wrong)

    def _below(self, model: Model, limit: int) -> bool:
        counts = accumulate(stack.wrong(model) for stack in self.stacks)
        return all(count < limit for count in counts)
