"""What a rotation adds to a product: one token through a 4096 x 4096 weight, rounded each time."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import qfast

from ..work.calls import Agreement, Call, Work
from ..work.rounding import square
from .row import Row, Versus

_SIZE, _FORMAT = 32, "mxfp4"


def rows(quick: bool) -> Iterator[Row]:
    """A ratio of 1 means that the rotation takes as long as the copy."""
    for name, transposed in (("rows", True), ("columns", False))[: 1 if quick else 2]:
        versus = Versus("no rotation, and copy_", _product(None, transposed), at_most=1)
        section, work = "A 4096 x 4096 operand, rotation=32", _product(_SIZE, transposed)
        yield Row(section, f"{_FORMAT}, along {name}", work, 1 << 24, versus, streams=False)


class _Product(nn.Module):
    def __init__(self, weight: Tensor, transposed: bool) -> None:
        super().__init__()
        self.weight, self.transposed = nn.Parameter(weight), transposed

    def forward(self, x: Tensor) -> Tensor:
        return x @ (self.weight.T if self.transposed else self.weight)


def _product(rotation: int | None, transposed: bool) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        weight = square(x)
        model, token = _Product(weight, transposed), weight[:1].clone()
        qfast.simulate(model, qfast.Policy(_FORMAT, _FORMAT, rotation=rotation))

        @torch.no_grad()
        def run() -> Tensor:
            if rotation is None:
                out.copy_(x)
            return model(token)

        def check(y: Tensor) -> Agreement:
            lines = (weight if transposed else weight.T)[:64]
            expected = _by_hand(token, rotation) @ _by_hand(lines, rotation).T
            return torch.isclose(y[:, :64], expected, rtol=1e-4, atol=1e-2).flatten().numpy()

        return Call(run, check)

    return prepare


def _by_hand(x: Tensor, size: int | None) -> Tensor:
    if size is not None:
        signs = 1 - 2 * torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0))
        ones = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
        x = (x.reshape(-1, size) @ (signs * torch.tensor(ones) * size**-0.5)).view(x.shape)
    return qfast.quantize(x, _FORMAT)
