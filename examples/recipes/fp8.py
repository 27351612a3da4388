"""Wang et al., 2018: 8-bit operands, with 16-bit sums in chunks and 16-bit stochastic updates."""

from images import Data
from training import Run, network, sgd, train

from qfast import Accumulator, Cast, Policy, simulate
from qfast.optim import QuantizedOptimizer

FP8, FP16 = Cast("e5m2", overflow="saturate"), "float(6,9)"
SUMS = Accumulator(FP16, chunk=64)


def run(data: Data, steps: int, seed: int) -> Run:
    model = network(data)
    simulate(
        model,
        {
            "*": Policy(input=FP8, weight=FP8, grad_output=FP8, accumulator=SUMS),
            # The images and the last layer need 16 bits.
            "conv1": Policy(input=FP16, weight=FP8, grad_output=FP8, accumulator=SUMS),
            "head": Policy(input=FP16, weight=FP16, grad_output=FP16, accumulator=SUMS),
        },
    )
    updates = Cast(FP16, "stochastic")
    optimizer = QuantizedOptimizer(sgd(model), weight=updates, state=updates, loss_scale=1000)
    return train(model, optimizer, data, steps, seed)
