"""A training step of the small convolutional network in examples/, on random images of 28 x 28."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import qfast
import qref
from qfast.conformance.expected.reference import same_bits

from . import checks
from .calls import Agreement, Call, Work

BATCH = 64
PIXELS = BATCH * 28 * 28

Setup = Callable[[nn.Sequential, torch.optim.Optimizer], torch.optim.Optimizer]


def in_float32(model: nn.Sequential, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    return optimizer


def _fp8_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    wide = qfast.Cast("float(6,9)", "stochastic")
    return qfast.optim.QuantizedOptimizer(optimizer, "e5m2", "e5m2", wide, wide, loss_scale=1000)


def simulated_fp8(model: nn.Sequential, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    qfast.simulate(model, qfast.Policy(output="e5m2", grad_output="e5m2"))
    return _fp8_optimizer(optimizer)


def hand_placed_fp8(
    model: nn.Sequential, optimizer: torch.optim.Optimizer
) -> torch.optim.Optimizer:
    for index, layer in enumerate(model):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            model[index] = nn.Sequential(layer, qfast.nn.Quantizer("e5m2", "e5m2"))
    return _fp8_optimizer(optimizer)


def simulated_mxfp8(
    model: nn.Sequential, optimizer: torch.optim.Optimizer
) -> torch.optim.Optimizer:
    qfast.simulate(model, qfast.Policy(input="mxfp8", weight="mxfp8", grad_output="mxfp8"))
    return optimizer


def in_e5m2(model: nn.Sequential, outputs: Tensor) -> Agreement:
    """The outputs and the updated weights are."""
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return np.concatenate(list(map(checks.values_of("e5m2"), [outputs, *weights])))


@torch.no_grad()
def multiplies_in_mxfp8(model: nn.Sequential, outputs: Tensor) -> Agreement:
    """The last layer does. Its result for rows of the identity is its rounded weight."""
    head: Any = model[-1]
    weight = torch.from_numpy(qref.quantize(head.weight.numpy(), "mxfp8"))
    expected = (weight.T + head.bias).double().numpy()
    return same_bits(expected, head(torch.eye(head.in_features)).double().numpy()).ravel()


def step(setup: Setup, check: Callable[[nn.Sequential, Tensor], Agreement] = in_e5m2) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        torch.manual_seed(0)
        images, labels = x.view(BATCH, 1, 28, 28), torch.arange(BATCH) % 10
        layers = [
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        ]
        model = nn.Sequential(*layers)
        optimizer = setup(model, torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4))
        scale = getattr(optimizer, "scale", lambda loss: loss)

        def run() -> Tensor:
            optimizer.zero_grad()
            outputs = model(images)
            # New labels, or the network would learn these and its gradients become subnormal.
            scale(nn.functional.cross_entropy(outputs, labels.random_(10))).backward()
            optimizer.step()
            return outputs

        return Call(run, lambda outputs: check(model, outputs))

    return prepare
