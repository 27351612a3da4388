"""`bits_per_weight`: what the weights take to store, with their scales and zero points."""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from qfast._plan.extent import has_zero
from qfast._plan.geometry import grid_shape
from qref._formats import Scaled

from ..casts.cast import Cast
from ..simulate.frames.listener import ModuleCall
from ..simulate.frames.origins import BUFFER, CONSTANT
from ..simulate.operands import whole
from ..simulate.operands.geometry import C
from ..simulate.operands.layout import Dims, arrange, has_axis
from ..simulate.policies.coverage import Coverage
from ..simulate.policies.policy import Policies
from ..simulate.policies.rules import match
from ..simulate.products.product import Product
from ..simulate.products.rotation import as_rounded
from ..simulate.uses import Use, _complete, _Finder, arguments_of, cover, fill_by_class, find_uses
from ..text_table import printable
from .trial import trial


class Size(NamedTuple):
    bits: int
    elements: int
    plain_bits: int  # if it is not rounded


def bits_per_weight(model: Module, policies: Policies, batch: Any = None) -> float:
    """The mean number of bits of the weights that the policies round, with their scales, zero
    points and tensor scales. A tied weight counts once.

    `batch` is a tensor, a tuple of arguments or a dict of keyword arguments, on which the model
    runs once to show how it uses each weight. Without it torch's own layer classes work, and a
    weight whose use is unknown raises ValueError.
    """
    if batch is None:
        sizes = _sizes(model, find_uses(model, policies, None)[0])
    else:
        inventory, (args, kwargs) = Inventory(model), arguments_of(batch)
        with trial(model, policies, inventory, has_scales=False) as simulation, torch.no_grad():
            model(*args, **kwargs)
        sizes, unknown = inventory.sizes(policies, simulation.coverage())
        if unknown:
            warnings.warn(
                "bits_per_weight leaves these out, since the batch did not reach them: "
                f"{printable(', '.join(unknown))}. Give their modules the policy None to say so",
                stacklevel=2,
            )
    if not sizes:
        raise ValueError("the policies round no weight of this model, so there are none to count")
    return sum(x.bits for x in sizes.values()) / sum(x.elements for x in sizes.values())


