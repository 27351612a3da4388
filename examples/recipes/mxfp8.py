"""MXFP8 operands in all three products, with scales that are rounded up so that nothing clips."""

from images import Data
from training import Run, network, sgd, train

from qfast import Policy, simulate


def run(data: Data, steps: int, seed: int) -> Run:
    model, fmt = network(data), "scaled(e4m3,32,rule=rceil)"
    simulate(model, Policy(input=fmt, weight=fmt, grad_output=fmt))
    return train(model, sgd(model), data, steps, seed)
