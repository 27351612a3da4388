"""Each product's three passes, against the same roundings made by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Cast, Policy, quantize, simulate
from qfast._training.simulate.products import hadamard
from qfast._training.simulate.products.hadamard import signed_hadamard

from ....support.helpers import assert_same_bits, normal

# Sums of their products are exact in float64, whatever the order, so bits can be compared.
BLOCKS = qfast.Scaled("e2m1", 4)
EVERYTHING = ("linear", "conv", "attention", "matmul")
BLOCKED = Policy(input=BLOCKS, weight=BLOCKS, grad_output=BLOCKS, ops=EVERYTHING)


def wide(*shape, seed=0):
    return normal(*shape, dtype=torch.float64, seed=seed)


class Apply(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function = function
        self.weight = None if weight is None else nn.Parameter(weight)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parameters())


def passes(model, *inputs):
    """The output, the gradient that it was given, and those of the inputs and parameters."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = model(*inputs)
    upstream = normal(*y.shape, dtype=y.dtype, seed=9)
    return y.detach(), upstream, *torch.autograd.grad(y, [*inputs, *model.parameters()], upstream)


def assert_equal(got, expected):
    """A sum that is zero may have either sign."""
    for one, other in zip(got, expected, strict=True):
        assert_same_bits(one + 0, other + 0)


def along(x, axis, fmt=BLOCKS):
    return quantize(x.detach(), fmt, axis=axis)


LINEAR_FORMS = {
    "linear": lambda x, w: functional.linear(x, w),
    "keywords": lambda x, w: functional.linear(weight=w, input=x),
    "matmul": lambda x, w: x @ w.t(),
    "weight first": lambda x, w: (w @ x.mT).mT,
    "addmm": lambda x, w: torch.addmm(w.new_zeros(6), x.flatten(0, 1), w.T).view(3, 5, 6),
    "scaled addmm": lambda x, w: (
        x.new_ones(6).addmm(x.flatten(0, 1), w.T, beta=0, alpha=2).view(3, 5, 6) / 2
    ),
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, dims=([2], [1])),
    "inner": lambda x, w: torch.inner(x, w),
    "masked": lambda x, w: x.matmul((w * 1).to(x).T),
}


@pytest.mark.parametrize("form", LINEAR_FORMS)
def test_any_product_with_a_weight_is_linear(form):
    x, w, other = wide(3, 5, 10), wide(6, 10, seed=1), qfast.Scaled("e3m2", 4)
    model = Apply(LINEAR_FORMS[form], w)
    with simulate(model, Policy(input=BLOCKS, weight=other, grad_output=BLOCKS), strict=True):
        y, g, dx, dw = passes(model, x)
    tokens, g2 = x.flatten(0, 1), g.flatten(0, 1)
    expected = along(x, 2) @ along(w, 1, other).T, along(g, 2) @ along(w, 0, other)
    assert_equal((y, dx, dw), (*expected, along(g2, 0).T @ along(tokens, 0)))


def test_results_and_the_bias():
    layer, x = nn.Linear(10, 6, dtype=torch.float64), wide(7, 10)
    casts = {"input": "e4m3", "weight": "e2m3", "output": "e3m2", "bias": "fixed(4,4)"}
    casts |= {"grad_output": "e5m2", "grad_input": "e2m1", "grad_weight": "posit(5,1)"}
    with simulate(layer, Policy(**casts)):
        y, g, dx, dw, db = passes(layer, x)
    x, w, b, g = map(
        quantize, (x, layer.weight, layer.bias, g), ("e4m3", "e2m3", "fixed(4,4)", "e5m2")
    )
    expected = (
        quantize(x @ w.T + b, "e3m2"),
        quantize(g @ w, "e2m1"),
        quantize(g.T @ x, "posit(5,1)"),
    )
    assert_equal((y, dx, dw, db), (*expected, g.sum(0)))
    with simulate(layer, BLOCKED):
        _, g, *_, db = passes(layer, x)
    assert_same_bits(db, g.sum(0))


