"""Optimizers, a small network and training loops for the optimizer's tests."""

import io

import torch
from torch import nn, optim

from qfast import Cast
from qfast.optim import QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal

WIDE = Cast("float(6,9)", "stochastic")


CASTS = {"weight": Cast("e4m3", "stochastic"), "grad": "e5m2", "state": WIDE, "master": WIDE}


OPTIMIZERS = {
    name: getattr(optim, name)
    for name in [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
} | {
    "SGD": lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=1e-3),
    "amsgrad": lambda p: optim.Adam(p, amsgrad=True, foreach=True),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "LBFGS": lambda p: optim.LBFGS(p, lr=0.3, max_iter=3),
}


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def train(model, optimizer, steps, first=0, scheduler=None):
    dtype = next(model.parameters()).dtype
    for step in range(first, first + steps):

        def closure(step=step):
            optimizer.zero_grad()
            loss = (model(normal(16, 6, dtype=dtype, seed=step)) - 1).square().mean()
            getattr(optimizer, "scale", lambda x: x)(loss).backward()
            return loss

        if isinstance(getattr(optimizer, "optimizer", optimizer), optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same_parameters(first, second):
    for pair in zip(first.parameters(), second.parameters(), strict=True):
        assert_same_bits(*pair)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def one_weight(value=1.0, dtype=torch.float32, size=1, **options):
    p = nn.Parameter(torch.full((size,), value, dtype=dtype))
    sgd = {name: options.pop(name) for name in ("weight_decay", "momentum") if name in options}
    return p, QuantizedOptimizer(optim.SGD([p], options.pop("lr", 1.0), **sgd), **options)


def step_with(optimizer, p, gradient):
    optimizer.zero_grad()
    optimizer.scale((p.float() * gradient).sum()).backward()
    optimizer.step()