class Inventory(_Finder):
    """Notes the weights that products use, also those that are computed on each call.

    A weight is known by its `key_of`, or by its module if it comes from no parameter.
    """

    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self.model = model
        self.users: dict[Hashable, set[Module]] = defaultdict(set)
        self.unreached: set[Module] = set()  # those whose weights `sizes` counted unseen
        self._computed: dict[Hashable, dict[Hashable, Size]] = defaultdict(dict)
        self._whole: dict[Hashable, int] = {}  # the elements of a computed weight

    def operand(
        self, frame: ModuleCall, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        # The product's own cast is bound to any state, and so is another one on each call.
        if product.roles[index] == "weight":
            self._add(frame, x, product.policy.weight, product.dims(index, C))
            return x
        return super().operand(frame, op, product, index, name, x)

    def _add(self, frame: ModuleCall, x: Tensor, cast: Cast | None, dims: Dims | None) -> None:
        origin, key = frame.origin(x), None
        if origin.sources:
            key = key_of(max(origin.sources, key=Tensor.numel))
        elif origin.kind in (BUFFER, CONSTANT):
            key = frame.module
        if key is None or not x.numel():
            return
        for each in () if dims is None else (key, *map(key_of, origin.sources)):
            self.users[each].add(frame.module)
        with torch.no_grad():
            try:
                super()._add(frame, x, cast, dims)
            except ValueError:  # it is no part of a parameter, and so counts as the product gets it
                assert cast is not None
                assert dims is not None
                super()._add(frame, x, None, None)
                size = _size(Use(whole.viewed(x, x), cast, dims, frame.label()), x.dtype)
                elements = max([x.numel(), *[p.numel() for p in origin.sources]])
                parts = self._computed[key]
                parts[x.shape, dims] = size._replace(plain_bits=8 * x.itemsize * elements)
                self._whole[key] = max(self._whole.get(key, 0), elements)

    def sizes(
        self, policies: Policies, coverage: Coverage
    ) -> tuple[dict[Hashable, Size], list[str]]:
        """Of each weight that is rounded. And the names of those that should be, did not run, and
        are neither experts like ones that did nor in a layer of torch's own."""
        model, matched = self.model, match(self.model, policies)[1]
        uses = {p: list(each.values()) for p, each in self.uses.items()}
        left = [x for x in _complete(model, matched, uses, coverage) if x not in coverage.unrounded]
        unknown = fill_by_class(model, matched, uses, left, coverage)
        for module in model.modules():
            for p in module.parameters(recurse=False):
                if p not in self.uses and any(use.cast is not None for use in uses.get(p, ())):
                    self.users[key_of(p)].add(module)
                    self.unreached.add(module)
        sizes = _sizes(model, uses)
        for key, parts in self._computed.items():
            bits, seen = (sum(size[i] for size in parts.values()) for i in (0, 1))
            plain_bits = max(size.plain_bits for size in parts.values())
            sizes[key] = Size(-(-bits * self._whole[key] // seen), self._whole[key], plain_bits)
        return sizes, unknown


def key_of(parameter: Tensor) -> Hashable:
    """The same for parameters that are tied through their memory."""
    has_memory = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    if not (has_memory and parameter.data_ptr()):
        return id(parameter)
    return parameter.device, parameter.data_ptr(), parameter.numel()


def _sizes(model: Module, uses: dict[Tensor, list[Use]]) -> dict[Hashable, Size]:
    names: dict[Tensor, str] = {p: printable(name) for name, p in model.named_parameters()}
    tied: dict[Hashable, tuple[Tensor, list[Use]]] = {}
    for p, each in uses.items():
        if rounded := [use for use in each if use.cast is not None]:
            tied.setdefault(key_of(p), (p, []))[1].extend(cover(names.get(p, "it"), p, rounded))
    return {
        key: Size(
            sum(_size(use, p.dtype).bits for use in _distinct(p, each)),
            p.numel(),
            8 * p.itemsize * p.numel(),
        )
        for key, (p, each) in tied.items()
    }


def _distinct(parameter: Tensor, uses: list[Use]) -> Iterator[Use]:
    """Without those whose elements larger ones round in the same way. A weight that is rounded in
    two ways needs two copies."""
    if len(uses) == 1:
        yield from uses
        return
    ways: dict[Hashable, list[Use]] = defaultdict(list)
    for use in uses:
        assert use.dims is not None
        sizes, strides = use.part.sizes, use.part.strides
        along = tuple(strides[d] for d in use.dims.unsplit() if sizes[d] > 1)
        ways[use.cast, along if has_axis(use.cast) else (), use.dims.rotation].append(use)
    for alike in ways.values():
        span = 1 + sum(
            (n - 1) * s for n, s in zip(parameter.shape, parameter.stride(), strict=True)
        )
        counted = torch.zeros(span, dtype=torch.bool, device="cpu")
        for use in sorted(alike, key=lambda use: -math.prod(use.part.sizes)):
            if not use.part.of(counted).all():
                use.part.of(counted).fill_(True)
                yield use


def _size(use: Use, dtype: torch.dtype) -> Size:
    cast, dims = use.cast, use.dims
    assert cast is not None
    assert dims is not None
    if cast.fmt is None:
        raise ValueError(
            f"the weight in {use.where} is rounded by a function, which does not say how many bits "
            "it takes. Use a format: a Codebook or a Scaled one can be your own"
        )
    x = torch.empty(use.part.sizes, dtype=dtype, device="meta")
    elements, wide = x.numel(), 64 if dtype == torch.float64 else 32
    if dims.rotation is not None:  # which pads the sum
        x, dims = as_rounded(x, dims)
    x, cast = arrange(cast, x, dims)[:2]
    fmt = cast.fmt
    bits = x.numel() * fmt.bits + _given_bits(cast.scale, wide) + _given_bits(cast.zero_point, wide)
    if isinstance(fmt, Scaled):
        blocks = math.prod(grid_shape(x.shape, fmt._block_shape(x.shape, cast.axis)))
        # An element that has no zero needs a bit to mark a block of zeros.
        each = fmt.scale.bits + fmt.bits * fmt._rule._has_zero_point + (not has_zero(fmt.element))
        bits += blocks * each + wide * fmt._rule._has_tensor_scale
    return Size(bits, elements, 8 * dtype.itemsize * elements)


def _given_bits(given: Any, wide: int) -> int:
    """Tensors and arrays count in their own dtype, and anything else as `wide` bits a number."""
    if given is None:
        return 0
    if isinstance(given, list | tuple):
        return sum(_given_bits(each, wide) for each in given)
    return 8 * given.nbytes if hasattr(given, "nbytes") else wide
