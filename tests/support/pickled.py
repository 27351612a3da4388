"""What stored/pickles-1.pt holds, and how each object is put to use.

The file was written by `python -m tests.support.pickled` in version 0.1.0. It pairs each pickle
with the results of its use. Every sum here is exact, so that no machine's arithmetic differs.
"""

import pickle

import torch
from torch import nn

import qfast
from qfast import Accumulator, Cast, Policy
from qfast.compat import qtorch
from qfast.compat.qtorch.optim import OptimLP
from qfast.compat.qtorch.quant import Quantizer as QtorchQuantizer
from qfast.compat.qtorch.quant import quantizer
from qfast.nn import Quantizer
from qfast.optim import DynamicScale, QuantizedOptimizer

from .helpers import ROOT

FILE = ROOT / "tests/stored/pickles-1.pt"


def ramp(*shape):
    """Multiples of 1/16 between -2 and 2, in no order."""
    return ((torch.arange(torch.Size(shape).numel()) * 37 % 61 - 30) / 16).view(shape)


def network():
    model = nn.Sequential(
        nn.Conv1d(4, 4, 1), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
    )
    for parameter in model.parameters():
        parameter.data = ramp(*parameter.shape).double() / 2
    return model


def simulated():
    model, blocks = network(), "scaled(e2m1,4)"
    policies = {
        "*": Policy(blocks, Cast("e2m1", "stochastic"), grad_output=blocks, hadamard=4),
        "3": Policy("e2m1", "e2m3", "e4m3", "e2m1", bias="int2", accumulator=Accumulator("e5m2")),
        "4": None,
    }
    simulation = qfast.simulate(model, policies, strict=True)
    passes(model)
    return model, simulation


def passes(model):
    model.zero_grad()
    y = model(ramp(2, 4, 8).to(next(model.parameters()).dtype))
    y.backward(ramp(*y.shape).to(y.dtype))
    return [y.detach(), *(p.grad.clone() for p in model.parameters())]


def with_handle(pair):
    model, simulation = pair
    forward = [e for e in simulation.coverage().covered if e.product == "forward" and e.cast]
    during = passes(model)
    simulation.remove()
    return [sorted(f"{e.module} {e.operand} {e.cast}" for e in forward), *during, *passes(model)]


def entries(coverage):
    return [[e.module, e.op, e.function] for e in coverage.covered + coverage.left_out]


def observed(while_running):
    model = network()[4:]
    with qfast.observe(model, ["e2m1"]) as stats:
        passes(model)
        if while_running:
            return pickle.loads(pickle.dumps(model))
    return stats


def records(stats):
    names = ("module", "role", "calls", "count", "zeros", "smallest", "largest", "histogram")
    effect = ("format", "largest_error", "underflowed", "saturated")
    return [str([record[name] for name in names + effect]) for record in stats.records()]


def quantizers():
    given = Cast("int4", scale=nn.Parameter(torch.tensor(0.25)), zero_point=torch.tensor(1.0))
    return nn.Sequential(
        Quantizer(given, Cast("mxfp4", "stochastic"), clip_gradient=True),
        QtorchQuantizer(qtorch.FixedPoint(4, 1), qtorch.FloatingPoint(3, 1)),
    )


def trained(wrap):
    weight = nn.Parameter(ramp(4, 8))
    optimizer = wrap(torch.optim.SGD([weight], lr=2**-5, momentum=0.5))
    steps(optimizer)
    return optimizer


def quantized(sgd):
    wide = Cast("float(6,9)", "stochastic")
    scale = DynamicScale(2.0**18, interval=2)
    return QuantizedOptimizer(sgd, "e5m2", "e5m2", {"momentum_buffer": wide}, wide, scale)


def optim_lp(sgd):
    def fixed(fl):
        return quantizer(qtorch.FixedPoint(16, fl), forward_rounding="nearest")

    return OptimLP(sgd, weight_quant=fixed(3), momentum_quant=fixed(6), acc_quant=fixed(10))


def steps(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(4):
        optimizer.zero_grad()
        getattr(optimizer, "scale", lambda loss: loss)(weight.square().sum() / 8).backward()
        optimizer.step()
    scale = [getattr(optimizer, name, None) for name in ("loss_scale", "skipped_steps")]
    return [weight.detach().clone(), optimizer.state[weight]["momentum_buffer"].clone(), scale]


def formats():
    return [
        qfast.Float(4, 3, bias=11, specials="fnuz"),
        qfast.Float(3, 2, subnormals=False),
        qfast.Fixed(8, 4, symmetric=True),
        qfast.Posit(9, 1),
        qfast.Table([-1, 0, 0.25, 2], thresholds=[-0.75, 0.1, 1]),
        qfast.Scaled("nf4", (2, 4), scale="float32", rule="absmax"),
        *map(qfast.get_format, ("e8m0", "binary8p4se", "mxfp4", "nvfp4")),
    ]


def rounded(formats):
    return [part for fmt in formats for part in (str(fmt), qfast.quantize(ramp(4, 8) * 3, fmt))]


def packed():
    x = ramp(4, 32)
    given = qfast.pack(x, "uint4", scale=torch.full((4, 1), 0.25), zero_point=8)
    return [qfast.pack(x, "nvfp4"), qfast.pack(x, "mxfp4", axis=0), qfast.pack(x, "posit8"), given]


def accumulators():
    return [Accumulator("e5m2", chunk=3), qfast.tensor_core("h100", "float16")]


# How to make each object, and how to use it.
OBJECTS = {
    "simulated model": (lambda: simulated()[0], passes),
    "simulated model and its handle": (simulated, with_handle),
    "coverage": (lambda: simulated()[1].coverage(), entries),
    "observed model": (lambda: observed(True), passes),
    "observation": (lambda: observed(False), records),
    "quantizers": (quantizers, passes),
    "QuantizedOptimizer": (lambda: trained(quantized), steps),
    "OptimLP": (lambda: trained(optim_lp), steps),
    "formats": (formats, rounded),
    "packed tensors": (packed, lambda each: [tensor.unpack() for tensor in each]),
    "accumulators": (
        accumulators,
        lambda each: [qfast.matmul(ramp(3, 8), ramp(8, 2), how) for how in each],
    ),
}


def results(name, pickled):
    torch.manual_seed(1)
    return OBJECTS[name][1](pickle.loads(pickled))


if __name__ == "__main__":
    torch.manual_seed(0)
    pickles = {name: pickle.dumps(make()) for name, (make, _) in OBJECTS.items()}
    with FILE.open("xb") as file:
        torch.save({name: (data, results(name, data)) for name, data in pickles.items()}, file)
