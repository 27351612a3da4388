"""Wu et al., 2018: integers of 2 bits for weights, and 8 for activations, gradients and errors."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from images import Data
from torch import Tensor, nn
from training import Run, network, train

from qfast import Cast, Policy, simulate
from qfast.nn import Quantizer
from qfast.optim import QuantizedOptimizer

TERNARY, BYTE = "fixed(2,1,symmetric=true)", "fixed(8,7,symmetric=true)"
ERRORS = f"scaled({BYTE},tensor)"
INITIAL = 0.75  # wide enough that the ternary weights are not all zero
RATE = 4  # in steps of a stored weight


class Shift(nn.Module):
    """A constant power of two, in place of batch normalization."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = 2.0 ** round(math.log2(factor))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class ShiftedDescent(torch.optim.Optimizer):
    """Only a gradient's direction counts: it is divided by the power of two nearest its largest."""

    def __init__(self, parameters: Iterator[Tensor]) -> None:
        super().__init__(parameters, {"lr": RATE / 128})

    def step(self, closure: Any = None) -> Any:
        for p in self.param_groups[0]["params"]:
            shift = p.grad.abs().max().clamp(min=1e-30).log2().round().exp2()
            p.sub_(p.grad / shift, alpha=self.param_groups[0]["lr"])


def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return (outputs - nn.functional.one_hot(labels, 10)).square().sum()


def run(data: Data, steps: int, seed: int) -> Run:
    model = nn.Sequential()
    for layer in network(data):
        model.append(layer)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.bias = None
            nn.init.uniform_(layer.weight, -INITIAL, INITIAL)
            model.append(Shift(min(math.sqrt(6 / layer.weight[0].numel()) / INITIAL, 1)))
        elif isinstance(layer, nn.ReLU):
            model.append(Quantizer(BYTE, ERRORS, clip_gradient=True))
    model.append(Quantizer(backward=ERRORS))
    simulate(model, Policy(weight=TERNARY))
    optimizer = QuantizedOptimizer(
        ShiftedDescent(model.parameters()), weight=Cast(BYTE, "stochastic")
    )
    slower = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps * 2 // 3], 1 / 8)
    optimizer.register_step_post_hook(lambda *_: slower.step())
    return train(model, optimizer, data, steps, seed, loss_of=squared_error)
