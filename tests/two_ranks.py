"""What each of two gloo processes checks. test_distributed.py starts them."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import qfast
from qfast import Cast, Policy, quantize
from qfast.optim import DynamicScale, QuantizedOptimizer

from .helpers import assert_same_bits, normal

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


def train(model, optimizer, rank, dtype=torch.float32):
    torch.manual_seed(100 + rank)
    for step in range(5):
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
    partial = DTensor.from_local(torch.full((3,), 0.3), mesh, [Partial()])
    assert quantize(partial, "int4").full_tensor().tolist() == [1, 1, 1]
    leaf = distribute_tensor(normal(4, 8), mesh, [Shard(1)]).requires_grad_()
    qfast.nn.Quantizer("mxfp4", "e2m1")(leaf).full_tensor().backward(normal(4, 8))
    assert_same_bits(leaf.grad.full_tensor(), quantize(normal(4, 8), "e2m1"))


CHECKS = (
    ddp_replicas_stay_identical,
    fsdp_equals_ddp,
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
