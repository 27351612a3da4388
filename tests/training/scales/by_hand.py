"""Scales with state in plain torch, sharing no code with qfast."""

import torch
from torch import nn

LARGEST = {"int4": 7, "int8": 127, "e4m3": 448, "e5m2": 57344}
_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def rounded(x, fmt, scale):
    scale, top = torch.as_tensor(scale, dtype=torch.float32), LARGEST[fmt]
    if fmt in _DTYPES:
        return (x / scale).clamp(-top, top).to(_DTYPES[fmt]).float() * scale
    return ((x / scale).round().clamp(-top - 1, top) + 0.0) * scale


def scale_of(fmt, *tensors):
    return max(x.detach().abs().max() for x in tensors) / LARGEST[fmt]


def at_amax(x, fmt, *seen):
    """`x` rounded at the scale of the tensors in `seen`, or else at its own."""
    return rounded(x.detach(), fmt, scale_of(fmt, *seen or [x]))


def stepped(x, scale, top):
    """Learned step size quantization, through autograd."""
    v = (x / scale).clamp(-top - 1, top)
    return (v + (v.round() - v).detach()) * scale


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))


def layer(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(16, 8, bias=False)


class Runs(nn.Module):
    """Calls `function(self, *inputs)`. Tensors become its parameters, and modules its children."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def assert_same_state(got, expected):
    assert list(got) == list(expected)
    assert {k: v.tolist() for k, v in got.items()} == {k: v.tolist() for k, v in expected.items()}
