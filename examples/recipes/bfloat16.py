"""bfloat16 throughout. Stochastic rounding of the weights takes the place of a master copy."""

from images import Data
from training import Run, network, sgd, train

from qfast import Cast, Policy, simulate
from qfast.optim import QuantizedOptimizer


def run(data: Data, steps: int, seed: int) -> Run:
    model, fmt = network(data), "bfloat16"
    simulate(model, Policy(input=fmt, weight=fmt, output=fmt, grad_output=fmt))
    optimizer = QuantizedOptimizer(sgd(model), weight=Cast(fmt, "stochastic"), grad=fmt, state=fmt)
    return train(model, optimizer, data, steps, seed)
