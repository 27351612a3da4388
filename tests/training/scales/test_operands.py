"""Each operand of each product has its own state."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Cast, Delayed, Policy, Static, simulate

from ...support.helpers import assert_same_bits, normal
from .by_hand import Runs, at_amax, layer, scale_of

INT8 = Cast("int8", scale=Static())
X = normal(6, 16)


def q(x, *seen):
    return at_amax(x, "int8", *seen)


def scales(sim):
    """By module, product and operand."""
    state = sim.state_dict()
    return {name.rsplit("/", 2)[0]: x.float() for name, x in state.items() if name != "version"}


def test_several_products_in_one_module():
    def forward(m, x):
        return x @ m.a, (x * 50) @ m.b, (x / 9) @ m.a, x @ (x.T * 3), (x * 7) @ x.T

    model = Runs(forward, a=normal(16, 4, seed=1), b=normal(16, 4, seed=2) / 30)
    sim = simulate(model, Policy(INT8, INT8, ops=("linear", "matmul")))
    sim.calibrate([X])
    pairs = [(X, model.a), (X * 50, model.b), (X / 9, model.a), (X, X.T * 3), (X * 7, X.T)]
    for got, (a, b) in zip(model(X), pairs, strict=True):
        assert_same_bits(got, q(a) @ q(b))
    assert len(scales(sim)) == 10


def test_a_module_that_is_called_twice_has_one_state_and_a_tied_one_its_own():
    model = Runs(lambda m, x: (m.a(x), m.a(x * 5), m.b(x / 5)), a=layer(), b=layer(1))
    model.b.weight = model.a.weight
    simulate(model, Policy(INT8)).calibrate([X])
    for got, x in zip(model(X), (q(X, X * 5), q(X * 5), q(X / 5)), strict=True):
        assert_same_bits(got, x @ model.a.weight.T)


@pytest.mark.parametrize("by_role", [False, True])
def test_attention(by_role):
    query, key, value = (normal(1, 2, 5, 4, seed=i) * size for i, size in enumerate((1, 3, 0.1)))
    model = Runs(lambda _, *qkv: functional.scaled_dot_product_attention(*qkv))
    roles = dict.fromkeys(("query", "key", "probabilities", "value"), INT8)
    policy = Policy(**roles) if by_role else Policy(INT8, ops="attention")
    simulate(model, policy).calibrate([(query, key, value)])
    seen = (query @ key.mT / 2).softmax(-1)
    expected = q((q(query) @ q(key).mT / 2).softmax(-1), seen) @ q(value)
    assert_same_bits(model(query, key, value), expected)


def test_a_kv_cache():
    query, key, value = (normal(1, 2, 5, 4, seed=i) * size for i, size in enumerate((1, 3, 0.1)))
    model = Runs(lambda _, *qkv: functional.scaled_dot_product_attention(*qkv))
    simulate(model, Policy(key=INT8, value=INT8)).calibrate([(query, key * 2, value)])
    expected = (query @ q(key, key * 2).mT / 2).softmax(-1) @ q(value)
    assert_same_bits(model(query, key, value), expected)


def test_multi_head_attention_with_and_without_its_weights():
    model, x = nn.MultiheadAttention(16, 2), X[:, None]
    sim = simulate(model, Policy(INT8, INT8, ops=("linear", "attention")))
    sim.calibrate([{"query": x, "key": x * 2, "value": x * 4, "need_weights": False}])
    found, parts = scales(sim), model.in_proj_weight.chunk(3)
    for i, name in enumerate(["in_proj_weight", "in_proj_weight+256", "in_proj_weight+512"]):
        assert found[f"/{name}/input"] == scale_of("int8", x * 2**i)
        assert found[f"/{name}/weight"] == scale_of("int8", parts[i])
    assert found["out_proj/weight/weight"] == scale_of("int8", model.out_proj.weight)
    assert len(found) == 12


EXPERTS = normal(3, 16, 16, seed=4) * torch.tensor([1, 0.1, 10])[:, None, None]


@pytest.mark.parametrize(
    "pick",
    [
        lambda w, e: w[e],
        lambda w, e: w[torch.tensor(e)],
        lambda w, e: w[e].double().float(),
        lambda w, e: w.clone()[e],
    ],
)
def test_an_expert_keeps_its_state_whichever_others_run(pick):
    model = Runs(lambda m, x, chosen: [(x * 3**e) @ pick(m.w, e) for e in chosen], w=EXPERTS)
    simulate(model, Policy(INT8, INT8)).calibrate([(X, [2]), (X, [1, 2])])
    for e in (1, 2):
        assert_same_bits(model(X, [e])[0], q(X * 3**e) @ q(EXPERTS[e]))
    with pytest.raises(RuntimeError, match="of the product 'w' in the model"):
        model(X, [0])


def test_stacked_and_grouped_experts():
    x = X.view(3, 2, 16) * torch.tensor([1, 20, 0.3])[:, None, None]
    expected = torch.stack([q(x[e]) @ q(EXPERTS[e]) for e in range(3)])
    ends = torch.tensor([2, 4, 6], dtype=torch.int32)
    for product in (torch.bmm, lambda x, w: functional.grouped_mm(x.flatten(0, 1), w, offs=ends)):
        model = Runs(lambda m, x, product=product: product(x, m.w), w=EXPERTS)
        simulate(model, Policy(INT8, INT8)).calibrate([x])
        assert_same_bits(model(x).view(3, 2, 16), expected)


def test_experts_that_are_gathered_for_each_token_are_refused():
    model = Runs(lambda m, x: torch.bmm(x[:, None], m.w[x[:, :3].argmax(-1)]), w=EXPERTS)
    with pytest.raises(ValueError, match="cannot follow each expert"):
        simulate(model, Policy(INT8)).calibrate([X])


def test_the_steps_of_a_recurrent_layer_share_their_state():
    model = nn.LSTM(16, 4)
    sim = simulate(model, Policy(INT8, ops="recurrent"))
    sim.calibrate([X[:3]])
    assert list(scales(sim)) == ["/weight_hh_l0/input", "/weight_ih_l0/input"]
    assert scales(sim)["/weight_ih_l0/input"] == scale_of("int8", X[:3])
    assert model(X)[0].shape == (6, 4)


def test_convolutions_and_results_of_other_operators():
    torch.manual_seed(0)
    conv, x = nn.Conv1d(6, 2, 3), X[None]
    model = Runs(lambda m, x: (m.conv(x), x.tanh(), (x * 9).relu()), conv=conv)
    policies = {"*": Policy(output=INT8, ops="activation"), "conv": Policy(INT8, INT8)}
    simulate(model, policies).calibrate([x])
    expected = functional.conv1d(q(x), q(conv.weight), conv.bias), q(x.tanh()), q((x * 9).relu())
    for got, each in zip(model(x), expected, strict=True):
        assert_same_bits(got, each)


def test_a_rotated_pass_has_the_scales_of_the_rotated_values():
    """With one step of history, and no change, a delayed scale is the tensor's own."""
    results, x, g = [], normal(8, 16).requires_grad_(), normal(8, 8, seed=1)
    own = qfast.Scaled("int8", "tensor", scale="float32", rule="absmax")
    for cast in (own, INT8, Cast("int8", scale=Delayed(1))):
        model = layer()
        sim = simulate(model, Policy(cast, cast, grad_output=cast, rotation=8))
        if cast is not own:
            sim.calibrate([x], lambda model, x: (model(x) * g).sum())
        y = model(x)
        results.append((y, *torch.autograd.grad(y, (x, model.weight), g)))
    for other in results[1:]:
        for got, expected in zip(other, results[0], strict=True):
            torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)


