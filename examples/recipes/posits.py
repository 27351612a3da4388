"""Posit operands with two exponent bits, and a 16-bit posit for the weights and the momentum."""

from images import Data
from training import Run, network, sgd, train

from qfast import Policy, simulate
from qfast.optim import QuantizedOptimizer


def run(data: Data, steps: int, seed: int, width: int) -> Run:
    model, narrow, wide = network(data), f"posit({width},2)", "posit16"
    simulate(model, Policy(input=narrow, weight=narrow, grad_output=narrow))
    # Posits are most precise near 1, which is where the loss scale puts the gradients.
    optimizer = QuantizedOptimizer(
        sgd(model), weight=wide, grad=narrow, state=wide, loss_scale=1024
    )
    return train(model, optimizer, data, steps, seed)
