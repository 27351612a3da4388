"""What each of two gloo processes checks of scales with state. two_ranks.py runs these."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from qfast import Cast, Delayed, Learned, Policy, Static, simulate
from qfast.nn import Quantizer

from ...support.helpers import assert_same_bits, normal
from .by_hand import Runs, assert_same_state, at_amax, layer, network, stepped

DELAYED, LEARNED = Cast("e4m3", scale=Delayed(2)), Cast("int4", scale=Learned())


def batch(step, rank):
    return normal(5, 16, seed=2 * step + rank) * (1 + 3 * ((step + rank) % 2))


def assert_agree(state):
    both = [None, None]
    dist.all_gather_object(both, state)
    assert_same_state(*both)


def calibration_pools_the_ranks(rank, _):
    for kind in (Static(), Static("percentile", 90), Static("mse"), Delayed(), Learned()):
        sim = simulate(layer(), Policy(Cast("int8", scale=kind)))
        sim.calibrate([batch(0, rank)])
        assert_agree(sim.state_dict())
    for sync in (True, False):
        simulate(model := layer(), Policy(Cast("int8", scale=Static(sync=sync)))).calibrate(
            [batch(0, rank)]
        )
        seen = [batch(0, each) for each in ((0, 1) if sync else (rank,))]
        assert_same_bits(model(seen[0]), at_amax(seen[0], "int8", *seen) @ model.weight.T)


def delayed_scales_agree(rank, _):
    """Each rank reaches only one of two experts."""
    model = Runs(
        lambda m, x, e: m.q(m.a(x) + x @ m.w[e]),
        a=layer(),
        w=normal(2, 16, 8),
        q=Quantizer(DELAYED, DELAYED),
    )
    sim = simulate(model, Policy(DELAYED, grad_output=DELAYED))
    wrapped = DistributedDataParallel(model)
    for step in range(3):
        wrapped(batch(step, rank), rank).square().sum().backward()
        assert_agree(sim.state_dict() | model.state_dict())
    amaxes = [[batch(step, each).abs().max().item() for each in (0, 1)] for step in (1, 2)]
    assert sim.state_dict()["a/weight/input/e4m3/history"].tolist() == list(map(max, amaxes))
    assert sim.state_dict()["/w+128/input/e4m3/history"].tolist() == [x for _, x in amaxes]
    if rank == 0:  # evaluation waits for no other rank
        model.eval()(batch(0, 0), 0)


def learned_scales_agree(rank, _):
    model = nn.Sequential(Quantizer(LEARNED), network())
    sim = simulate(model, Policy(LEARNED, LEARNED))
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD([*model.parameters(), *sim.parameters()], 1e-3)
    for step in range(3):
        optimizer.zero_grad()
        wrapped(batch(step, rank)).square().sum().backward()
        optimizer.step()
        assert_agree(sim.state_dict() | model.state_dict())

    sim = simulate(model := layer(), Policy(LEARNED))
    sim.calibrate([batch(0, rank)])
    (scale,) = sim.parameters()
    DistributedDataParallel(model)(batch(1, rank)).sum().backward()
    losses = [(stepped(batch(1, each), scale, 7) @ model.weight.T).sum() for each in (0, 1)]
    expected = torch.autograd.grad(sum(losses) / 2, scale)[0]
    torch.testing.assert_close(scale.grad, expected, rtol=1e-4, atol=1e-5)


def checkpointed_quantizers_keep_their_own_gradients(*_):
    """The ranks have the same data, so each must end as it would alone."""
    histories = []
    for sync in (False, True, True):
        casts = [Cast("e5m2", scale=Delayed(2, sync=sync))] * 6
        model = nn.Sequential(*(nn.Sequential(Quantizer(None, c), nn.Tanh()) for c in casts))
        x = normal(5, 16).requires_grad_()
        checkpoint(model, x, use_reentrant=True).square().sum().backward()
        histories.append(model.state_dict())
        assert_same_state(histories[0], histories[-1])


def another_order_is_refused(rank, _):
    pair = [Quantizer(DELAYED), Quantizer(DELAYED)]
    for each in pair:
        each(batch(0, rank))
    with pytest.raises(RuntimeError, match="exchanging different scales"):
        pair[rank](batch(1, rank))


CHECKS = (
    calibration_pools_the_ranks,
    delayed_scales_agree,
    learned_scales_agree,
    checkpointed_quantizers_keep_their_own_gradients,
    another_order_is_refused,
)
