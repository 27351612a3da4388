"""What can go wrong between search, gptq, simulate and save_model."""

import copy

import pytest
import torch
from torch import nn

import qfast
from qfast import Policy, Scaled
from tests.support.helpers import assert_same_bits, normal

pytest.importorskip("safetensors")
pytestmark = pytest.mark.filterwarnings("error")

POLICY = Policy(weight=Scaled("int4", 32, scale="bfloat16", rule="symmetric"))
BATCHES = [normal(16, 64, seed=seed) for seed in range(3)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))


@pytest.mark.parametrize("by_gptq", [True, False])
def test_a_second_rounding_is_warned_of(by_gptq, tmp_path):
    model = network()
    if by_gptq:
        packed = qfast.gptq(model, POLICY, BATCHES)
        qfast.save_model(model, POLICY, tmp_path, "qfast", packed, BATCHES[0])
    else:
        qfast.round_weights(model, POLICY, BATCHES[0])
    with pytest.warns(UserWarning, match=r"already rounded 0\.weight and 1 more.* packed="):
        qfast.save_model(model, POLICY, tmp_path, "qfast")
    with pytest.warns(UserWarning, match="already rounded.* Leave `weight` out"):
        qfast.simulate(model, POLICY).remove()
    qfast.simulate(model, Policy(input="e4m3")).remove()
    assert qfast.bits_per_weight(model, POLICY, BATCHES[0]) == 4.5
    model.load_state_dict(network().state_dict())
    qfast.simulate(model, POLICY).remove()


def test_a_second_rounding_that_moves_nothing_is_not(tmp_path):
    model, policy = network(), Policy(weight="mxfp4")
    qfast.round_weights(model, policy, BATCHES[0])
    qfast.save_model(model, policy, tmp_path, "qfast")
    assert_same_bits(qfast.load_weights(tmp_path)["0.weight"], model[0].weight.detach())


def test_packed_weights_that_are_no_longer_the_models(tmp_path):
    model = network()
    packed = qfast.gptq(model, POLICY, BATCHES)
    qfast.save_model(model.bfloat16(), POLICY, tmp_path, packed=packed)
    model[1].weight.data[0, 0] += 1
    with pytest.warns(UserWarning, match=r"1 of the packed weights, such as '1\.weight'"):
        qfast.save_model(model, POLICY, tmp_path, packed=packed)


def test_an_iterator_that_fills_one_buffer():
    buffer, model, other = torch.empty(16, 64), network(), network()
    qfast.gptq(model, POLICY, (buffer.copy_(x) for x in BATCHES))
    qfast.gptq(other, POLICY, BATCHES)
    assert_same_bits(model[0].weight.detach(), other[0].weight.detach())


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(64, 8), nn.Linear(32, 96)

    def forward(self, x):
        return self.used(x)


@pytest.mark.parametrize("batch", [None, BATCHES[0]])
def test_a_layer_that_no_batch_reaches_is_counted_rounded_and_saved_alike(batch, tmp_path):
    model = WithSpare()
    original = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=r"no input .*spare\.weight"):
        packed = qfast.gptq(model, POLICY, BATCHES)
    assert sorted(packed) == ["spare.weight", "used.weight"]
    assert_same_bits(model.spare.weight.detach(), POLICY.weight(original.spare.weight.detach()))
    qfast.save_model(original, POLICY, tmp_path, "qfast", batch=batch)
    assert_same_bits(qfast.load_weights(tmp_path)["spare.weight"], model.spare.weight.detach())


@pytest.mark.parametrize(
    "call",
    [
        lambda model, policies, folder: qfast.simulate(model, policies).remove(),
        lambda model, policies, folder: qfast.round_weights(model, policies, BATCHES[0]),
        lambda model, policies, folder: qfast.gptq(model, policies, BATCHES),
        lambda model, policies, folder: qfast.save_model(model, policies, folder, "qfast"),
    ],
)
def test_a_none_that_a_later_pattern_overrides(call, tmp_path):
    call(network(), {"*": POLICY, "1": None}, tmp_path)
    call(network(), {"*": None, "?": POLICY}, tmp_path)
    with pytest.warns(UserWarning, match="'1' has no effect"):
        call(network(), {"1": None, "*": POLICY}, tmp_path)