@pytest.mark.parametrize(
    ("block", "by_hand"),
    [
        ("channel", lambda x: along(x, -1, "scaled(e2m1,axis)")),
        ("tensor", lambda x: along(x, -1, "scaled(e2m1,tensor)")),
        ((2, 4), lambda x: along(x, -1, "scaled(e2m1,(2,4))")),
    ],
)
def test_other_blocks_follow_the_product_too(block, by_hand):
    """`by_hand` takes a matrix whose rows are summed."""
    x, w, fmt = wide(7, 10), wide(6, 10, seed=1), qfast.Scaled("e2m1", block)
    model = Apply(functional.linear, w)
    with simulate(model, Policy(input=fmt, weight=fmt, grad_output=fmt)):
        y, g, dx, dw = passes(model, x)
    expected = [by_hand(a) @ by_hand(b).T for a, b in ((x, w), (g, w.T), (g.T, x.T))]
    assert_equal((y, dx, dw), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 5), (4, 5, 6)),
        ((0, 5), (5, 2)),
    ],
    ids=str,
)
def test_matmul_broadcasts(shapes):
    a, b, model = wide(*shapes[0]), wide(*shapes[1], seed=1), Apply(torch.matmul)
    with simulate(model, Policy(input="e4m3", grad_output="e2m1", ops="matmul")):
        y, g, da, db = passes(model, a, b)
    a, b = (quantize(x, "e4m3").requires_grad_() for x in (a, b))
    assert_equal((y, da, db), (a @ b, *torch.autograd.grad(a @ b, (a, b), quantize(g, "e2m1"))))


def test_a_dot_products_gradient_is_a_block_of_its_own():
    x, model = wide(8), Apply(torch.dot, wide(8, seed=1))
    with simulate(model, BLOCKED):
        _, g, _, dw = passes(model, x)
    assert_equal([dw], [along(g[None], 0) * along(x[:, None], 1)[:, 0]])


def by_group(x, dim, groups, axis):
    return along(x.unflatten(dim, (groups, -1)), axis).view(x.shape)


def over_positions(x):
    moved = x.transpose(0, 1)
    return along(moved.flatten(1), 1).view(moved.shape).transpose(0, 1)


CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(10, 6, 3, stride=2, padding=1, bias=False), (3, 10, 9)),
    "2d grouped": (
        lambda: nn.Conv2d(10, 12, (2, 3), dilation=2, groups=2, bias=False),
        (3, 10, 5, 6),
    ),
    "3d": (lambda: nn.Conv3d(5, 6, 3, padding="same", bias=False), (2, 5, 3, 3, 3)),
    "1d transposed": (lambda: nn.ConvTranspose1d(5, 6, 3, 2, 1, 1, bias=False), (3, 5, 7)),
    "2d transposed": (
        lambda: nn.ConvTranspose2d(10, 12, 2, groups=2, dilation=2, bias=False),
        (2, 10, 3, 3),
    ),
    "3d transposed": (lambda: nn.ConvTranspose3d(5, 6, 2, 2, bias=False), (2, 5, 2, 2, 2)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    make, shape = CONVOLUTIONS[name]
    layer, x = make().double(), wide(*shape)
    with simulate(layer, BLOCKED, strict=True):
        y, g, dx, dw = passes(layer, x)
    w, groups = layer.weight, layer.groups
    inputs, outputs = (1, 2) if layer.transposed else (2, 1)

    def plain(x, w):
        x, w = x.requires_grad_(), w.detach().requires_grad_()
        return torch.func.functional_call(layer, {"weight": w}, x), x, w

    forward, *_ = plain(by_group(x, 1, groups, 2), by_group(w, 0, groups, inputs))
    for_input = plain(x, by_group(w, 0, groups, outputs))
    for_weight = plain(over_positions(x), w)
    expected_dx = torch.autograd.grad(for_input[0], for_input[1], by_group(g, 1, groups, 2))
    expected_dw = torch.autograd.grad(for_weight[0], for_weight[2], over_positions(g))
    assert_equal((y, dx, dw), (forward, *expected_dx, *expected_dw))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_unbatched_convolution_with_an_even_kernel_and_a_scale_for_each_output_channel():
    layer, x = (
        nn.Conv2d(3, 4, 2, padding="same", bias=False).double(),
        quantize(wide(3, 5, 5), "e4m3"),
    )
    with simulate(layer, Policy(weight="scaled(e2m1,channel)")):
        y = layer(x)
    assert_equal(
        [y], [functional.conv2d(x, along(layer.weight, 0, "scaled(e2m1,channel)"), padding="same")]
    )


@pytest.mark.parametrize("name", [*CONVOLUTIONS, "linear"])
def test_a_rotation_alone_keeps_the_weight_gradient(name):
    make, shape = CONVOLUTIONS.get(name, (lambda: nn.Linear(10, 6, bias=False), (3, 7, 10)))
    layer, x = make().double(), quantize(wide(*shape), "e4m3")
    expected = passes(layer, x)
    with simulate(layer, Policy(hadamard=16)):  # its entries are 1/4, so the sums stay exact
        got = passes(layer, x)
    assert_equal(got[3:], expected[3:])


def test_the_rotation_comes_before_the_rounding_and_follows_its_seed():
    x, model = wide(16, 10), Apply(functional.linear, wide(6, 10))
    results = []
    for seed in (0, 0, 1):
        policy = Policy(input=BLOCKS, grad_output=BLOCKS, hadamard=16, hadamard_seed=seed)
        with simulate(model, policy):
            _, g, _, dw = passes(model, x)
        rotation = signed_hadamard(16, seed, "cpu").double() / 4
        assert torch.equal(rotation @ rotation.T, torch.eye(16, dtype=torch.float64))
        assert_equal([dw], [along(g.T @ rotation, 1) @ along(x.T @ rotation, 1).T])
        results.append(dw)
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]


