"""A weight's use is found with or without a batch, and it packs in its parameter's shape."""

import copy

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Packed, Policy, Scaled
from qfast._training.simulate.packing import pack_weight
from qfast._training.simulate.uses import arguments_of, find_weights

from .cases import ABSMAX, CASTS, LAYERS, Product, same_bits


def packed_and_rounded(form, cast, dtype=torch.float32):
    torch.manual_seed(0)
    layer, shape = LAYERS[form]()
    layer, x, policy = layer.to(dtype), torch.randn(shape).to(dtype), Policy(weight=cast)
    (weight,) = find_weights(layer, policy, [arguments_of(x)], "test")
    packed = Packed.from_state_dict(pack_weight(weight).state_dict())
    qfast.round_weights(layer, policy, x)
    assert same_bits(packed.unpack(), layer.weight), cast
    return packed


@pytest.mark.parametrize("form", LAYERS)
def test_it_unpacks_to_what_round_weights_writes(form):
    for name in ("given", "channel", "tensor", "tiles", "two_level", "minmax", "no zero"):
        packed_and_rounded(form, CASTS[name], torch.bfloat16 if name < "n" else torch.float32)


@pytest.mark.parametrize(
    ("form", "name", "block", "axis", "grid"),
    [
        ("linear", "blocks", 8, -1, (10, 3)),
        ("linear", "channel", "axis", -1, (10, 1)),
        ("transposed", "blocks", 8, -2, (3, 10)),
        ("transposed", "tiles", (8, 4), -2, (3, 3)),
        ("grouped", "tensor", (10, 20), -1, (4, 1, 1)),
        ("stack", "blocks", 8, -2, (4, 3, 10)),
        ("conv", "blocks", 8, -3, (6, 2, 2, 1)),
        ("conv", "channel", "channel", -4, (6, 1, 1, 1)),
    ],
)
def test_no_scale_is_repeated(form, name, block, axis, grid):
    packed = packed_and_rounded(form, CASTS[name])
    assert (packed.format.block, packed.axis, packed.scales.shape) == (block, axis, grid)


def test_each_expert_keeps_its_tensor_scale():
    state = packed_and_rounded("eager", "nvfp4").state_dict()
    assert (state["version"], state["tensor_scale"].shape) == (3, (4, 1, 1))
    state["tensor_scale"][2] = -1
    with pytest.raises(ValueError, match="positive and finite, got -1"):
        Packed.from_state_dict(state)
    with pytest.raises(ValueError, match="tensor_scale should be"):
        Packed.from_state_dict(state | {"tensor_scale": torch.ones(3, 1, 1)})


def test_given_scales_are_laid_out_for_the_parameter():
    cast = Cast("int4", scale=torch.arange(1, 31).view(3, 10) / 64, block=8, axis=0)
    packed = packed_and_rounded("eager", cast)
    assert (packed.block, packed.axis, packed.scale.shape) == (8, -1, (1, 10, 3))


def test_classes_show_what_a_batch_does():
    layers = [LAYERS[form]() for form in ("linear", "conv groups", "conv transposed")]
    policy = Policy(weight=Scaled("int4", (4, 8), **ABSMAX), ops=("linear", "conv", "recurrent"))
    for layer, shape in [*layers, (nn.GRU(20, 8), (2, 20))]:
        rounded = copy.deepcopy(layer)
        names = qfast.round_weights(rounded, policy, torch.randn(shape))
        weights = find_weights(layer, policy, None, "test")
        assert {weight.name for weight in weights} == set(names)
        for weight in weights:
            assert same_bits(pack_weight(weight).unpack(), rounded.get_parameter(weight.name))


def test_a_use_that_no_class_shows_is_refused():
    policy = Policy(weight="mxfp4")
    with pytest.raises(ValueError, match=r"\(Product\) does not show how it uses .*'weight'"):
        find_weights(Product((4, 4), torch.matmul), policy, None, "test")
    tied = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match="share a weight"):
        find_weights(tied, policy, None, "test")
