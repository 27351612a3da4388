"""What a step rounds: weights, gradients, state and master weights."""

import pytest
import torch
from torch import nn, optim

import qfast
from qfast import Cast, quantize
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal
from .helpers import (
    CASTS,
    OPTIMIZERS,
    assert_same_parameters,
    network,
    one_weight,
    step_with,
    train,
)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_exact_casts_any_optimizer_is_itself(name):
    plain, wrapped = network(), network()
    train(plain, OPTIMIZERS[name](plain.parameters()), 4)
    exact = dict.fromkeys(CASTS, "float32")
    train(
        wrapped,
        QuantizedOptimizer(OPTIMIZERS[name](wrapped.parameters()), **exact, loss_scale=64),
        4,
    )
    assert_same_parameters(wrapped, plain)


def test_a_step_by_hand():
    p = nn.Parameter(normal(50))
    casts = {
        "weight": "e2m3",
        "grad": "e3m2",
        "state": {"momentum_buffer": "e4m3"},
        "master": "bfloat16",
    }
    optimizer = QuantizedOptimizer(optim.SGD([p], 0.5, momentum=0.5), **casts, loss_scale=3)
    master, momentum = normal(50), 0
    for seed in (1, 2, 3):
        step_with(optimizer, p, normal(50, seed=seed))
        momentum = 0.5 * momentum + quantize(3 * normal(50, seed=seed), "e3m2") / 3
        master, momentum = quantize(master - 0.5 * momentum, "bfloat16"), quantize(momentum, "e4m3")
        assert_same_bits(p, quantize(master, "e2m3"))
        assert_same_bits(optimizer.state[p]["momentum_buffer"], momentum)


def test_states_have_their_own_formats_and_counters_none():
    model = network()
    optimizer = QuantizedOptimizer(optim.Adam(model.parameters()), state={"exp_avg": "mxfp4"})
    train(model, optimizer, 5)
    state = optimizer.state[model[0].weight]
    assert torch.equal(state["exp_avg"], quantize(state["exp_avg"], "mxfp4"))
    assert not torch.equal(state["exp_avg_sq"], quantize(state["exp_avg_sq"], "bfloat16"))
    optimizer = QuantizedOptimizer(optim.Adam(model.parameters()), state="e5m2")
    train(model, optimizer, 9)
    assert optimizer.state[model[0].weight]["step"] == 9


def test_frozen_parameters_are_left_alone_and_groups_can_be_added():
    model = network()
    model[0].bias.requires_grad_(False)
    optimizer = QuantizedOptimizer(optim.Adam(model[0].parameters()), **CASTS)
    optimizer.add_param_group({"params": model[2].weight, "lr": 0.1})
    train(model, optimizer, 2)
    assert_same_bits(model[0].bias, network()[0].bias)
    assert_same_bits(model[2].weight, quantize(model[2].weight, "e4m3"))


@pytest.mark.parametrize(
    "load", [lambda p, x: p.data.copy_(x), lambda p, x: setattr(p, "data", x.clone())]
)
def test_master_weights_notice_loaded_parameters(load):
    p, optimizer = one_weight(size=30, lr=2.0**-20, **CASTS)
    step_with(optimizer, p, 1.0)
    loaded = quantize(normal(30) + 5, "e4m3")
    load(p, loaded)
    step_with(optimizer, p, 0.0)
    assert_same_bits(p, loaded)


def test_a_master_weight_gathers_updates_that_the_weight_cannot_hold():
    p, optimizer = one_weight(lr=2.0**-8, weight="e4m3", master="float32")
    for _ in range(32):
        step_with(optimizer, p, 1.0)
    assert p.item() == 0.875


def test_bfloat16_updates_are_wide_and_rounded_once():
    # In bfloat16 the decay would vanish when it is added to the gradient.
    p, optimizer = one_weight(1.0, torch.bfloat16, weight_decay=2.0**-10)
    step_with(optimizer, p, 1.0)
    assert p.item() == -(2.0**-10)


def test_stochastic_bfloat16_needs_no_master():
    results = []
    for seed in (0, 0, 1):
        p, optimizer = one_weight(
            1.0, torch.bfloat16, 4000, weight_decay=1e-4, weight=Cast("bfloat16", "stochastic")
        )
        torch.manual_seed(seed)
        for _ in range(50):
            step_with(optimizer, p, 0.0)
        assert p.float().mean().item() == pytest.approx(1 - 50e-4, abs=3e-4)
        assert optimizer.state_dict()["qfast"]["masters"] == {}
        results.append(p)
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]


@pytest.mark.parametrize(
    "make", [lambda p: optim.SGD(p, 0.5, momentum=0.5), optim.SparseAdam, optim.Adagrad]
)
@pytest.mark.parametrize("grad", ["e5m2", "mxfp8"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(make, grad):
    table = nn.Embedding.from_pretrained(
        quantize(normal(5, 8), "bfloat16"), freeze=False, sparse=True
    )
    casts = {"grad": grad, "state": "mxfp8", "master": "float32", "weight": "float16"}
    optimizer = QuantizedOptimizer(make(table.parameters()), **casts, loss_scale=DynamicScale(4))
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.scale((table(torch.tensor([1, 3, 3])) * normal(8)).sum()).backward()
        optimizer.step()
    assert_same_bits(table.weight.grad.to_dense()[3], quantize(2 * normal(8), grad))
    assert (table.weight != quantize(normal(5, 8), "bfloat16")).any(1).nonzero().tolist() == [
        [1],
        [3],
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weight": "e6m9"}, "weight: unknown format"),
        ({"loss_scale": 0}, "loss_scale must lie"),
        ({"loss_scale": "auto"}, "'dynamic'"),
        ({"grad": Cast("e4m3", generator=torch.Generator())}, "seed="),
        ({"momentum": 0.9, "state": {"momentum": "e4m3"}}, "has: momentum_buffer"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        step_with(*reversed(one_weight(**options)), 1.0)


@pytest.mark.parametrize("role", ["weight", "master"])
def test_a_cast_that_would_lose_negative_weights_gets_a_warning(role):
    unsigned = qfast.Scaled("uint4", 128, scale="float32", rule="absmax")
    sgd = optim.SGD(network().parameters(), 1.0)
    with pytest.warns(UserWarning, match=f"{role}: .* no negative values") as caught:
        QuantizedOptimizer(sgd, **{role: unsigned})
    assert caught[0].filename == __file__
