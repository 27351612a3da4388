"""NVFP4, with square weight tiles, stochastic gradients and a Hadamard rotation."""

from images import Data
from training import Run, network, sgd, train

from qfast import Cast, Policy, simulate


def run(data: Data, steps: int, seed: int) -> Run:
    model = network(data)
    policy = Policy(
        input="nvfp4",
        # A square tile rounds alike in the forward and the backward product.
        weight="scaled(e2m1,(16,16),scale=e4m3,rule=two_level)",
        grad_output=Cast("nvfp4", "stochastic"),
        hadamard=16,
    )
    simulate(model, {"*": policy, "head": None})
    return train(model, sgd(model), data, steps, seed)
