"""`cache_weights=True`: a weight is rounded once, and never used after it has changed."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import qfast
from qfast import Cast, Policy, observe, simulate
from qfast._training.simulate.operands import cache
from qfast._training.simulate.operators import repeats
from qfast._training.simulate.products import product, summed
from qfast.optim import QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal, reference
from ...support.models import LanguageModel, output_and_gradients
from .test_simulate import TOKENS, assert_all_same

POLICY = Policy(weight="mxfp4")
SIZE = 32
EYE = torch.eye(SIZE)


@pytest.fixture
def rounded(monkeypatch):
    """A weak reference to the memory of each operand that has been rounded."""
    results = []

    def watch(name, *modules):
        original = getattr(summed, name)

        def watched(cast, x, *args):
            y = original(cast, x, *args)
            if cast is not None:
                results.append(weakref.ref(getattr(y, "elements", y).untyped_storage()))
            return y

        for module in modules:
            monkeypatch.setattr(module, name, watched)

    watch("round_operand", product, repeats, summed)
    watch("split", summed)
    return results


@pytest.fixture
def unsampled(monkeypatch):
    """As on a GPU, where only what torch reports can drop a copy."""
    monkeypatch.setattr(cache, "_sample_of", lambda _: np.empty(0))


def held(rounded):
    return sum(each().nbytes() for each in rounded if each() is not None)


def linear(seed=0):
    layer = nn.Linear(SIZE, SIZE, bias=False)
    layer.weight.data = normal(SIZE, SIZE, seed=seed)
    return layer


class Uses(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(normal(*shape or (SIZE, SIZE)))

    def forward(self, x):
        return self.function(x, self.weight)


@torch.no_grad()
def assert_fresh(layer, model=None):
    """Its result for the identity is qref's rounding of the weight that it has now."""
    expected = reference(layer.weight, "mxfp4").T + 0.0
    for _ in range(2):
        assert_same_bits((model or layer)(EYE.to(layer.weight.dtype)) + 0.0, expected)


def stepped(kind, **options):
    def change(layer):
        layer.weight.grad = normal(SIZE, SIZE, seed=1)
        kind(layer.parameters(), lr=0.5, **options).step()

    return change


def ours(parameters, lr, **options):
    return QuantizedOptimizer(torch.optim.Adam(parameters, lr, fused=True), **options)