@pytest.mark.parametrize("size", [2, 16, 32, 256])
@pytest.mark.parametrize("shape", [(256, 1), (256, 40), (512, 256)])
@torch.no_grad()
def test_a_transposed_matrix_is_rotated_as_torch_multiplies_it(size, shape):
    x, rotation = normal(*shape, seed=7).T, signed_hadamard(size, 3, "cpu") * size**-0.5
    expected = (x.unflatten(1, (-1, size)) @ rotation).flatten(1)
    assert_same_bits(hadamard.rotate(x, size, 3), expected)


@torch.no_grad()
def test_a_quicker_rotation_that_sums_in_another_order_is_not_used(monkeypatch):
    x = normal(64, 48).T
    expected = hadamard.rotate(x, 16, 0)
    monkeypatch.setattr(hadamard, "_agree", hadamard._agree.__wrapped__)
    monkeypatch.setattr(
        hadamard,
        "_by_blocks",
        lambda x, matrix: hadamard._by_rows(x.double(), matrix.double()).float(),
    )
    assert_same_bits(hadamard.rotate(x, 16, 0), expected)


def test_each_pass_draws_afresh():
    model, x = Apply(functional.linear, torch.eye(64)), torch.full((64, 64), 0.3)
    with simulate(model, Policy(input=Cast("int4", "stochastic"))):
        y = model(x)
        y.backward(torch.eye(64))
    assert y.unique().tolist() == model.weight.grad.unique().tolist() == [0, 1]
    assert not torch.equal(y, model.weight.grad)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "scale": 0.5}, {"attn_mask": wide(5, 5) > 0.5}]
)
def test_attention(options):
    q, k, v = wide(2, 4, 5, 8), wide(2, 2, 5, 8, seed=1), wide(2, 2, 5, 6, seed=2)
    model = Apply(
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, enable_gqa=True, **options)
    )
    with simulate(model, BLOCKED, strict=True):
        y, g, _, _, dv = passes(model, q, k, v)
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    scores = along(q, 3) @ along(k, 3).mT * options.get("scale", 1 / 8**0.5)
    seen = (
        torch.ones(5, 5).tril().bool()
        if "is_causal" in options
        else options.get("attn_mask", scores == scores)
    )
    p = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    expected_dv = (along(p, 2).mT @ along(g, 2)).unflatten(1, (2, 2)).sum(2)
    assert_equal((y, dv), (along(p, 3) @ along(v, 2), expected_dv))


@pytest.mark.parametrize(
    ("op", "layer", "inputs"),
    [
        ("norm", nn.LayerNorm(6), [normal(4, 6)]),
        ("norm", nn.BatchNorm1d(6), [normal(4, 6)]),
        ("activation", nn.GELU(), [normal(4, 6)]),
        ("activation", nn.Sequential(nn.ZeroPad1d(1), nn.ELU(inplace=True)), [normal(4, 6)]),
        ("pooling", nn.MaxPool1d(2), [normal(4, 6)]),
        ("pooling", nn.AdaptiveAvgPool2d(2), [normal(3, 4, 6)]),
        ("embedding", nn.Embedding(5, 6), [torch.arange(4)]),
        ("loss", nn.CrossEntropyLoss(reduction="none"), [normal(4, 6), torch.arange(4)]),
    ],
)
def test_other_results_are_rounded(op, layer, inputs):
    leaf = inputs[0].requires_grad_() if inputs[0].is_floating_point() else layer.weight
    plain = layer(*inputs)
    with simulate(layer, Policy(output="e2m1", grad_output="e3m2", ops=op)):
        y = layer(*inputs)
    upstream = normal(*y.shape, seed=1)
    assert_same_bits(y, quantize(plain, "e2m1"))
    expected = torch.autograd.grad(plain, leaf, quantize(upstream, "e3m2"))
    assert_equal(torch.autograd.grad(y, leaf, upstream), expected)
