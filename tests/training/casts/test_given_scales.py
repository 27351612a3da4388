"""Casts with `block=`, `tensor_scale=` and the rules that have a zero point or a search."""

import copy
import math
import pickle
import warnings

import pytest
import torch

import qfast
from qfast import Cast, Policy, Scaled, simulate
from qfast._training.casts.clipping import clipped
from qfast.nn import Quantizer
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal, reference

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore::FutureWarning"
)

X = normal(4, 32)
SCALES = torch.tensor([[0.1, 0.4], [0.2, 0.3], [1.0, 0.05], [0.25, 0.5]])
BLOCKS = Cast("int4", scale=SCALES, block=16)
TWO_LEVEL = Cast("nvfp4", tensor_scale=torch.tensor(2.0**-11))
MINMAX = Scaled("uint4", 8, scale="float16", rule="minmax")


def by_blocks(x):
    scales = SCALES.repeat_interleave(16, 1)
    return ((x / scales).round().clamp(-8, 7) + 0.0) * scales


def by_two_levels(x):
    return reference(x, "nvfp4", tensor_scale=2.0**-11)


@pytest.mark.parametrize(("cast", "expected"), [(BLOCKS, by_blocks), (TWO_LEVEL, by_two_levels)])
def test_they_round_forward_and_backward(cast, expected):
    quantizer, x = Quantizer(cast, copy.deepcopy(cast)), X.clone().requires_grad_()
    for module in (quantizer, torch.jit.trace(quantizer, x)):
        y = module(x)
        assert_same_bits(y, expected(X))
        assert_same_bits(torch.autograd.grad(y, x, X * 2)[0], expected(X * 2))
    assert len(quantizer.state_dict()) == 2


def test_they_compare_print_and_read_old_pickles():
    assert Cast("int4", scale=SCALES, block=17) != BLOCKS == pickle.loads(pickle.dumps(BLOCKS))
    assert Cast("nvfp4", tensor_scale=2.0**-11) == TWO_LEVEL != Cast("nvfp4", tensor_scale=1)
    assert repr(Cast("nvfp4", tensor_scale=0.5)) == "Cast('nvfp4', tensor_scale=0.5)"
    old = Cast("nvfp4")
    del vars(old)["block"], vars(old)["tensor_scale"]
    assert old == Cast("nvfp4")
    assert_same_bits(old(X), reference(X, "nvfp4"))


@pytest.mark.parametrize(
    ("fmt", "options", "message"),
    [
        ("int4", {"block": 4}, "needs scale="),
        ("int4", {"scale": 1, "block": 0}, "block"),
        ("mxfp4", {"tensor_scale": 1}, "no tensor scale"),
        ("nvfp4", {"tensor_scale": -1}, "positive"),
        ("nvfp4", {"tensor_scale": torch.ones(2)}, "one number"),
    ],
)
def test_bad_ones_are_refused_at_once(fmt, options, message):
    with pytest.raises(ValueError, match=message):
        Cast(fmt, **options)


def test_repeated_calls_and_cached_weights_follow_a_tensor_scale():
    torch.manual_seed(0)
    model, t = torch.nn.Sequential(torch.nn.Linear(32, 4, bias=False)), torch.tensor(1.0)
    simulate(model, Policy(*[Cast("nvfp4", tensor_scale=t)] * 2), cache_weights=True)
    for value in (0.01, 0.01, 0.01, 1e-4):
        t.fill_(value)
        x, w = (qfast.quantize(each, "nvfp4", tensor_scale=value) for each in (X, model[0].weight))
        with torch.no_grad():
            assert_same_bits(model(X), x @ w.T)


def test_what_is_clipped():
    steps = (X / SCALES.repeat_interleave(16, 1)).round()
    assert torch.equal(clipped(BLOCKS, X), (steps > 7) | (steps < -8))
    # No block reaches further than 6 times the largest block scale times the tensor scale.
    beyond = X.abs() > 6 * 448 * 2.0**-11
    assert clipped(TWO_LEVEL, X)[beyond].all()
    assert beyond.any()
    # The scale is 1 and the zero point 4, so the range is from -4 to 11. Adding the zero point
    # loses a tiny value, which is not clipping.
    x = torch.tensor([-4.25, 10.75, 1e-9, -1e-9, 0, 3, -4, 10])
    assert clipped(Cast(MINMAX), x).tolist() == [True] + [False] * 7
    symmetric = Cast(Scaled("int4", 4, scale="float32", rule="symmetric"))
    assert clipped(symmetric, torch.tensor([7.5, -7.5, 7, 0])).tolist() == [True] + [False] * 3


@pytest.mark.parametrize(
    ("cast", "size"),
    [(BLOCKS, 9.0), (TWO_LEVEL, 2.0), (Cast(MINMAX), 1e6), (Cast("nvfp4_4over6"), math.inf)],
)
def test_a_dynamic_loss_scale_sees_them_overflow(cast, size):
    for factor, is_taken in ((0.01, True), (size, False)):
        x = torch.nn.Parameter(torch.zeros(4, 32))
        optimizer = QuantizedOptimizer(torch.optim.SGD([x], 1), loss_scale=DynamicScale(1))
        optimizer.scale(Quantizer(None, cast)(x).sum() * factor * 9**is_taken).backward()
        optimizer.step()
        assert bool(x.any()) == is_taken


def test_minmax_weights_may_be_negative():
    with warnings.catch_warnings(action="error"):
        Policy(weight=MINMAX)
        Policy(weight=Cast("int4", scale=SCALES, block=2, axis=0))
    with pytest.warns(UserWarning, match="no negative values"):
        Policy(weight=Scaled("uint4", 8, scale="float16", rule="absmax"))


def test_observe_counts_with_the_new_rules():
    model = torch.nn.Sequential(Quantizer(MINMAX))
    with qfast.observe(model, [TWO_LEVEL, "nvfp4_4over6"]) as observation:
        model(X)
        effects = observation._recorder.read()["0", "quantizer", "output"].effects
    expected = reference(X, MINMAX), by_two_levels(X), reference(X, "nvfp4_4over6")
    for effect, y in zip(effects, expected, strict=True):
        assert effect.error_norm == pytest.approx((X - torch.as_tensor(y)).norm().item())
