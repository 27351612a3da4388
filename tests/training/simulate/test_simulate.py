"""A simulated model in PyTorch's world, and what the simulation says about it."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Policy, quantize, simulate

from ...support.helpers import assert_same_bits, normal
from ...support.models import TOKENS, Conv1D, LanguageModel, loss_of, output_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

PRODUCTS = ("linear", "conv", "attention", "matmul")
POLICY = Policy("scaled(e2m1,4)", "scaled(e2m1,channel)", grad_output="mxfp8", ops=PRODUCTS)


def assert_all_same(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)


def simulated(**options):
    model = LanguageModel(**options)
    simulate(model, POLICY)
    return model


def test_the_model_is_untouched_and_removal_restores_it():
    model = LanguageModel()
    before, state = output_and_gradients(model), copy.deepcopy(model.state_dict())
    attributes, signature = (
        [dict(vars(m)) for m in model.modules()],
        inspect.signature(model.forward),
    )
    with simulate(model, POLICY) as simulation:
        during = output_and_gradients(model)
        assert list(model.state_dict()) == list(state)
        assert_all_same(model.state_dict().values(), state.values())
        assert model.head.weight is model.embed.weight
        assert inspect.signature(model.forward) == signature
    assert not any(map(torch.equal, during[:3], before))
    assert all(gradient.any() for gradient in during)
    assert [dict(vars(module)) for module in model.modules()] == attributes
    assert_all_same(output_and_gradients(model), before)
    simulation.remove()
    assert simulation.coverage().covered


def test_an_interrupt_leaves_nothing_behind():
    class Interrupted(nn.Linear):
        def forward(self, x):
            raise KeyboardInterrupt

    model = nn.Sequential(Interrupted(4, 4))
    with simulate(model, Policy(input="int2", ops=PRODUCTS)):
        with pytest.raises(KeyboardInterrupt):
            model(normal(4))
        assert torch.tensor([0.25]) @ torch.tensor([0.25]) == 0.0625


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_simulated_and_independent(clone):
    model = simulated()
    expected, twin = output_and_gradients(model), clone(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    qfast.remove_simulation(model)
    assert_all_same(output_and_gradients(twin), expected)
    qfast.remove_simulation(twin)
    assert_all_same(output_and_gradients(twin), output_and_gradients(LanguageModel()))


def test_a_data_parallel_replica_uses_its_own_weights():
    layer = nn.Linear(1, 1, bias=False)
    with simulate(layer, Policy(weight="int4")):
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.tensor([[2.6]]), None
        assert replica(torch.ones(1)) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_fast_paths_of_eval_round_too(mode):
    model = simulated()
    expected = model(TOKENS)
    with mode():
        assert_same_bits(model.eval()(TOKENS), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    policy = Policy(Cast("e2m1", "stochastic"), "mxfp4", grad_output="mxfp8", ops=PRODUCTS)
    results = []
    for model in (LanguageModel(), LanguageModel(reentrant)):
        simulate(model, policy)
        # A recomputation restores the generator, so the backward pass draws as it would have.
        torch.manual_seed(1)
        results.append(output_and_gradients(model) if not reentrant else [model(TOKENS)])
    assert_all_same(*results)
    assert_all_same(
        output_and_gradients(simulated(reentrant=reentrant)), output_and_gradients(simulated())
    )


def test_autocast_takes_the_rounded_operands():
    layer, x = nn.Linear(8, 4, bias=False), normal(3, 8).requires_grad_()
    with simulate(layer, Policy("e2m1", "e4m3", grad_output="e2m1")), torch.autocast("cpu"):
        y = layer(x)
    y.backward(normal(3, 4).bfloat16())
    x_, w, g = (
        t.bfloat16()
        for t in map(quantize, (x, layer.weight, normal(3, 4).bfloat16()), ("e2m1", "e4m3", "e2m1"))
    )
    assert_all_same((y, x.grad, layer.weight.grad), (x_ @ w.T, g @ w, g.T @ x_))
    with torch.autocast("cpu"):
        assert all(t.isfinite().all() for t in output_and_gradients(simulated()))


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.slowest
def test_the_compiler_keeps_every_rounding(reentrant):
    torch.compiler.reset()
    model = LanguageModel(reentrant)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with simulate(model, POLICY) as simulation:
        got = output_and_gradients(model, compiled)
        traced = simulation.coverage()
        assert_all_same(got, output_and_gradients(model))
        assert traced == simulation.coverage()


@pytest.mark.slow
def test_the_compiler_notices_a_simulation_come_and_go():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(inplace=True)), normal(2, 4, 3)
    compiled = torch.compile(model, backend="aot_eager")
    plain = compiled(x)
    for target in (model, compiled):
        with simulate(target, POLICY):
            assert_same_bits(compiled(x), model(x))
            assert not torch.equal(compiled(x), plain)
        assert_same_bits(compiled(x), plain)


def test_torch_func_export_and_double_backward():
    model = simulated()
    y, *expected = output_and_gradients(model)
    parameters = dict(model.named_parameters())
    got = torch.func.grad(lambda p: loss_of(torch.func.functional_call(model, p, TOKENS)))(
        parameters
    )
    assert_all_same(got.values(), expected)
    assert_same_bits(torch.export.export(model, (TOKENS,)).module()(TOKENS), y)
    (first,) = torch.autograd.grad(loss_of(model(TOKENS)), model.mixer, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), model.mlp[0].weight)[0].any()


def test_channels_last_is_kept():
    layer = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    with simulate(layer, POLICY):
        y = layer(normal(2, 8, 5, 5).contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_coverage_gives_roles_axes_and_reasons():
    model = LanguageModel()
    policy = Policy(input="mxfp8", weight="mxfp4")
    with simulate(
        model, {"block": policy, "mlp.*": policy, "*.out_proj": None, "head": None}
    ) as sim:
        assert "no known operator has run" in str(sim.coverage())
        model(TOKENS)
    coverage = sim.coverage()
    weights = {
        (entry.module, entry.product): (entry.cast, entry.axis)
        for entry in coverage.covered
        if entry.operand == "weight"
    }
    assert weights == {
        (module, product): (Cast("mxfp4"), (axis if module != "mlp.0" else 1 - axis,))
        for module in ("block.self_attn", "block.linear1", "block.linear2", "mlp.0")
        for product, axis in (("forward", 1), ("input gradient", 0))
    }
    reasons = {(entry.module, entry.op): entry.reason for entry in coverage.left_out}
    assert "no pattern" in reasons["", "linear"]
    assert "None" in reasons["head", "linear"] == reasons["block.self_attn.out_proj", "linear"]
    assert "do not include 'attention'" in reasons["block.self_attn", "attention"]
    assert all(word in str(coverage) for word in ("mxfp4", "nearest_even", "Left out"))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_is_opened_up(need_weights):
    layer, x, memory = nn.MultiheadAttention(8, 2, kdim=6, vdim=6), normal(4, 2, 8), normal(5, 2, 6)
    with simulate(layer, POLICY, strict=True) as simulation:
        layer(x, memory, memory, need_weights=need_weights)
    seen = {(entry.module, entry.op) for entry in simulation.coverage().covered}
    assert seen == {("", "linear"), ("", "attention"), ("out_proj", "linear")}


def test_a_parametrized_weight_is_a_weight():
    layer = nn.utils.parametrizations.weight_norm(Conv1D(4, 4))
    with simulate(layer, Policy(weight="int2", bias="int2")):
        assert torch.equal(layer(torch.eye(4)), layer(torch.eye(4)).round())


@pytest.mark.parametrize(
    ("model", "policies", "cause"),
    [
        (LanguageModel(), Policy(weight="e4m3"), "block.self_attn .* do not include 'attention'"),
        (LanguageModel(), {"block": POLICY}, "the model .* no pattern"),
        (nn.Sequential(nn.Embedding(11, 4), nn.LSTM(4, 4)), POLICY, "lstm in 1 .* cannot see"),
    ],
)
def test_strict_refuses_an_uncovered_product(model, policies, cause):
    with simulate(model, policies, strict=True), pytest.raises(ValueError, match=cause):
        model(TOKENS)
    with simulate(model, {"*": None}, strict=True):
        model(TOKENS)


def test_torchscript_is_named_as_out_of_sight():
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="0 is TorchScript"):
        simulate(model, POLICY, strict=True)
    with simulate(model, POLICY) as simulation:
        assert "TorchScript" in str(simulation.coverage())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: simulate(m, {"*": POLICY, "haed": None}), "'haed' matches no module.* 'head'"),
        (lambda m: simulate(m, {"*": "e4m3"}), "a Policy or None"),
        (lambda m: simulate(m, "e4m3"), "give a Policy"),
        (lambda m: simulate(m.forward, POLICY), "torch.nn.Module"),
        (lambda m: Policy(weight="e6m9"), "weight: unknown format"),
        (lambda m: Policy(ops=["linears"]), "linears"),
        (lambda m: Policy(hadamard=12), "power of two"),
        (lambda m: Policy(input=Cast("int8", scale=m.mixer)), "cannot learn a scale"),
    ],
)
def test_bad_input_leaves_the_model_alone(call, cause):
    model = LanguageModel()
    with pytest.raises((ValueError, TypeError), match=cause):
        call(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_second_simulation_is_refused():
    with pytest.raises(ValueError, match="already simulated"):
        simulate(simulated().block, POLICY)


def test_weights_rounded_once_give_the_simulated_results():
    model, policies = LanguageModel(), {"*": Policy(weight="scaled(e2m1,4)"), "head": None}
    model.requires_grad_(False)  # torch orders some sums by whether a weight needs a gradient
    with simulate(model, policies):
        expected = model(TOKENS)
    names = qfast.round_weights(model, policies, TOKENS)
    assert {"mixer", "mlp.0.weight", "block.self_attn.in_proj_weight"} < set(names)
    assert model.training
    assert_same_bits(model(TOKENS), expected)


@pytest.mark.parametrize(
    ("model", "x", "cause"),
    [
        (LanguageModel(), TOKENS, "embed .* and head .* share a weight"),
        (
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            normal(4),
            "computed on each call",
        ),
        (nn.LayerNorm(4), normal(4), "no product"),
    ],
)
def test_weights_that_cannot_be_rounded_once_are_left_alone(model, x, cause):
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause):
        qfast.round_weights(model, Policy(weight="e2m1"), x)
    assert_all_same(model.state_dict().values(), state.values())