def test_a_tensor_core_takes_the_elements_and_their_scales():
    model, core = layer(), qfast.tensor_core("h100")
    fixed = [Cast("e4m3", scale=scale_of("e4m3", x)) for x in (X, model.weight)]
    with simulate(model, Policy(*fixed, accumulator=core)):
        expected = model(X)
    for kind in (Static(), Delayed()):
        with simulate(model, Policy(*[Cast("e4m3", scale=kind)] * 2, accumulator=core)) as sim:
            sim.calibrate([X])
            assert_same_bits(model(X), expected)


def test_observe_measures_the_scale_in_use_and_changes_no_state():
    states = []
    for observes in (False, True):
        model, cast = layer(), Cast("int8", scale=Delayed(1))
        sim = simulate(model, Policy(cast, output=cast, grad_output=cast))
        observation = qfast.observe(model) if observes else None
        for size in (1, 2, 1):
            model(X * size).sum().backward()
        states.append(str(sim.state_dict()))
    (effect,) = observation._recorder.read()["", "linear", "input"].effects
    observation.remove()
    steps = 2 * X / scale_of("int8", X)
    assert effect.saturated == ((steps.round() > 127) | (steps.round() < -128)).sum() > 0
    assert states[0] == states[1]
    assert math.isfinite(effect.error_norm)
