"""`bits_per_weight`, against sums by hand and the bytes that `pack` makes."""

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Codebook, Policy, Scaled, Static, bits_per_weight

from ...support.models import TOKENS, Conv1D, LanguageModel

MXFP4 = Policy(weight="mxfp4")
FORMATS = [
    "e4m3",
    "mxfp4",
    "mxfp6_e2m3",
    "nvfp4",
    Scaled("uint8", 32, scale="float16", rule="minmax"),
    Scaled("int4", "axis", scale="float32", rule="symmetric"),
    Scaled("e4m3", (16, 32), scale="float32", rule="absmax"),
    Scaled("e4m3", "tensor", scale="float32", rule="absmax"),
]


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_it_is_the_size_of_the_packed_weight(fmt):
    layer, transposed, x = nn.Linear(72, 24), Conv1D(72, 24), torch.randn(2, 72)
    expected = 8 * qfast.pack(layer.weight.detach(), fmt).nbytes / (72 * 24)
    assert bits_per_weight(layer, Policy(weight=fmt)) == expected
    assert bits_per_weight(layer, Policy("e5m2", fmt), x) == expected
    assert bits_per_weight(transposed, Policy(weight=fmt), batch={"x": x}) == expected


@pytest.mark.parametrize(
    ("policy", "extra"),
    [
        (Policy(weight=Scaled("uint4", 32, scale="float16", rule="minmax")), 16 * (16 + 4)),
        (Policy(weight=Scaled("int4", "channel", scale="float16", rule="absmax")), 8 * 16),
        (Policy(weight=Cast("int4", scale=Static())), 32),
        (Policy(weight=Cast("nvfp4", tensor_scale=Static())), 32 * 8 + 32),
        (Policy(weight=Cast("uint4", scale=0.1, zero_point=8)), 64),
        (Policy(weight=Cast("int4", scale=torch.ones(8, 2).half(), block=32)), 16 * 16),
        (Policy(weight=Scaled(Codebook([i - 7.5 for i in range(16)]), 64)), 8 * (8 + 1)),
        (Policy(weight="mxfp4", rotation=128), 512 * 4 + 32 * 8),  # padded to twice the size
    ],
)
def test_scales_zero_points_and_padding_count(policy, extra):
    for batch in (None, torch.randn(2, 64)):
        assert bits_per_weight(nn.Linear(64, 8), policy, batch) == 4 + extra / 512


def test_the_mean_is_over_rounded_weights_and_a_tie_counts_once():
    model = nn.Sequential(*[nn.Linear(32, 32) for _ in range(4)], nn.Linear(32, 64))
    model[1].weight, model[2].weight.data = model[0].weight, model[0].weight.data
    policies = {"*": MXFP4, "3": None, "4": Policy(weight="e4m3")}
    for batch in (None, torch.randn(1, 32)):
        assert bits_per_weight(model, policies, batch) == (4.25 + 2 * 8) / 3
        two_copies = {"0": MXFP4, "1": Policy(weight="e4m3")}
        assert bits_per_weight(model, two_copies, batch) == 4.25 + 8


def test_a_convolution_has_blocks_along_a_groups_channels():
    for layer in (nn.Conv2d(16, 4, 3, groups=2), nn.ConvTranspose2d(16, 4, 3, groups=2)):
        for batch in (None, torch.randn(1, 16, 4, 4)):
            assert bits_per_weight(layer, MXFP4, batch) == 4 + 8 / 8


def test_a_computed_weight_needs_a_batch():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(64, 4))
    assert bits_per_weight(layer, MXFP4, torch.randn(1, 64)) == 4.25
    with pytest.raises(ValueError, match="computed"):
        bits_per_weight(layer, MXFP4)


def test_a_head_that_is_tied_to_an_embedding_counts_as_its_product_gets_it():
    assert bits_per_weight(LanguageModel(), {"head": MXFP4}, TOKENS) == 5


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack, self.spare = nn.Parameter(torch.randn(4, 32, 8)), nn.Linear(16, 8)

    def forward(self, x):
        return x @ self.stack[1]


def test_experts_and_layers_that_did_not_run_count():
    model, x = Experts(), torch.randn(2, 32)
    total = 4.5 * (1024 + 128) + 32 * 5
    assert bits_per_weight(model, Policy(weight="nvfp4"), x) == total / (1024 + 128)
    model.spare = Conv1D(16, 8)
    with pytest.warns(UserWarning, match=r"did not reach them: spare\.weight"):
        assert bits_per_weight(model, MXFP4, x) == 4.25


@pytest.mark.parametrize(
    ("model", "policy", "cause"),
    [
        (Conv1D(8, 8), MXFP4, "Give a batch"),
        (nn.Linear(8, 8), Policy(input="e4m3"), "round no weight"),
        (nn.Linear(8, 8), Policy(weight=lambda x, axis: x.sign()), "by a function"),
    ],
)
def test_what_cannot_be_counted_is_refused(model, policy, cause):
    with pytest.raises(ValueError, match=cause):
        bits_per_weight(model, policy)
