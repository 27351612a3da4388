"""Gupta et al., 2015: in 16-bit fixed point, stochastic rounding learns and nearest stalls."""

from images import Data
from training import Run, network, sgd, train

from qfast import Cast, Policy, simulate
from qfast.optim import QuantizedOptimizer


def run(data: Data, steps: int, seed: int, rounding: str) -> Run:
    model, cast = network(data), Cast("fixed(16,8)", rounding)
    simulate(model, Policy(input=cast, weight=cast, output=cast, grad_output=cast))
    optimizer = QuantizedOptimizer(sgd(model), weight=cast, grad=cast)
    return train(model, optimizer, data, steps, seed)
