"""`round_weights`: rounds each weight once, along the axis that its product sums over."""

from collections import defaultdict
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._cast import Cast
from .._memory import overlap, view_of
from .geometry import C
from .listener import Listener
from .operands import Dims, round_operand
from .policy import Policies
from .product import Product
from .simulation import simulate
from .site import Site


class _Use(NamedTuple):
    view: Tensor
    cast: Cast | None
    dims: Dims | None
    where: str


class _Finder(Listener):
    def __init__(self) -> None:
        self.uses: dict[tuple[Any, ...], _Use] = {}

    def operand(
        self, site: Site, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        if product.roles[index] == "weight":
            self._add(site, x, product.cast(index), product.geometry.dims(index, C))
        return x

    def lookup(self, site: Site, table: Tensor) -> None:
        self._add(site, table, None, None)

    def _add(self, site: Site, x: Tensor, cast: Cast | None, dims: Dims | None) -> None:
        self.uses.setdefault((view_of(x), id(cast), dims), _Use(x, cast, dims, site.scope.label))


def round_weights(model: Module, policies: Policies, /, *args: Any, **kwargs: Any) -> list[str]:
    """Give each weight, in place, the value that `simulate` would use in the forward product.

    The model runs once on `args` and `kwargs`, in evaluation mode, to show how it uses each weight.
    Only the policies' `weight` casts and `ops` count. Returns the names of the parameters written.

    Raises ValueError, and writes nothing, if a weight is tied to one that needs other values or is
    computed afresh on each call.
    """
    finder, modes = _Finder(), {module: module.training for module in model.modules()}
    with simulate(model, policies) as simulation, torch.no_grad():
        for scope in simulation._scopes:
            scope.listener = finder
        try:
            model.eval()(*args, **kwargs)
        finally:
            for module, training in modes.items():
                module.training = training
            for scope in simulation._scopes:
                scope.listener = None

        owners: dict[str, None] = {}
        for use in finder.uses.values():
            if use.cast is not None:
                owners |= _owners(model, use)
        if not owners:
            raise ValueError("no product that has a `weight` cast ran on these inputs")
        by_storage = defaultdict(list)
        for use in finder.uses.values():
            by_storage[use.view.untyped_storage().data_ptr()].append(use)
        for uses in by_storage.values():
            _check_agreement(uses)
        for use in finder.uses.values():
            if use.cast is not None and use.dims is not None:
                use.view.copy_(round_operand(use.cast, use.view, use.dims))
    return list(owners)


def _owners(model: Module, use: _Use) -> dict[str, None]:
    storage = use.view.untyped_storage().data_ptr()
    names = [
        name
        for name, parameter in model.named_parameters()
        if parameter.untyped_storage().data_ptr() == storage
        and overlap(view_of(parameter), view_of(use.view))
    ]
    if not names or 0 in use.view.stride():
        raise ValueError(
            f"the weight in {use.where} is computed on each call, so it cannot be rounded once. "
            "Give that module the policy None, or use simulate"
        )
    return dict.fromkeys(names)


def _check_agreement(uses: list[_Use]) -> None:
    for first, second in combinations(uses, 2):
        views = view_of(first.view), view_of(second.view)
        same = first.cast == second.cast and (
            first.cast is None or (views[0], first.dims) == (views[1], second.dims)
        )
        if not same and overlap(*views):
            raise ValueError(
                f"{first.where} and {second.where} share a weight, but round it differently. "
                "Give them the policy None, untie them, or use simulate"
            )
