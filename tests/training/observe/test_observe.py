import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Policy, observe, quantize, simulate
from qfast.nn import Quantizer

from ...support.helpers import assert_same_bits, normal
from ...support.models import TOKENS, LanguageModel, output_and_gradients

STOCHASTIC = Cast("e2m1", "stochastic")


def find(stats, **wanted):
    (record,) = (r for r in stats.records() if wanted.items() <= r.items())
    return record


def test_the_figures():
    layer = nn.Linear(5, 1, bias=False)
    x = torch.tensor([[0.0, 0.125, 1.25, 12.0, torch.inf]], requires_grad=True)
    with simulate(layer, Policy(input="e2m1")), observe(layer, ["e5m2"]) as stats:
        for _ in range(2):
            layer(x).backward(torch.tensor([[1e-9]]))
    used = find(stats, role="input", in_use=True)
    counts = [
        used[name] for name in ("format", "calls", "count", "zeros", "not_finite", "histogram")
    ]
    assert counts == ["e2m1", 2, 10, 2, 2, {-3: 2, 0: 2, 3: 2}]
    names = ("smallest", "largest", "underflowed", "saturated", "largest_error")
    assert [used[name] for name in names] == [0.125, 12, 0.2, 0.2, 6]
    norm = x[0, :4].norm().item()
    assert used["relative_error"] == pytest.approx(
        torch.tensor([0.125, 0.25, 6]).norm().item() / norm
    )
    assert used["rms"] == pytest.approx(norm / 2)
    assert find(stats, role="input", in_use=False)["relative_error"] == 0
    backward = find(stats, role="grad_output")
    assert (backward["direction"], backward["underflowed"]) == ("backward", 1)
    roles = {record["role"] for record in json.loads(json.dumps(stats.records()))}
    assert roles == {"input", "weight", "output", "grad_input", "grad_weight", "grad_output"}
    assert "e2m1 (in use)" in str(stats)


def test_a_candidates_blocks_follow_the_product():
    model = LanguageModel()
    with observe(model, "scaled(e2m1,4)") as stats:
        model(TOKENS)
    weight = model.mlp[0].weight
    error = (quantize(weight, "scaled(e2m1,4)", axis=0) - weight).abs().max().item()
    assert find(stats, module="mlp.0", role="weight")["largest_error"] == error
    assert {r["role"] for r in stats.records() if r["op"] == "attention"} == {
        "Q",
        "K",
        "V",
        "output",
    }


def test_a_quantizer_is_seen_before_it_rounds():
    model, x = (
        nn.Sequential(Quantizer("e2m1", "int2"), nn.ReLU(True)),
        torch.tensor([2.75], requires_grad=True),
    )
    with observe(model) as stats:
        model(x).backward(torch.tensor([0.25]))
    assert [(r["role"], r["format"], r["largest_error"]) for r in stats.records()] == [
        ("output", "e2m1", 0.25),
        ("grad_output", "int2", 0.25),
    ]


@pytest.mark.parametrize(
    "policy",
    [None, Policy(STOCHASTIC, "mxfp4", grad_output=STOCHASTIC, ops=("linear", "attention"))],
)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_no_result_changes_and_nothing_is_drawn(policy, reentrant):
    def run(observed):
        model = LanguageModel(reentrant)
        model.block.self_attn.dropout = 0.5
        if policy:
            simulate(model, policy)
        stats = observe(model, [STOCHASTIC, "nvfp4"]) if observed else None
        results = output_and_gradients(model)
        with torch.no_grad():
            results.append(model.eval()(TOKENS))
        if observed:
            stats.remove()
        return [*results, torch.get_rng_state()], stats

    (got, stats), (expected, _) = run(True), run(False)
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)
    calls = {
        (r["direction"], r["calls"]) for r in stats.records() if r["module"] == "block.linear1"
    }
    assert calls == {("forward", 2), ("backward", 1)}


def test_memory_does_not_grow_and_removal_restores_the_model():
    model, sizes = LanguageModel(), []
    with observe(model, ["e4m3"]) as stats:
        for _ in range(2):
            for _ in range(3):
                output_and_gradients(model)
            sizes.append(len(pickle.dumps(stats._recorder.statistics)))
        with pytest.raises(ValueError, match="already observed"):
            observe(model.block)
    assert sizes[1] < 1.001 * sizes[0]
    assert not any("forward" in vars(module) for module in model.modules())


def test_it_can_be_read_and_reset_while_it_runs():
    layer = nn.Linear(2, 1)
    with observe(layer, "e2m1") as stats:
        layer(torch.tensor([7.0, 0.0]))
        first = find(stats, role="input")
        layer(torch.tensor([1.0, 0.25]))
        both = find(stats, role="input")
        stats.reset()
        assert stats.records() == []
        layer(torch.tensor([3.0, 2.0]))
    figures = [
        [record[name] for name in ("calls", "smallest", "largest", "saturated", "histogram")]
        for record in (first, both, find(stats, role="input"))
    ]
    assert figures == [
        [1, 7, 7, 0.5, {2: 1}],
        [2, 0.25, 7, 0.25, {-2: 1, 0: 1, 2: 1}],
        [1, 2, 3, 0, {1: 2}],
    ]


def test_the_cast_in_use_is_judged_on_the_calls_that_used_it():
    layer = nn.Linear(1, 1)
    with observe(layer) as stats:
        layer(torch.tensor([100.0]))
        with simulate(layer, Policy("e2m1")):
            layer(torch.tensor([8.0]))
    used = find(stats, role="input", in_use=True)
    assert (used["calls"], used["saturated"], used["relative_error"]) == (2, 1, 0.25)


def test_threads_lose_no_call():
    layer = nn.Linear(4, 4)
    with observe(layer, "e4m3") as stats, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: (layer(normal(4)), stats.records()), range(40)))
    record = find(stats, role="input")
    assert (record["calls"], sum(record["histogram"].values())) == (40, 160)


def test_a_simulation_may_end_first():
    layer = nn.Linear(4, 4)
    simulation, stats = simulate(layer, Policy(weight="int2")), observe(layer)
    simulation.remove()
    assert_same_bits(layer(normal(4)), nn.functional.linear(normal(4), layer.weight, layer.bias))
    stats.remove()
    assert stats.records()
    assert "forward" not in vars(layer)


def test_the_plot(tmp_path):
    pytest.importorskip("matplotlib")
    model = LanguageModel()
    with qfast.observe(model, ["e4m3", "mxfp4"]) as stats:
        output_and_gradients(model)
    figure = stats.plot(tmp_path / "plot.png", modules="head", roles="*weight")
    assert [axes.get_title() for axes in figure.axes] == ["head: weight", "head: grad_weight"]
    assert figure.axes[0].lines[0].get_xdata()[0] == -9
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="choose 0 tensors"):
        stats.plot(modules="nothing")


@pytest.mark.parametrize(("name", "shown"), [(r"$\bad$", r"$\bad$"), ("\x1b[2J", r"\x1b[2J")])
def test_a_modules_name_stays_text_in_the_plot(name, shown, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    layers = nn.ModuleDict({name: nn.Linear(2, 2)})
    with observe(layers, "e4m3") as stats:
        layers[name](normal(2))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        stats.plot(tmp_path / "plot.svg", roles="input")
    assert f"{shown}: input" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()
