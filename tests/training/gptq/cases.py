"""Small layers in each form that a weight can take, and casts of each kind."""

import torch
from torch import nn

import qref
from qfast import Cast, Codebook, Scaled


class MeanOfSquares(qref.ScaleRule, name="gptq_test_rule"):
    def scale(self, block, fmt):
        return (sum(x * x for x in block) / len(block) + max(map(abs, block))) / 8

    def kernel(self, blocks, fmt):
        return (blocks.square().mean(1) + blocks.abs().amax(1)) / 8


ABSMAX = {"scale": "float32", "rule": "absmax"}
CASTS = {
    "unscaled": Cast("fixed(6,5)"),
    "wide": Cast("posit(12,1)"),
    "given": Cast("uint4", scale=0.125, zero_point=7),
    "blocks": Cast(Scaled("e2m1", 8)),
    "toward zero": Cast(Scaled("e2m3", 8, rule="rceil"), "toward_zero"),
    "lines": Cast(Scaled("int4", "axis", scale="float16", rule="symmetric")),
    "channel": Cast(Scaled("e4m3", "channel", **ABSMAX)),
    "tensor": Cast(Scaled("int4", "tensor", **ABSMAX)),
    "tiles": Cast(Scaled("int4", (4, 8), **ABSMAX)),
    "two_level": Cast("nvfp4"),
    "torchao": Cast("nvfp4_torchao"),
    "given tensor scale": Cast("nvfp4", tensor_scale=2**-10),
    "minmax": Cast(Scaled("uint3", 8, scale="float16", rule="minmax")),
    "search": Cast(Scaled("uint4", 8, scale="float16", rule="minmax", search=(1, 0.9, 0.8))),
    "4over6": Cast("nvfp4_4over6"),
    "codebook": Cast(Scaled("nf4", 8, **ABSMAX)),
    "no zero": Cast(Scaled(Codebook([-1.0, -0.25, 0.25, 1.0]), 8, **ABSMAX)),
    "own rule": Cast(Scaled("int4", 8, scale="float16", rule="gptq_test_rule")),
}


class Product(nn.Module):
    def __init__(self, shape, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.randn(shape) / 4), function

    def forward(self, x):
        return self.function(x, self.weight)


def routes(x):
    """Of four experts, the third gets no token."""
    return torch.tensor([0, 1, 3])[torch.arange(len(x)) % 3]


def eager(x, w):
    return torch.cat([x[routes(x) == e] @ w[e].T for e in routes(x).unique().tolist()])


def gathered(x, w):
    return torch.bmm(w[routes(x)], x[:, :, None])


def grouped(x, w):
    ends = routes(x).bincount().cumsum(0).int()
    return nn.functional.grouped_mm(x[routes(x).argsort(stable=True)], w.mT, offs=ends)


def uneven(x, w):
    return torch.cat([x @ part.T for part in w.split([4, 6])], 1)


# Each gives a layer, and the shape of its input.
LAYERS = {
    "linear": lambda: (nn.Linear(20, 10), (48, 20)),
    "transposed": lambda: (Product((20, 10), torch.matmul), (48, 20)),
    "weight first": lambda: (Product((10, 20), lambda x, w: w @ x.T), (48, 20)),
    "two sums": lambda: (
        Product((5, 6, 4), lambda x, w: torch.einsum("tba,aob->to", x, w)),
        (48, 4, 5),
    ),
    "uneven": lambda: (Product((10, 20), uneven), (48, 20)),
    "eager": lambda: (Product((4, 10, 20), eager), (48, 20)),
    "gathered": lambda: (Product((4, 10, 20), gathered), (12, 20)),
    "grouped": lambda: (Product((4, 10, 20), grouped), (48, 20)),
    "stack": lambda: (Product((4, 20, 10), torch.matmul), (48, 20)),
    "conv": lambda: (nn.Conv2d(12, 6, (2, 1), padding=1, stride=2), (4, 12, 5, 5)),
    "conv groups": lambda: (nn.Conv1d(20, 6, 2, groups=2, dilation=2), (4, 20, 12)),
    "conv transposed": lambda: (nn.ConvTranspose1d(20, 6, 2, groups=2), (4, 20, 12)),
}


def same_bits(a, b):
    as_int = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.detach().view(as_int), b.detach().view(as_int))
