"""What each of two gloo processes checks. test_distributed.py starts them."""

import copy
import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import qfast
from qfast import Cast, Policy, quantize
from qfast._training.casts.clipping import clipped
from qfast.optim import DynamicScale, QuantizedOptimizer

from ..support.helpers import assert_same_bits, normal
from .optim.test_checkpoints import load, save
from .scales import ranks

STOCHASTIC = Cast("e4m3", "stochastic")
CASTS = {
    "weight": STOCHASTIC,
    "grad": STOCHASTIC,
    "state": STOCHASTIC,
    "master": Cast("bfloat16", "stochastic"),
}


def ranks_agree(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x.detach().contiguous())
    return torch.equal(*parts)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7), nn.ReLU(), nn.Linear(7, 4)).to(dtype)
    qfast.simulate(model, Policy(input="mxfp8", weight="mxfp4", grad_output="e4m3"))
    return model


def train(model, optimizer, rank, dtype=torch.float32, steps=range(5)):
    torch.manual_seed(100 + rank)
    for step in steps:
        optimizer.zero_grad()
        # At step 1 the gradient saturates on one rank only.
        size = 1e4 if (step, rank) == (1, 1) else 1
        loss = model(normal(6, 8, dtype=dtype, seed=2 * step + rank)).square().mean() * size
        optimizer.scale(loss).backward()
        optimizer.step()


def wrap(model, **casts):
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return QuantizedOptimizer(sgd, **casts, loss_scale=DynamicScale(64))


def ddp_replicas_stay_identical(rank, mesh):
    for dtype, casts in (
        (torch.float32, CASTS),
        (torch.bfloat16, {"weight": Cast("bfloat16", "stochastic")}),
    ):
        model = nn.parallel.DistributedDataParallel(network(dtype))
        optimizer = wrap(model, **casts)
        train(model, optimizer, rank, dtype)
        assert optimizer.skipped_steps == 1
        assert all(ranks_agree(p.float()) for p in model.parameters())
        assert not torch.equal(model.module[0].weight, network(dtype)[0].weight)


def fsdp_equals_ddp(rank, mesh):
    casts = CASTS | {"weight": Cast("scaled(e2m1,(2,4))", "stochastic")}
    replicated, sharded = network(), network()
    for model in (replicated, sharded):
        for layer in (model[0], model[2]):
            layer.bias = None
    fully_shard(sharded[0], mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    train(nn.parallel.DistributedDataParallel(replicated), wrap(replicated, **casts), rank)
    train(sharded, optimizer := wrap(sharded, **casts), rank)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert optimizer.skipped_steps == 1
    for shard, whole in zip(sharded.parameters(), replicated.parameters(), strict=True):
        assert_same_bits(shard.full_tensor(), whole)


def distributed_checkpoints_resume(rank, mesh):
    def start(sharded, seed=None):
        model = network()
        if sharded:
            fully_shard(model[0], mesh=mesh)
        model = (
            fully_shard(model, mesh=mesh) if sharded else nn.parallel.DistributedDataParallel(model)
        )
        return model, wrap(model, **CASTS, seed=seed)

    def outcome(model, optimizer):
        train(model, optimizer, rank, steps=range(3, 5))
        own = optimizer.state_dict()["qfast"]
        assert (own["steps"], own["seed"], own["loss_scale"]) == (4, 7, 32)
        tensors = [*model.parameters(), *own["masters"].values()]
        return torch.cat([getattr(x, "full_tensor", x.detach)().flatten() for x in tensors])

    for sharded in (False, True):
        whole, resumed = start(sharded, seed=7), []
        train(*whole, rank, steps=range(3))
        for flat in (False, True):
            folder = Path(sys.argv[2]).parent / f"checkpoint {sharded} {flat}"
            options = StateDictOptions(flatten_optimizer_state_dict=flat)
            save(*whole, folder, options)
            resumed.append(start(sharded))
            load(*resumed[-1], folder, options)
        for first_only in (False, True):
            options = StateDictOptions(full_state_dict=True, cpu_offload=first_only)
            states = copy.deepcopy(get_state_dict(*whole, options=options))
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=first_only)
            resumed.append(start(sharded))
            set_model_state_dict(resumed[-1][0], states[0], options=options)
            set_optimizer_state_dict(*resumed[-1], states[1], options=options)
        expected = outcome(*whole)
        for run in resumed:
            assert_same_bits(outcome(*run), expected)


