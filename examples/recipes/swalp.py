"""Yang et al., 2019: 8-bit block floating point everywhere, and an average of the weights."""

import itertools

from images import Data
from torch.optim.swa_utils import AveragedModel
from training import Run, network, sgd, train

from qfast import Cast, Policy, simulate
from qfast.optim import QuantizedOptimizer

# One exponent for each sample or output channel.
BLOCKS = Cast("scaled(fixed(8,6),channel)", "stochastic", axis=0)


def run(data: Data, steps: int, seed: int) -> Run:
    model = network(data)
    average, taken = AveragedModel(model), itertools.count()
    simulate(model, Policy(output=BLOCKS, grad_input=BLOCKS))
    optimizer = QuantizedOptimizer(sgd(model), weight=BLOCKS, grad=BLOCKS, state=BLOCKS)

    def add_to_average(*_: object) -> None:
        if next(taken) >= steps * 3 // 4:
            average.update_parameters(model)

    optimizer.register_step_pre_hook(add_to_average)
    return train(model, optimizer, data, steps, seed, tested=average)
