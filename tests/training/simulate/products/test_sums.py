"""A policy's accumulator, against `matmul` by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Accumulator, Cast, Policy, matmul, quantize, simulate, tensor_core

from ....support.helpers import normal
from .test_passes import CONVOLUTIONS, Apply, assert_equal, passes, wide

NARROW = Accumulator("e5m2", chunk=3)
FP8 = {"input": "e4m3", "weight": "e4m3", "grad_output": "e5m2"}


def test_a_linear_layer():
    layer, x = nn.Linear(10, 6), normal(2, 4, 10)
    with simulate(layer, Policy(input="mxfp8", accumulator=NARROW)):
        y, g, dx, dw, db = passes(layer, x)
    w, tokens = layer.weight, quantize(x.flatten(0, 1), "mxfp8", axis=0)
    expected = matmul(quantize(x, "mxfp8"), w.T, NARROW) + layer.bias, matmul(g, w, NARROW)
    assert_equal(
        (y, dx, dw, db), (*expected, matmul(g.flatten(0, 1).T, tokens, NARROW), g.sum((0, 1)))
    )


def test_a_convolution_sums_in_the_order_of_its_weight():
    layer, x = nn.Conv2d(3, 4, 3, padding=1, bias=False), normal(2, 3, 5, 5)
    with simulate(layer, Policy(accumulator=NARROW)):
        y, g, dx, dw = passes(layer, x)
    w, columns = layer.weight, functional.unfold(x, 3, padding=1)
    spread = functional.unfold(g, 3, padding=1).unflatten(1, (4, 9)).flip(2).flatten(1, 2)
    expected = [
        matmul(w.flatten(1), columns, NARROW).view_as(y),
        matmul(w.transpose(0, 1).flatten(1), spread, NARROW).view_as(x),
        matmul(g.transpose(0, 1).flatten(1), columns.mT.flatten(0, 1), NARROW).view_as(w),
    ]
    assert_equal((y, dx, dw), expected)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    "how", [Accumulator("float64"), tensor_core("b200")], ids=["float64", "b200"]
)
def test_with_room_for_every_bit_a_convolution_is_itself(name, how):
    make, shape = CONVOLUTIONS[name]
    layer, x = make().double(), wide(*shape).round()
    layer.weight.data = wide(*layer.weight.shape).round()
    # Small integers, which every scale here keeps exact.
    casts = {
        "input": "scaled(e4m3,tensor)",
        "weight": "scaled(e4m3,channel)",
        "grad_output": "e4m3",
    }
    results = []
    for accumulator in (how, None):
        with simulate(layer, Policy(**casts, accumulator=accumulator)):
            results.append(passes(layer, x))
    assert_equal(*results)


def test_attention():
    q, k, v = (normal(2, 5, 8, seed=seed) for seed in range(3))
    model = Apply(lambda *qkv: functional.scaled_dot_product_attention(*qkv, scale=0.25))
    with simulate(model, Policy(accumulator=NARROW, ops="attention")):
        y, g, _, _, dv = passes(model, q, k, v)
    p = (matmul(q, k.mT, NARROW) / 4).softmax(-1)
    assert_equal((y, dv), (matmul(p, v, NARROW), matmul(p.mT, g, NARROW)))


def test_a_tensor_core_takes_its_formats_from_the_casts():
    x, model = normal(70, 70), Apply(functional.linear, normal(40, 70, seed=1))
    with simulate(model, Policy(**FP8, accumulator=tensor_core("h100"))):
        y, g, dx, dw = passes(model, x)
    x, w, g = map(quantize, (x, model.weight, g), FP8.values())
    forward, backward = tensor_core("h100", "e4m3"), tensor_core("h100", ("e5m2", "e4m3"))
    assert_equal(
        (y, dx, dw), (matmul(x, w.T, forward), matmul(g, w, backward), matmul(g.T, x, backward))
    )


def absmax(block):
    return qfast.Scaled("e4m3", block, scale="float32", rule="absmax")


def apart(x, fmt, axis=-1):
    packed = qfast.pack(x, fmt, axis=axis)
    return qfast.decode(packed.codes(), "e4m3"), qfast.decode(packed.scales, "float32")


def test_scales_apply_after_the_sum():
    x, model, core = (
        normal(5, 70),
        Apply(functional.linear, normal(6, 70, seed=1)),
        tensor_core("h100", "e4m3"),
    )
    w, of_w = apart(model.weight, absmax("channel"), 0)
    for cast, (elements, scale) in (
        (absmax("tensor"), apart(x, absmax("tensor"))),
        (Cast("e4m3", scale=0.3), (quantize(x / 0.3, "e4m3"), torch.tensor(0.3))),
    ):
        with simulate(model, Policy(cast, absmax("channel"), accumulator=core)), torch.no_grad():
            assert_equal([model(x)], [matmul(elements, w.T, core) * (scale * of_w.T)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_block_scales_apply_at_each_promotion(compiled):
    x, model = normal(5, 70), Apply(functional.linear, normal(40, 70, seed=1))
    policy = Policy(
        absmax(32),
        absmax((32, 32)),
        grad_output=absmax(32),
        accumulator=tensor_core("h100", promote=32),
    )
    with simulate(model, policy):
        expected = passes(model, x)
        torch.compiler.reset()
        got = passes(
            torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model, x
        )
    (a, of_a), (w, of_w), total = apart(x, absmax(32)), apart(model.weight, absmax((32, 32))), 0
    for k, (left, right) in enumerate(zip(a.split(32, 1), w.split(32, 1), strict=True)):
        scales = of_a[:, k, None] * of_w[:, k].repeat_interleave(32)[:40]
        total = total + matmul(left, right.T, tensor_core("h100", "e4m3")) * scales
    assert_equal(got, [total, *expected[1:]])


def test_given_block_scales_and_tensor_scales_apply_at_each_promotion():
    x, model = normal(5, 70), Apply(functional.linear, normal(40, 70, seed=1))
    two_level, of_a = qfast.Scaled("e4m3", 32, scale="e4m3", rule="two_level"), normal(5, 3).exp()
    casts = Cast("e4m3", scale=of_a, block=32), Cast(two_level, tensor_scale=0.003)
    with simulate(model, Policy(*casts, accumulator=tensor_core("h100", promote=32))):
        got = model(x).detach()
    packed, total = qfast.pack(model.weight.detach(), two_level, tensor_scale=0.003), 0
    w = qfast.decode(packed.codes(), "e4m3")
    of_w = qfast.decode(packed.scales, "e4m3") * torch.tensor(0.003)
    for k, (left, right) in enumerate(zip(x.split(32, 1), w.split(32, 1), strict=True)):
        left = qfast.quantize(left / of_a[:, k, None], "e4m3")
        scales = of_a[:, k, None] * of_w[:, k]
        total = total + matmul(left, right.T, tensor_core("h100", "e4m3")) * scales
    assert_equal([got], [total])


@pytest.mark.parametrize(
    ("layer", "casts", "core", "cause"),
    [
        (nn.Linear(64, 2), {"input": "mxfp8"}, tensor_core("h100"), "change inside the sum"),
        (
            nn.Linear(64, 2),
            {"input": "mxfp8"},
            tensor_core("h100", promote=64),
            "change inside the sum",
        ),
        (
            nn.Conv1d(2, 2, 3),
            {"input": "scaled(e4m3,channel)"},
            tensor_core("h100"),
            "change inside the sum",
        ),
        (
            nn.Linear(64, 2),
            {"weight": Cast("e4m3", scale=torch.ones(2, 4), block=16)},
            tensor_core("h100", promote=32),
            "change inside the sum",
        ),
        (nn.Linear(64, 2), {"input": None}, tensor_core("h100"), "Give a cast to input"),
        (nn.Linear(64, 2), {}, tensor_core("a100"), "does not multiply e4m3"),
        (nn.Linear(64, 2), {}, tensor_core("h100", "float16"), "but the casts give e4m3"),
    ],
)
def test_what_a_tensor_core_cannot_do_is_refused(layer, casts, core, cause):
    with (
        simulate(layer, Policy(**FP8 | casts, accumulator=core)),
        pytest.raises(ValueError, match=cause),
    ):
        layer(normal(2, 64))
