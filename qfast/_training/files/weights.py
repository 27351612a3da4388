"""Packs the weights that `save_model` writes."""

import copy
import glob
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qfast._ops.codes.elements import MAX_CODE_BITS
from qfast._ops.codes.packed import Packed
from qref._formats import Scaled, display_name

from ..casts.cast import Cast
from ..simulate.frames.attachment import assignment_of
from ..simulate.operands.layout import round_operand
from ..simulate.packing import pack_weight
from ..simulate.policies.policy import Policies, Policy
from ..simulate.simulation import remove_simulation
from ..simulate.uses import Weight, arguments_of, find_uses, find_weights
from .documents import naming


def weights_to_save(
    model: Module,
    policies: Policies,
    by_module: dict[Module, Policy],
    packed: Mapping[str, Packed],
    batch: Any,
) -> tuple[list[Weight], dict[Tensor, Packed]]:
    """The weights that the policies round, and by parameter those that were given packed."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    given: dict[Tensor, Packed] = {}
    for name, each in packed.items():
        if not isinstance(each, Packed):
            raise TypeError(f"packed[{name!r}] must be a Packed, got {type(each).__name__}")
        if name not in parameters:
            raise ValueError(f"packed has {name!r}, which is not in the model's named_parameters()")
        if given.setdefault(parameters[name], each) is not each:
            raise ValueError(f"packed has {name!r} and a weight that is tied to it. Give one")
    weights: list[Weight] = []
    unasked: dict[Tensor, Cast] = {}
    if batch is None:
        policies, unasked = _without_packed_layers(model, policies, by_module, given)
        uses, _ = find_uses(model, policies, None)
        if any(use.cast is not None for each in uses.values() for use in each):
            weights = find_weights(model, policies, None, "save_model")
    elif any(policy.weight is not None for policy in by_module.values()):
        weights = find_weights(_unsimulated(model), policies, [arguments_of(batch)], "save_model")
    found = {weight.parameter: weight for weight in weights}
    for name, each in packed.items():
        parameter = parameters[name]
        with naming(f"packed[{name!r}]"):
            _check_packed(each, parameter, found.get(parameter), unasked.get(parameter))
        given[parameter] = replace(each, dtype=parameter.dtype)
    if stale := [name for name, each in packed.items() if _differs(each, parameters[name])]:
        warnings.warn(
            f"{len(stale)} of the packed weights, such as {stale[0]!r}, are not the model's. The "
            "file gets the packed values. If the model has changed since, run gptq again",
            stacklevel=3,
        )
    return weights, given


def _differs(packed: Packed, parameter: Tensor) -> bool:
    """The model may have been converted to another dtype since."""
    values = packed.unpack().to(parameter)
    return not torch.allclose(values, parameter.detach(), rtol=0, atol=0, equal_nan=True)


def rounded(weight: Weight) -> Packed | Tensor:
    """The values, if the format is too wide to have codes."""
    formats = [use.cast.fmt for use in weight.uses if use.cast is not None]
    if all(max(fmt.bits, getattr(fmt, "scale", fmt).bits) <= MAX_CODE_BITS for fmt in formats):
        return pack_weight(weight)
    values = weight.parameter.detach().clone()
    with torch.no_grad():
        for use in weight.uses:
            if use.dims is not None:
                part = round_operand(use.cast, use.part.of(weight.parameter), use.dims)
                use.part.of(values).copy_(part)
    return values


def _without_packed_layers(
    model: Module, policies: Policies, by_module: dict[Module, Policy], given: dict[Tensor, Packed]
) -> tuple[Policies, dict[Tensor, Cast]]:
    """A layer of an unknown class needs no batch if its weights came packed. Returns policies that
    leave such layers out, and the casts of their weights."""
    rules = dict({"*": policies} if isinstance(policies, Policy) else policies)
    casts: dict[Tensor, Cast] = {}
    for name, module in model.named_modules():
        cast = getattr(by_module.get(module), "weight", None)
        own = [p for p in module.parameters(recurse=False) if p.ndim > 1]
        is_torchs = type(module).forward.__module__.startswith("torch.nn.")
        if cast is None or is_torchs or not own or not all(p in given for p in own):
            continue
        casts |= dict.fromkeys(own, cast)
        for inner_name, inner in module.named_modules(prefix=name):
            rules.pop(glob.escape(inner_name), None)  # so that it comes last
            rules[glob.escape(inner_name)] = None if inner is module else by_module.get(inner)
    return rules, casts


def _unsimulated(model: Module) -> Module:
    """The model, or if it is simulated, a copy with the same parameters that is not."""
    if all(assignment_of(module) is None for module in model.modules()):
        return model
    twin = copy.deepcopy(model, {id(x): x for x in chain(model.parameters(), model.buffers())})
    remove_simulation(twin)
    return twin


def _check_packed(
    packed: Packed, parameter: Tensor, weight: Weight | None, cast: Cast | None
) -> None:
    """The saved policies must describe the saved weights."""
    if packed.shape != tuple(parameter.shape):
        raise ValueError(f"its shape is {packed.shape}, not {tuple(parameter.shape)}")
    if weight is not None:
        cast = next(use.cast for use in weight.uses if use.cast is not None)
    if cast is None:
        raise ValueError("no policy rounds this weight. Give the policies that it was packed with")
    got, wanted = packed.format, cast.fmt
    fits = got == wanted
    if isinstance(got, Scaled) and isinstance(wanted, Scaled):
        fits = all(getattr(got, n) == getattr(wanted, n) for n in ("element", "scale", "rule"))
        if fits and weight is not None and len(weight.uses) == 1 and parameter.ndim == 2:
            # The blocks of a plain matrix are known. Others' are laid out in several ways.
            use = weight.uses[0]
            if use.dims is not None and use.part.strides == parameter.stride():
                fmt = wanted._by_lines if wanted.block == "channel" else wanted
                blocks = got._block_shape(packed.shape, packed.axis)
                is_tiled = isinstance(wanted.block, tuple) and use.dims.summed != (1,)
                fits = is_tiled or blocks == fmt._block_shape(packed.shape, use.dims.summed[0])
    if not fits:
        raise ValueError(
            f"it is {display_name(got)} along axis {packed.axis}, but its policy asks for "
            f"{display_name(wanted)} along the axis that its product sums over"
        )
