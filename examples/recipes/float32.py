"""The baseline."""

from images import Data
from training import Run, network, sgd, train


def run(data: Data, steps: int, seed: int) -> Run:
    model = network(data)
    return train(model, sgd(model), data, steps, seed)
