"""The network and the training loop that the examples share."""

import argparse
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import images
import torch
from images import Data
from torch import Tensor, nn

BATCH = 64


class Run(NamedTuple):
    accuracy: float  # on the test set, in percent
    step_seconds: float  # the median
    losses: list[float]


def network(data: Data) -> nn.Sequential:
    _, channels, side, _ = data.train_images.shape
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(channels, 16, 3, padding=1),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        hidden=nn.Linear(32 * (side // 4) ** 2, 128),
        relu3=nn.ReLU(),
        head=nn.Linear(128, 10),
    )
    return nn.Sequential(layers)


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Data,
    steps: int,
    seed: int = 0,
    loss_of: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    tested: nn.Module | None = None,
) -> Run:
    """`tested` is the model to test, if it is not the one that is trained."""
    # The batches have their own generator, so stochastic rounding does not change them.
    order = torch.Generator().manual_seed(seed)
    passes = [torch.randperm(len(data.train_labels), generator=order)]
    while len(passes) * len(data.train_labels) < steps * BATCH:
        passes.append(torch.randperm(len(data.train_labels), generator=order))
    scale = getattr(optimizer, "scale", lambda loss: loss)
    losses, seconds = [], []
    for batch in torch.cat(passes).split(BATCH)[:steps]:
        x, labels = data.train_images[batch], data.train_labels[batch]
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(x)
        scale(loss_of(logits, labels)).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(nn.functional.cross_entropy(logits.detach(), labels).item())
    return Run(
        accuracy(model if tested is None else tested, data), statistics.median(seconds), losses
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    guesses = torch.cat([model(x).argmax(1) for x in data.test_images.split(250)])
    return 100 * (guesses == data.test_labels).float().mean().item()


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default="digits", help=images.HELP)
    parser.add_argument("--steps", type=positive, default=300, help=f"batches of {BATCH}")
    parser.add_argument("--threads", type=positive, default=1)
    return parser