class ThroughData(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(p.grad)


def swapped_in(layer):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        layer.load_state_dict(linear(1).state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def rewrapped(layer):
    """The same memory and version, and perhaps the same id, after a change."""
    layer.weight = nn.Parameter(layer.weight.data)
    assert_fresh(layer)
    data = layer.weight.mul_(3).data
    del layer.weight
    layer.weight = nn.Parameter(data)


def at_the_same_address(layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    assert_fresh(layer)
    array *= 3
    layer.weight.data = torch.from_numpy(array)


def there_and_back(layer):
    """As when an average of the weights is swapped in for each evaluation."""
    first = layer.weight.data
    layer.weight.data = normal(SIZE, SIZE, seed=1)
    assert_fresh(layer)
    layer.weight.data = first.mul_(3)


def in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.mul_(3)


SEEN_BY_TORCH = {
    "in place": lambda m: m.weight.mul_(3),
    "one element": lambda m: m.weight.__setitem__((3, 5), 100),
    "a view": lambda m: m.weight.T[7].neg_(),
    "detached": lambda m: m.weight.detach().neg_(),
    "state_dict": lambda m: m.state_dict()["weight"].neg_(),
    "out": lambda m: torch.neg(m.weight, out=m.weight),
    "quantize": lambda m: qfast.quantize(m.weight, "int2", out=m.weight),
    "foreach": lambda m: torch._foreach_mul_([m.weight], 3),
    "init": lambda m: m.reset_parameters(),
    "inference mode": in_inference_mode,
    "load": lambda m: m.load_state_dict(linear(1).state_dict()),
    "assign": lambda m: m.load_state_dict(linear(1).state_dict(), assign=True),
    "load by swapping": swapped_in,
    "swap": lambda m: torch.utils.swap_tensors(m.weight, linear(1).weight),
    "data": lambda m: setattr(m.weight, "data", normal(SIZE, SIZE, seed=1)),
    "data transposed": lambda m: setattr(m.weight, "data", m.weight.data.T),
    "set_": lambda m: m.weight.set_(normal(SIZE, SIZE, seed=1)),
    "vector": lambda m: nn.utils.vector_to_parameters(normal(SIZE**2, seed=1), m.parameters()),
    "new parameter": lambda m: setattr(m, "weight", linear(1).weight),
    "rewrapped": rewrapped,
    "same address": at_the_same_address,
    "there and back": there_and_back,
    "data, with the old memory kept": lambda m: vars(m).update(old=[m.weight.data]) or m.double(),
    "to": lambda m: m.to(torch.float64),
    "to and back": lambda m: m.to(torch.float8_e5m2).float(),
    "declared": lambda m: (m.weight.data.neg_(), torch.autograd.graph.increment_version(m.weight)),
    "SGD": stepped(torch.optim.SGD),
    "foreach Adam": stepped(torch.optim.Adam, foreach=True),
    "fused AdamW": stepped(torch.optim.AdamW, fused=True),
    "fused SGD": stepped(torch.optim.SGD, fused=True),
    "optimizer through data": stepped(ThroughData),
    "ours": stepped(ours, grad="e5m2"),
    "ours with a master": stepped(ours, weight="e4m3", master="bfloat16"),
}


@pytest.mark.parametrize("change", SEEN_BY_TORCH.values(), ids=SEEN_BY_TORCH)
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_change_that_torch_sees_drops_the_copy(change, is_inner, unsampled, rounded):
    layer = linear()
    model = nn.Sequential(layer) if is_inner else layer
    with simulate(model, POLICY, cache_weights=True), torch.no_grad():
        assert_fresh(layer, model)
        assert len(rounded) == 1
        change(layer)
        assert_fresh(layer, model)
        assert held(rounded) <= layer.weight.nbytes


def test_without_the_sample_a_write_through_data_is_missed(unsampled):
    layer = linear()
    with simulate(layer, POLICY, cache_weights=True):
        assert_fresh(layer)
        layer.weight.data.neg_()
        with pytest.raises(AssertionError):
            assert_fresh(layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_sample_shows_a_write_to_most_elements(dtype):
    layer = linear().to(dtype)
    with simulate(layer, POLICY, cache_weights=True):
        assert_fresh(layer)
        layer.weight.data += 1
        assert_fresh(layer)
        layer.weight.data[:, 1:].neg_()
        assert_fresh(layer)


def test_merging_a_lora_adapter():
    peft = pytest.importorskip("peft")
    layer = linear()
    model = nn.Sequential(layer)
    with simulate(model, POLICY, cache_weights=True):
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted(EYE)
        adapted.merge_adapter()
        assert_fresh(layer, adapted)
        adapted.unmerge_adapter()
        assert_fresh(layer)
        assert_fresh(layer, adapted.merge_and_unload())


def test_a_copy_is_freed_with_its_weight_or_its_simulation(rounded):
    model = nn.Sequential(linear(), linear(1), linear(2))
    simulation = simulate(model, POLICY, cache_weights=True)
    model(EYE)
    assert held(rounded) == 3 * EYE.nbytes
    model[0].double()
    assert held(rounded) == 2 * EYE.nbytes
    model[1].weight = linear().weight
    assert held(rounded) == EYE.nbytes
    simulation.remove()
    assert held(rounded) == 0


def test_tied_weights_share_one_copy(rounded):
    first, second = linear(), linear()
    second.weight = first.weight
    with simulate(nn.Sequential(first, second), POLICY, cache_weights=True):
        assert_fresh(first)
        assert_fresh(second)
    assert len(rounded) == 1


def test_tied_weights_with_other_casts_get_their_own_values(rounded):
    model = nn.Sequential(linear(), linear())
    model[1].weight = model[0].weight
    with simulate(model, {"0": POLICY, "1": Policy(weight="e4m3")}, cache_weights=True):
        for _ in range(2):
            assert_fresh(model[0])
            assert_same_bits(model[1](EYE) + 0.0, reference(model[1].weight, "e4m3").T + 0.0)
        assert held(rounded) == EYE.nbytes


@pytest.mark.parametrize(
    ("model", "uncached"),
    [
        (Uses(lambda x, w: x @ w.T), 0),
        (Uses(lambda x, w: functional.linear(x, w) @ w), 1),
        (Uses(lambda x, w: x @ w[0] + x @ w[1], 2, SIZE, SIZE), 0),
        (Uses(lambda x, w: x @ w[:, :24] @ w[:24]), 1),
        (Uses(torch.matmul, 3, SIZE, SIZE), 0),
        (Uses(lambda x, w: functional.conv1d(x, w), 4, SIZE, 3), 0),
        (Uses(lambda x, w: x @ w + x @ (2 * w)), 1),
    ],
)
@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4", "e4m3"])
def test_views_and_parts_fill_one_copy_at_most(model, uncached, fmt, unsampled, rounded):
    policy, twin = Policy(weight=fmt), copy.deepcopy(model)
    with simulate(model, policy, cache_weights=True), simulate(twin, policy), torch.no_grad():
        for _ in range(2):
            model(EYE)
            before = len(rounded)
            y = model(EYE)
            assert len(rounded) - before == uncached
            assert_same_bits(y, twin(EYE))
            assert held(rounded) <= model.weight.nbytes
            for each in (model, twin):
                each.weight.mul_(1.5)


@pytest.mark.parametrize(
    "computed", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_a_computed_weight_is_rounded_on_each_call(computed, unsampled):
    layer = computed(linear())
    with simulate(layer, POLICY, cache_weights=True), torch.no_grad():
        with pytest.warns(UserWarning, match="kept nothing"):
            assert_fresh(layer)
        for parameter in layer.parameters():
            parameter.data.mul_(3)
        layer(EYE)  # pruning renews `weight` in a hook
        assert_fresh(layer)


def test_a_weight_with_no_version_counter_is_rounded_on_each_call(unsampled):
    with torch.inference_mode():
        layer = nn.Linear(SIZE, SIZE, bias=False)
        with simulate(layer, POLICY, cache_weights=True):
            with pytest.warns(UserWarning, match="inference_mode"):
                assert_fresh(layer)
            layer.weight.mul_(3)
            assert_fresh(layer)


def test_one_copy_serves_every_mode(rounded):
    layer, twin = linear(), linear()
    modes = (torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu"), torch.no_grad)
    with simulate(layer, POLICY, cache_weights=True), simulate(twin, POLICY):
        for mode in modes:
            with mode():
                y, expected = layer(EYE / 3), twin(EYE / 3)
            assert (y.dtype, y.requires_grad) == (expected.dtype, expected.requires_grad)
            assert_same_bits(y, expected)
    assert len(rounded) == 1 + len(modes)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_scale_may_change_in_place(make):
    layer, scale = linear(), make([[0.5]] * SIZE)
    with simulate(layer, Policy(weight=Cast("int4", scale=scale)), cache_weights=True):
        for step in (0.5, 0.25):
            scale[5] = step
            expected = (layer.weight[5] / step).round().clamp(-8, 7) * step
            assert torch.equal(layer(EYE)[:, 5], expected)


def test_a_stochastic_cast_still_draws_afresh():
    model = nn.Sequential(linear(), linear())
    policies = {"0": POLICY, "1": Policy(weight=Cast("mxfp4", "stochastic"))}
    with simulate(model, policies, cache_weights=True):
        assert not torch.equal(model(EYE), model(EYE))


@pytest.mark.parametrize(
    "policy", [Policy(input="e4m3"), Policy(weight=Cast("e4m3", "stochastic")), {"*": None}]
)
def test_a_cache_that_could_keep_nothing_is_refused(policy):
    layer = linear()
    with pytest.raises(ValueError, match="would keep nothing"):
        simulate(layer, policy, cache_weights=True)
    with pytest.raises(TypeError, match="True or False"):
        simulate(layer, POLICY, cache_weights="no")
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("accumulator", [qfast.Accumulator("bfloat16"), qfast.tensor_core("h100")])
def test_with_an_accumulator(accumulator, rounded):
    cast = qfast.Scaled("e4m3", "channel")
    layer, twin, policy = linear(), linear(), Policy(cast, cast, accumulator=accumulator)
    with simulate(layer, policy, cache_weights=True), simulate(twin, policy):
        for _ in range(2):
            assert_same_bits(layer(EYE / 3), twin(EYE / 3))
    assert len(rounded) == 7


@pytest.mark.parametrize("grad_weight", [None, "e5m2"])
def test_training_coverage_and_observation_are_the_same(grad_weight):
    policy = Policy("mxfp8", "nvfp4", None, Cast("mxfp8", "stochastic"), grad_weight=grad_weight)

    def train(**options):
        torch.manual_seed(0)
        model = LanguageModel()
        optimizer, results = torch.optim.Adam(model.parameters(), 0.1, fused=True), []
        with simulate(model, policy, **options) as simulation:
            for _ in range(3):
                results += [x.clone() for _ in "ab" for x in output_and_gradients(model)]
                optimizer.step()
            with observe(model, ["e4m3"]) as observation:
                model(TOKENS), model(TOKENS)
        return results, (str(simulation.coverage()), str(observation.records()))

    cached, plain = train(cache_weights=True), train()
    assert_all_same(cached[0], plain[0])
    assert cached[1] == plain[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_be_recomputed_after_removal(reentrant, rounded):
    def gradient(**options):
        model, x = nn.Sequential(linear(), linear(1)), EYE.clone().requires_grad_()
        with simulate(model, POLICY, **options) as simulation:
            y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
        return x.grad, model[1].weight.grad, model, simulation

    cached = gradient(cache_weights=True)
    assert held(rounded) == 0
    assert_all_same(cached[:2], gradient()[:2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_duplicate_has_an_empty_cache_of_its_own(duplicate, unsampled, rounded):
    layer = linear()
    with simulate(layer, POLICY, cache_weights=True):
        assert_fresh(layer)
        assert len(pickle.dumps(layer)) < 2 * EYE.nbytes
        twin = duplicate(layer)
        assert_fresh(twin)
        assert len(rounded) == 2
    stepped(torch.optim.SGD, fused=True)(twin)
    assert_fresh(twin)
    qfast.remove_simulation(twin)
    assert held(rounded) == 0


def test_transforms_do_not_fill_or_read_it():
    layer = linear()
    with simulate(layer, POLICY, cache_weights=True):
        assert_fresh(layer)
        other = linear(1).weight.detach()
        y = torch.func.functional_call(layer, {"weight": other}, EYE)
        assert_same_bits(y + 0.0, reference(other, "mxfp4").T + 0.0)
        assert_fresh(layer, torch.vmap(layer))
        assert_fresh(layer)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled_code_rounds_on_each_call_and_its_writes_are_seen(unsampled):
    layer = linear()
    torch.compiler.reset()
    with simulate(layer, POLICY, cache_weights=True), torch.no_grad():
        assert_fresh(layer)
        compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
        with pytest.warns(UserWarning, match="no effect in compiled code"):
            assert_fresh(layer, compiled)
        torch.compile(lambda w: w.mul_(3), backend="aot_eager")(layer.weight)
        assert_fresh(layer, compiled)
        assert_fresh(layer)
        layer.weight.grad = normal(SIZE, SIZE, seed=1)
        optimizer = torch.optim.Adam(layer.parameters(), 0.5, fused=True)
        torch.compile(optimizer.step, backend="aot_eager")()
        assert_fresh(layer)
