"""`search`, against brute force on tiny models."""

import copy
import itertools
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Cast, Policy, Static, bits_per_weight, search
from qfast._training.search import knapsack

from ...support.models import TOKENS, LanguageModel, loss_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FP4, FP6, FP8 = (Policy(weight=fmt) for fmt in ("mxfp4", "mxfp6_e2m3", "mxint8"))


class Branches(nn.Module):
    """A sum of layers, which matter as much as their gains."""

    def __init__(self, gains=(1, 4, 0.25, 2), sizes=(32, 32, 32, 32)):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.gains = nn.ModuleList(nn.Linear(n, 32) for n in sizes), gains

    def forward(self, x):
        pairs = zip(self.gains, self.layers, strict=True)
        return sum(gain * layer(x[:, : layer.in_features]) for gain, layer in pairs)


@torch.no_grad()
def examples(model, noise=1.0, shape=(256, 96), dtype=torch.float32):
    """Targets on both sides of the model's own results, so that it is at its loss's minimum."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(shape, generator=generator).to(dtype)
    y = model(x)
    off = noise * torch.randn(y.shape, generator=generator).to(dtype)
    return [(x, y + off), (x, y - off)]


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


@torch.no_grad()
def loss_under(model, policies, batches):
    with qfast.simulate(model, policies):
        return sum(squared_error(model, batch).item() for batch in batches)


@pytest.mark.parametrize("limit", [None, 1])
def test_the_knapsack_against_every_choice(monkeypatch, limit):
    generator = np.random.default_rng(0)
    if limit:
        monkeypatch.setattr(knapsack, "_MOST_STATES", limit)
    for _ in range(8):
        count = 11 if limit else 6
        costs, harms = generator.integers(1, 10**6, (count, 3)), generator.random((count, 3))
        harms = 1e-9 * (harms / 20 + 1 - costs / 10**6)
        totals = [x[0] for x in (costs, harms)]
        for i in range(1, count):
            totals = [np.add.outer(totals[0], costs[i]), np.add.outer(totals[1], harms[i])]
        budget = int(generator.integers(totals[0].min(), totals[0].max()))
        chosen, best = knapsack.best_choice(costs, harms, budget), totals[1][totals[0] <= budget]
        assert totals[0][*chosen] <= budget
        assert totals[1][*chosen] <= best.min() * (1.1 if limit else 1 + 1e-12)


@pytest.mark.parametrize("noise", [1.0, 0.0], ids=["targets", "a teacher"])
@pytest.mark.parametrize("kind", ["branches", "chain"])
def test_it_finds_what_brute_force_does(kind, noise):
    model = Branches(sizes=(32, 96, 32, 64))
    if kind == "chain":
        layers = [nn.Linear(96, 32), nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 32)]
        model = nn.Sequential(*layers[:2], nn.ReLU(inplace=True), *layers[2:])
        layers[1].weight.data[:, 0] *= 8
    batches, candidates = examples(model, noise), [FP4, FP6, FP8]
    names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    every = [dict(zip(names, x, strict=True)) for x in itertools.product(candidates, repeat=4)]
    exact = loss_under(model, {"*": None}, batches)
    results = [(bits_per_weight(model, x), loss_under(model, x, batches) - exact) for x in every]
    for bits in (4.25, 5, 5.5, 6.5, 7.5):
        found = search(model, candidates, batches, squared_error, bits=bits)
        used, harm = results[every.index(found)]
        assert used <= bits
        assert harm <= 1.05 * min(each for size, each in results if size <= bits)


def test_the_sensitivity_is_the_sum_of_squared_changes_and_is_printed(capsys):
    model = Branches()
    batches = examples(model)[:1]
    found = search(model, [FP4, FP6], iter(batches), squared_error, bits=4.75, keep="layers.2")
    assert found == {"layers.0": FP4, "layers.1": FP4, "layers.2": None, "layers.3": FP4}
    (x, y), weight = batches[0], model.layers[1].weight.detach()
    gradient = 4 * 2 * (model(x).detach() - y) / y.numel()
    changes = gradient * (x[:, :32] @ (qfast.quantize(weight, "mxfp4") - weight).T)
    out, err = capsys.readouterr()
    (row,) = [line.split() for line in out.splitlines() if line.startswith("layers.1")]
    assert row[1:4] == ["1,024", "mxfp4", "4.25"]
    assert float(row[4]) == pytest.approx(changes.sum(1).square().sum().item(), rel=0.01)
    assert "search: 2/2 batches" in err


@pytest.mark.parametrize("count", [2, 12])
def test_its_cost_does_not_grow_with_the_layers(count):
    model, calls = Branches([1] * count, [32] * count), []
    batches = examples(model) * 2
    model.register_forward_pre_hook(lambda *_: calls.append(0))
    search(model, [FP4, FP6, None], batches, squared_error, bits=5)
    assert len(calls) == 2 * (len(batches) + 1)


@pytest.mark.parametrize("through_memory", [False, True])
def test_tied_weights_share_a_choice_and_count_once(through_memory):
    model = Branches()
    if through_memory:
        model.layers[2].weight.data = model.layers[1].weight.data
    else:
        model.layers[2].weight = model.layers[1].weight
    options = (model, [FP4, FP6], examples(model), squared_error)
    assert list(search(*options, bits=4.92).values()) == [FP4, FP6, FP6, FP4]
    assert list(search(*options, bits=5.25, keep=["*.2"]).values()) == [FP4, None, None, FP6]


def test_the_least_budget_is_named_early_and_then_met():
    model, calls = Branches(sizes=(32, 96, 40, 64)), []
    options = (model, [FP6, Policy(weight="nvfp4")], examples(model) * 4, squared_error)
    model.register_forward_pre_hook(lambda *_: calls.append(0))
    with pytest.raises(ValueError, match="no choice meets") as error:
        search(*options, bits=4.5)
    assert len(calls) == 2
    least = float(re.search(r"can meet is ([\d.]+\d)", str(error.value))[1])
    used = bits_per_weight(model, search(*options, bits=least))
    assert least - 1e-4 < used <= least
    assert bits_per_weight(model, search(*options, bits=used)) == used
    with pytest.raises(ValueError, match="no choice meets"):
        search(*options, bits=np.nextafter(used, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_none_takes_the_bits_of_the_dtype_in_a_frozen_model(dtype):
    model = Branches().to(dtype).requires_grad_(False)
    options = (model, [None, FP4], examples(model, dtype=dtype), squared_error)
    bits = (3 * 4.25 + 8 * dtype.itemsize) / 4
    with torch.no_grad():
        assert list(search(*options, bits=bits).values()) == [FP4, None, FP4, FP4]
    assert list(search(*options, bits=bits - 0.01).values()) == [FP4] * 4


@pytest.mark.parametrize(
    "coarse",
    [
        Policy("mxfp4", "mxint8"),
        Policy(Cast("int4", scale=Static()), "mxint8", grad_output=Cast("e5m2", scale=Static())),
        Policy(weight="mxint8", output=Cast("int4", scale=Static())),
        Policy("mxfp4", "mxint8", rotation=32),
        Policy(weight="mxint8", accumulator=qfast.Accumulator("e5m2")),
    ],
    ids=["input", "static input", "output", "rotation", "accumulator"],
)
def test_all_that_the_forward_pass_rounds_counts(coarse):
    """By their weights alone, the cheaper candidate is also the better one."""
    model, fine = Branches().requires_grad_(False), Policy(weight="float(5,3)")
    found = search(model, [coarse, fine], examples(model), squared_error, bits=8.5)
    assert list(found.values()) == [coarse, fine, coarse, coarse]


def test_static_weights_against_a_teacher():
    model = Branches()
    low, high = (Policy(weight=Cast(fmt, scale=Static())) for fmt in ("int4", "int8"))
    found = search(model, [low, high], examples(model, 0), squared_error, bits=5.1)
    assert list(found.values()) == [low, high, low, low]


def test_convolutions_and_odd_names():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1))
    model.add_module("last[0]", nn.ConvTranspose2d(32, 32, 1))
    model[2].weight.data[0] *= 12
    model[1].weight.data[0] /= 12
    batches = examples(model, shape=(4, 32, 5, 5))
    found = search(model, [FP4, FP6], batches, squared_error, bits=5)
    assert found == {"0": FP4, "1": FP4, "last[[]0]": FP6}
    assert len(qfast.round_weights(model, found, batches[0][0])) == 3


def test_a_computed_weight_is_chosen_for_in_its_layer():
    model = Branches()
    nn.utils.parametrizations.spectral_norm(model.layers[1]).eval()
    found = search(model, [FP4, FP6], examples(model), squared_error, bits=4.75)
    assert found == {f"layers.{i}": FP6 if i == 1 else FP4 for i in range(4)}


def test_the_result_passes_a_strict_simulation():
    model = LanguageModel(reentrant=False)
    candidates = [Policy("e4m3", fmt, skip="attention") for fmt in ("mxfp4", "mxint8")]
    found = search(model, candidates, [TOKENS], lambda m, x: loss_of(m(x)), 7, keep=("embed",))
    assert found["head"] is found["embed"] is None
    assert bits_per_weight(model, found, TOKENS) <= 7
    with qfast.simulate(model, found, strict=True) as simulation:
        model(TOKENS)
    assert simulation.coverage().unrounded == ()


@pytest.mark.parametrize(
    ("name", "form"),
    [("gpt2", None), ("mixtral", "eager"), ("gpt-oss", "batched_mm"), ("qwen3-moe", "grouped_mm")],
)
@pytest.mark.slow
def test_models_from_transformers(name, form):
    from ...support.transformers_models import tiny

    model, batch = tiny(name, form)
    candidates = [Policy(weight="nvfp4", skip=("attention", "matmul")), FP8]
    found = search(model, candidates, [batch], lambda m, x: m(**x).loss, 6.5, keep=("lm_head",))
    assert set(found.values()) == {*candidates, None}
    assert 5 < bits_per_weight(model, found, batch) <= 6.5
    everywhere = qfast.round_weights(copy.deepcopy(model), {"*": FP8, "lm_head": None}, **batch)
    assert qfast.round_weights(model, found, **batch) == everywhere


def test_a_layer_with_no_gradient_or_no_finite_result_is_reported():
    model = Branches()
    model.layers.append(nn.Linear(32, 32))
    model.forward = lambda x: model.layers[0](x[:, :32]) + model.layers[1](x[:, :32]).detach()
    with pytest.warns(UserWarning, match=r"no gradient.*: layers\.1, layers\.2, .*layers\.4"):
        found = search(model, [FP6, FP4], examples(model), squared_error, bits=8)
    assert list(found.values()) == [FP6, FP4, FP4, FP4, FP4]
    model, narrow = Branches(), Policy(weight="e5m2")
    model.layers[2].weight.data[0, 0] = 1e5
    options = (model, [narrow, Policy(weight="bfloat16")], examples(model), squared_error)
    assert search(*options, bits=10)["layers.2"] != narrow
    with pytest.warns(UserWarning, match=r"not finite.*: layers\.2"):
        search(*options, bits=8)


@pytest.mark.parametrize("interrupted", [None, 1, 3, 5, 8])
def test_the_model_is_left_as_it_was(interrupted):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 8))
    batches, calls = examples(model), itertools.count(1)
    squared_error(model, batches[0]).backward()
    model[0].requires_grad_(False).eval()

    def state():
        tensors = [*model.state_dict().values(), *[p.grad for p in model.parameters()]]
        flags = [p.requires_grad for p in model.parameters()]
        modules = [(m.training, sorted(vars(m)), type(m)) for m in model.modules()]
        return [x.tolist() for x in tensors], flags, modules

    def loss(model, batch):
        value = squared_error(model, batch)
        model[1].num_batches_tracked += 1
        if next(calls) == interrupted:
            raise KeyboardInterrupt
        return value

    before, candidates = state(), [Policy(Cast("int8", scale=Static()), "mxfp4"), FP6]
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            search(model, candidates, batches, loss, bits=5)
    else:
        search(model, candidates, batches, loss, bits=5)
    assert state() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"candidates": ["mxfp4"]}, r"Policy\(weight="),
        ({"candidates": FP4}, "a list of policies"),
        ({"candidates": [None, Policy("e4m3")]}, "no candidate has a `weight` cast"),
        ({"candidates": [FP4, Policy(weight="e4m3", key="e4m3")]}, "cannot have query"),
        ({"candidates": [FP4, Policy(weight="e4m3", ops="conv")]}, "rounds nothing"),
        ({"candidates": [Policy(weight=lambda x, axis: x)]}, "by a function"),
        ({"batches": []}, "empty"),
        ({"batches": torch.ones(2)}, r"give \[batch\]"),
        ({"loss": None}, "function of the model"),
        ({"loss": lambda m, b: m(b[0])}, "one element"),
        ({"loss": lambda m, b: squared_error(m, b).detach()}, "no gradient"),
        ({"loss": lambda m, b: squared_error(m, b) * torch.nan}, "not finite on batch 0"),
        ({"bits": "4.5"}, "must be a number"),
        ({"bits": float("nan")}, "must be finite"),
        ({"keep": ("lm_head",)}, "matches no module"),
        ({"keep": ("layers",)}, "no layer to choose for"),
        ({"keep": [nn.ReLU()]}, "must be patterns"),
    ],
)
def test_bad_input_is_named(change, cause):
    model = Branches()
    good = {"candidates": [FP4, FP6], "batches": examples(model), "loss": squared_error, "bits": 5}
    with pytest.raises((TypeError, ValueError), match=cause):
        search(model, **good | change)
