"""What released_pickles.pt holds: kinds of pickle that tests/stored/pickles-1.pt has none of.

The file was written by `python -m tests.training.released_pickles` with the qfast of version 0.1.0,
and is never rewritten. It pairs each pickle with the results of its use.
"""

import pickle
from functools import partial
from pathlib import Path

import torch

import qfast
from qfast import Policy
from qfast.compat import qtorch, qtorch_plus
from qfast.compat.qtorch.auto_low import lower
from qfast.compat.qtorch.optim import OptimLP

from ..support.pickled import entries, network, passes, steps, trained

FILE = Path(__file__).with_suffix(".pt")
POLICY = Policy("e2m1", "e2m3")


def lowered(model, number):
    lower(model, ["linear"], number, forward_rounding="nearest")
    return model


def lowered_twice():
    return lowered(lowered(network(), qtorch.FixedPoint(8, 3)), qtorch_plus.Posit(5, 1))


def simulated(model):
    simulation = qfast.simulate(model, POLICY)
    passes(model)
    return simulation, model


def simulated_then_lowered():
    simulation, model = simulated(network())
    return simulation, lowered(model, qtorch.FixedPoint(8, 1))


def holding_its_handle():
    model = network()
    model.simulation = qfast.simulate(model, POLICY)
    return model


def with_an_old_handle():
    old, model = simulated(network())
    old.remove()
    qfast.simulate(model, Policy("int2"))
    return model, old


def before_and_after(model, remove):
    before = passes(model)
    remove()
    return before + passes(model)


def rounding_with_quantize(sgd):
    return OptimLP(sgd, weight_quant=partial(qfast.quantize, fmt="e4m3"))


# How to make each object, and how to use it.
OBJECTS = {
    "public names": (
        lambda: {name: each for name in qfast.__all__ if callable(each := getattr(qfast, name))},
        lambda named: [name for name, each in named.items() if each is getattr(qfast, name)],
    ),
    "OptimLP that holds quantize": (lambda: trained(rounding_with_quantize), steps),
    "lowered twice": (lowered_twice, passes),
    "lowered, then simulated": (
        lambda: simulated(lowered_twice()),
        lambda pair: before_and_after(pair[1], pair[0].remove),
    ),
    "simulated, then lowered": (simulated_then_lowered, lambda pair: passes(pair[1])),
    "model that holds its handle": (
        holding_its_handle,
        lambda model: before_and_after(model, model.simulation.remove),
    ),
    "simulated model and an old handle": (
        with_an_old_handle,
        lambda pair: [
            entries(pair[1].coverage()),
            *before_and_after(pair[0], partial(qfast.remove_simulation, pair[0])),
        ],
    ),
    "policy": (
        lambda: Policy("mxfp4", hadamard=4, ops="linear"),
        lambda policy: [policy == Policy("mxfp4", hadamard=4, ops="linear"), repr(policy)],
    ),
}


def results(name, pickled):
    return OBJECTS[name][1](pickle.loads(pickled))


if __name__ == "__main__":
    pickles = {name: pickle.dumps(make()) for name, (make, _) in OBJECTS.items()}
    with FILE.open("xb") as file:
        torch.save({name: (data, results(name, data)) for name, data in pickles.items()}, file)