def a_sharded_gradient_cast_is_watched(rank, mesh):
    for cast in ("e4m3", STOCHASTIC, "scaled(e2m1,1,scale=e4m3)"):
        p = nn.Parameter(distribute_tensor(torch.ones(2), mesh, [Shard(0)]))
        optimizer = QuantizedOptimizer(torch.optim.SGD([p], 1), loss_scale=DynamicScale(1))
        for size, expected in ((1e4, [1, 1]), (2, [0, -1])):
            p.grad = None
            y = qfast.nn.Quantizer(backward=cast)(p).to_local()
            optimizer.scale((y * (size if rank else 1)).sum()).backward()
            optimizer.step()
            assert p.full_tensor().tolist() == expected


def an_overflow_in_one_shard_skips_every_rank(rank, mesh):
    p = nn.Parameter(distribute_tensor(torch.ones(2), mesh, [Shard(0)]))
    optimizer = QuantizedOptimizer(torch.optim.SGD([p], 1), grad="e4m3", loss_scale=DynamicScale(1))
    optimizer.scale(p.full_tensor() @ torch.tensor([1.0, 1e3])).backward()
    optimizer.step()
    assert p.full_tensor().tolist() == [1, 1]


def shards_draw_apart_and_copies_alike(rank, mesh):
    torch.manual_seed(rank)
    x = torch.full((2, 500), 0.3)
    for place, agree in ((Shard(0), False), (Shard(1), False), (Replicate(), True)):
        rounded = STOCHASTIC(distribute_tensor(x, mesh, [place]))
        assert (rounded.placements, ranks_agree(rounded.to_local())) == ((place,), agree)


def a_dtensor_has_the_bits_of_the_whole(rank, mesh):
    formats = (
        "e2m1",
        "mxfp4",
        "nvfp4",
        "scaled(e2m1,4)",
        "scaled(e2m1,channel)",
        "scaled(e2m1,tensor)",
    )
    for x in (normal(16, 40), normal(7, 9), normal(1, 3)):
        for place in (Shard(0), Shard(1)):
            sharded = distribute_tensor(x, mesh, [place])
            for fmt in formats:
                for options in ({"axis": 0}, {"rounding": "stochastic", "seed": 3}):
                    got = quantize(sharded, fmt, **options)
                    assert_same_bits(got.full_tensor(), quantize(x, fmt, **options))
            scale = x[0].abs()
            got = quantize(sharded, "int4", scale=scale)
            assert_same_bits(got.full_tensor(), quantize(x, "int4", scale=scale))
            for fmt, given in (
                ("int4", {"scale": scale[::4], "block": 4}),
                ("nvfp4_4over6", {"tensor_scale": 0.003, "axis": 0}),
                ("scaled(uint4,4,scale=float16,rule=minmax)", {}),
            ):
                got = quantize(sharded, fmt, **given)
                assert_same_bits(got.full_tensor(), quantize(x, fmt, **given))
    partial = DTensor.from_local(torch.full((3,), 0.3), mesh, [Partial()])
    assert quantize(partial, "int4").full_tensor().tolist() == [1, 1, 1]
    leaf = distribute_tensor(normal(4, 8), mesh, [Shard(1)]).requires_grad_()
    qfast.nn.Quantizer("mxfp4", "e2m1")(leaf).full_tensor().backward(normal(4, 8))
    assert_same_bits(leaf.grad.full_tensor(), quantize(normal(4, 8), "e2m1"))
    for fmt in ("int2", "mxfp4"):
        mask = clipped(Cast(fmt), leaf).full_tensor()
        assert torch.equal(mask, clipped(Cast(fmt), normal(4, 8)))


CHECKS = (
    *ranks.CHECKS,
    ddp_replicas_stay_identical,
    fsdp_equals_ddp,
    distributed_checkpoints_resume,
    a_sharded_gradient_cast_is_watched,
    an_overflow_in_one_shard_skips_every_rank,
    shards_draw_apart_and_copies_alike,
    a_dtensor_has_the_bits_of_the_whole,
)

if __name__ == "__main__":
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60)
    )
    mesh = init_device_mesh("cpu", (2,))
    for check in CHECKS:
        check(rank, mesh)
        print(check.__name__, flush=True)
    dist.barrier()
    dist.destroy_process_group()
