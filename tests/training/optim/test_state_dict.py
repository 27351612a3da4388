"""Resuming from a state dict or a copy, and states that are refused."""

import copy

import pytest
import torch
from torch import nn, optim

from qfast import quantize
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal
from .helpers import (
    CASTS,
    OPTIMIZERS,
    WIDE,
    assert_same_parameters,
    network,
    one_weight,
    step_with,
    through_a_file,
    train,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_is_bit_identical(name, dtype):
    def start():
        model = network(dtype)
        scale = DynamicScale(2.0**17, interval=2)
        optimizer = QuantizedOptimizer(
            OPTIMIZERS[name](model.parameters()), **CASTS, loss_scale=scale
        )
        return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    whole, resumed = start(), start()
    train(*whole[:2], 5, scheduler=whole[2])
    states = through_a_file([part.state_dict() for part in whole])
    train(*whole[:2], 4, 5, whole[2])
    torch.manual_seed(99)
    for part, state in reversed(list(zip(resumed, states, strict=True))):
        part.load_state_dict(state)
    train(*resumed[:2], 4, 5, resumed[2])
    assert_same_parameters(resumed[0], whole[0])
    assert resumed[1].optimizer.param_groups[0]["lr"] == whole[1].param_groups[0]["lr"]
    assert (resumed[1].loss_scale, resumed[1].skipped_steps) == (
        whole[1].loss_scale,
        whole[1].skipped_steps,
    )
    for p in whole[0].parameters():
        assert_same_bits(p, quantize(p, "e4m3"))
        assert_same_bits(master := whole[1].master_weight(p), quantize(master, WIDE.fmt))


def test_a_copy_goes_on_alike_and_a_plain_state_loads():
    model = network()
    plain = optim.Adam(model.parameters())
    train(model, plain, 2)
    optimizer = QuantizedOptimizer(optim.Adam(model.parameters()), **CASTS)
    optimizer.load_state_dict(through_a_file(plain.state_dict()))
    train(model, optimizer, 1)
    twins = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), twins):
        train(*pair, 2)
    assert_same_parameters(twins[0], model)
    assert optimizer.state[model[0].bias]["step"] == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2"),
        ({"masters": {0: torch.ones(9)}}, "does not fit"),
        ({"masters": {7: torch.ones(1)}}, "does not fit"),
        *(({"loss_scale": bad}, "loss_scale must lie") for bad in (0, torch.nan, -1, torch.inf)),
        ({"steps": -1}, "stored steps"),
        ({"seed": 2**64}, "stored seed"),
    ],
)
def test_a_bad_state_changes_nothing(change, cause):
    p, optimizer = one_weight(
        momentum=0.5, master="float32", loss_scale=DynamicScale(2, interval=1)
    )
    step_with(optimizer, p, 1.0)
    state = through_a_file(optimizer.state_dict())
    step_with(optimizer, p, 1.0)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(state | {"qfast": state["qfast"] | change})
    assert optimizer.state[p]["momentum_buffer"].item() == 1.5
    assert (optimizer.loss_scale, optimizer.master_weight(p).item()) == (8, -1.5)
    with pytest.raises(ValueError, match="needs master="):
        one_weight(momentum=0.5)[1].load_state_dict(state)


def test_a_master_weight_survives_a_rearrangement_of_the_groups():
    first, second = (nn.Parameter(normal(99, seed=seed)) for seed in (1, 2))

    def wrap(parameters):
        return QuantizedOptimizer(optim.SGD(parameters, 1), CASTS["weight"], master="float32")

    optimizer = wrap([first, second])
    step_with(optimizer, second, 0.0)
    optimizer.param_groups = [optimizer.param_groups[0] | {"params": [second]}]
    resumed = wrap([second])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    step_with(resumed, second, 0.0)
    assert_same_bits(resumed.master_weight(second), normal(99, seed=2))
