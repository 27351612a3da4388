"""`gptq` gives the bits of the plain algorithm, for each kind of format and each form of weight."""

import copy

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Packed, Policy, Scaled

from . import by_hand
from .cases import CASTS, LAYERS, routes, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:these got no input")


def correlated(*shape, dtype=torch.float64):
    x = torch.randn(shape, dtype=torch.float64)
    return (x + x.roll(1, 1) + x.roll(1, -1) + 0.5).to(dtype)


def run(layer, cast, x):
    """Returns the old weight."""
    old = layer.weight.detach().clone()
    packed = qfast.gptq(layer, Policy(weight=cast), x.chunk(2))
    assert list(packed) == ["weight"]
    assert same_bits(Packed.from_state_dict(packed["weight"].state_dict()).unpack(), layer.weight)
    return old


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASTS)
def test_each_kind_of_format(name):
    layer, x = nn.Linear(76, 10).double(), correlated(96, 76)
    nn.init.normal_(layer.weight, std=0.25)
    old = run(layer, CASTS[name], x)
    assert same_bits(layer.weight, by_hand.gptq(old, x, CASTS[name]))
    plain = Cast(CASTS[name].fmt._by_lines) if name == "channel" else CASTS[name]
    errors = [(x @ (w - old).T).norm() for w in (layer.weight, plain(old))]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["blocks", "minmax", "two_level", "given"])
def test_narrow_dtypes(name, dtype):
    """Its sums are in float32, so a row may part from the plain algorithm's at a near tie."""
    layer, x = nn.Linear(40, 20).to(dtype), correlated(96, 40, dtype=dtype)
    old = run(layer, CASTS[name], x)
    close = torch.isclose(layer.weight, by_hand.gptq(old, x, CASTS[name]), rtol=1e-6, atol=0)
    assert close.all(1).sum() >= 19


def test_wide_layers_and_long_blocks():
    cast = Cast(Scaled("uint4", 128, scale="float16", rule="minmax"))
    layer, x = nn.Linear(300, 4).double(), correlated(64, 300)  # fewer tokens than columns
    x[:, 5] = 0
    old = run(layer, cast, x)
    assert same_bits(layer.weight, by_hand.gptq(old, x, cast))


def by_experts(w, x, cast):
    tokens = torch.cat([routes(half) for half in x.chunk(2)])
    return torch.stack([by_hand.gptq(w[e], x[tokens == e], cast) for e in range(4)])


def by_groups(w, windows, cast):
    """`w` is (group, row, channel, tap), and `windows` (token, group, channel, tap)."""
    if getattr(cast.fmt, "block", "channel") == "channel":
        parts = [
            by_hand.gptq(w[g].flatten(1), windows[:, g].flatten(1), cast) for g in range(len(w))
        ]
        return torch.stack(parts).view(w.shape)
    w, windows = w.mT, windows.mT
    parts = [
        by_hand.gptq(w[g].flatten(1), windows[:, g].flatten(1), cast, w.shape[-1])
        for g in range(len(w))
    ]
    return torch.stack(parts).view(w.shape).mT


def conv(w, x, cast):
    windows = nn.functional.unfold(x, (2, 1), padding=1, stride=2).mT.reshape(-1, 1, 12, 2)
    return by_groups(w.view(1, 6, 12, 2), windows, cast).reshape(w.shape)


def conv_groups(w, x, cast):
    windows = torch.stack([x[..., :-2], x[..., 2:]], -1).transpose(1, 2).reshape(-1, 2, 10, 2)
    return by_groups(w.view(2, 3, 10, 2), windows, cast).reshape(w.shape)


def conv_transposed(w, x, cast):
    taps = [nn.functional.pad(x, sides) for sides in ((0, 1), (1, 0))]
    windows = torch.stack(taps, -1).transpose(1, 2).reshape(-1, 2, 10, 2)
    w = w.view(2, 10, 3, 2).transpose(1, 2)
    return by_groups(w, windows, cast).transpose(1, 2).reshape(20, 3, 2)


def two_sums(w, x, cast):
    rounded = by_hand.gptq(w.transpose(0, 1).flatten(1), x.mT.flatten(1), cast)
    return rounded.view(6, 5, 4).transpose(0, 1)


EXPECTED = {
    "transposed": lambda w, x, cast: by_hand.gptq(w.T, x, cast).T,
    "weight first": by_hand.gptq,
    "two sums": two_sums,
    "uneven": lambda w, x, cast: torch.cat([by_hand.gptq(p, x, cast) for p in w.split([4, 6])]),
    "eager": by_experts,
    "gathered": by_experts,
    "grouped": by_experts,
    "stack": lambda w, x, cast: torch.stack([by_hand.gptq(each.T, x, cast).T for each in w]),
    "conv": conv,
    "conv groups": conv_groups,
    "conv transposed": conv_transposed,
}


@pytest.mark.parametrize("form", EXPECTED)
def test_each_form_of_weight(form):
    names = ["minmax", "tiles", "channel", "given"]
    # The groups of a convolution share their tensor scale, which the plain algorithm cannot do.
    for name in names if form.startswith("conv ") else [*names, "two_level"]:
        layer, shape = LAYERS[form]()
        layer, x = layer.double(), correlated(*shape)
        old = run(layer, CASTS[name], x)
        assert same_bits(layer.weight, EXPECTED[form](old, x, CASTS[name])), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASTS)
def test_uncorrelated_inputs_give_plain_rounding(name, dtype):
    """So a column is rounded with exactly the steps of its rule, in the working precision."""
    layer, x = nn.Linear(40, 64).to(dtype), torch.eye(40, dtype=dtype)
    layer.weight.data[0] = 0
    layer.weight.data[1, :16] *= 1e-30
    plain = copy.deepcopy(layer)
    qfast.round_weights(plain, Policy(weight=CASTS[name]), x)
    run(layer, CASTS[name], x)
    assert torch.equal(layer.weight, plain.weight)


@pytest.mark.parametrize("name", ["two_level", "torchao", "minmax", "no zero", "own rule"])
def test_a_weight_of_zeros(name):
    layer = nn.Linear(20, 4).double()
    nn.init.zeros_(layer.weight)
    run(layer, CASTS[name], correlated(8, 20))
    assert not layer.weight.any()


def test_scales_given_for_blocks():
    scale = torch.arange(1, 13).view(4, 3) / 128
    layer, x = nn.Linear(20, 4).double(), correlated(48, 20)
    old = run(layer, Cast("int4", scale=scale, block=8), x)
    columns = iter(scale.repeat_interleave(8, 1).T)

    def cast(column):
        return qfast.quantize(column, "int4", scale=next(columns))

    cast.fmt = cast.tensor_scale = None
    assert same_bits(layer.weight, by_hand.gptq(old, x, cast))


def test_stochastic_rounding_draws_for_each_element():
    results = []
    for seed in (1, 1, 2):
        layer = nn.Linear(32, 64)
        nn.init.constant_(layer.weight, 0.25)
        generator = torch.Generator().manual_seed(seed)
        run(layer, Cast("int4", "stochastic", generator=generator), torch.eye(32))
        results.append(layer.weight.detach())
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert abs(results[0].mean() - 0.25) < 0.04
    assert len(results[0].unique(dim=1).T) == 32
