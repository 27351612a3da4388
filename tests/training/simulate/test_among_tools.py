"""A simulation among the other tools that change a model, applied and removed in any order."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import qfast
from qfast import Policy, observe, quantize, simulate

from ...support.helpers import assert_same_bits, normal
from ...support.models import LanguageModel, loss_of, output_and_gradients
from .test_simulate import POLICY, TOKENS, assert_all_same

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")


def eighths(*shape, seed):
    """Their sums and products are exact in float64, so the order of a sum cannot show."""
    return (8 * normal(*shape, dtype=torch.float64, seed=seed)).round() / 8


X = eighths(3, 4, seed=0)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(eighths(4, 4, seed=1))

    def forward(self, x):
        return x @ self.weight.T


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mixer = nn.Linear(4, 4, bias=False), Mixer()
        self.layer.weight, self.last = (nn.Parameter(eighths(4, 4, seed=s)) for s in (2, 3))

    def forward(self, x):
        return self.mixer(self.layer(x)) @ self.last


def policies_for(formats):
    patterns = ("*", "layer", "mixer")
    return {p: fmt and Policy(fmt, fmt) for p, fmt in zip(patterns, formats, strict=True)}


def by_hand(formats, adapted=False):
    def product(x, w, fmt):
        return quantize(x, fmt or "float64") @ quantize(w, fmt or "float64").T

    h = product(X, eighths(4, 4, seed=2), formats[1])
    if adapted:
        h = h + product(
            product(X, eighths(2, 4, seed=4), formats[1]), eighths(4, 2, seed=5), formats[1]
        )
    return product(
        product(h, eighths(4, 4, seed=1), formats[2]), eighths(4, 4, seed=3).T, formats[0]
    )


def replicated(module):
    """What `torch.nn.parallel.replicate` does, which needs a GPU."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = replicated(child)
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.detach().clone())
    return replica


class Same(nn.Module):
    def forward(self, weight):
        return weight * 1


UNSIMULATED = (None, None, None)
FORMATS = st.tuples(*[st.sampled_from(["e2m1", "int4", "fixed(5,1)", None])] * 3)
MODULES = st.sampled_from(["", "layer", "mixer"])


def only_without(*tools):
    return precondition(lambda self: not self.tools.keys() & tools)


class AmongTools(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.model, self.formats = Network(), UNSIMULATED
        self.handle = self.observation = None
        self.old_handles, self.tools = [], {}  # each tool in use, with what undoes it

    @rule(formats=FORMATS, by_handle=st.booleans())
    def simulate_or_remove(self, formats, by_handle):
        if self.handle is None:
            self.handle, self.formats = (
                simulate(self.model, policies_for(formats), strict=True),
                formats,
            )
            return
        self.handle.remove() if by_handle else qfast.remove_simulation(self.model)
        self.old_handles.append(self.handle)
        self.handle, self.formats = None, UNSIMULATED

    @rule()
    def remove_old_handles(self):
        for handle in self.old_handles:
            handle.remove()

    def toggle(self, tool, apply):
        self.tools.pop(tool)() if tool in self.tools else self.tools.update({tool: apply()})

    @rule()
    def observe(self):
        self.toggle("observe", lambda: observe(self.model).remove)

    @only_without("wrapper", "prune", "parametrize", "lora")
    @rule(offload=st.booleans())
    def accelerate(self, offload):
        def apply():
            if offload:
                accelerate.cpu_offload(self.model, execution_device="cpu")
            for module in () if offload else self.model.modules():
                accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
            return lambda: accelerate.hooks.remove_hook_from_module(self.model, recurse=True)

        self.toggle("accelerate", apply)

    @only_without("accelerate")
    @rule(name=MODULES, deletes=st.booleans())
    def wrap_forward(self, name, deletes):
        def apply():
            module = self.model.get_submodule(name)
            before = module.forward
            module.forward = functools.wraps(before)(lambda *args: before(*args))
            if deletes:
                return lambda: vars(module).pop("forward")
            return lambda: setattr(module, "forward", before)

        self.toggle("wrapper", apply)

    @only_without("accelerate")
    @rule()
    def prune(self):
        def apply():
            prune.identity(self.model, "last")
            return lambda: prune.remove(self.model, "last")

        self.toggle("prune", apply)

    @only_without("accelerate")
    @rule()
    def parametrize(self):
        def apply():
            parametrize.register_parametrization(self.model.mixer, "weight", Same())
            return lambda: parametrize.remove_parametrizations(self.model.mixer, "weight")

        self.toggle("parametrize", apply)

    @only_without("accelerate")
    @rule()
    def lora(self):
        def apply():
            config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["layer"])
            adapted = peft.get_peft_model(self.model, config)
            self.model.layer.lora_A.default.weight.data = eighths(2, 4, seed=4)
            self.model.layer.lora_B.default.weight.data = eighths(4, 2, seed=5)
            return adapted.unload

        self.toggle("lora", apply)

    @only_without("wrapper", "prune")
    @rule(how=st.sampled_from(["deep", "pickle"]))
    def copy(self, how):
        if how == "deep" or not self.tools.keys() & {"parametrize", "accelerate"}:
            twin = (
                copy.deepcopy(self.model)
                if how == "deep"
                else pickle.loads(pickle.dumps(self.model))
            )
            self.check(twin)
            qfast.remove_simulation(twin)
            assert_same_bits(twin(X), by_hand(UNSIMULATED, "lora" in self.tools))

    @only_without("accelerate", "wrapper", "parametrize", "lora")
    @rule()
    def data_parallel(self):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(self.check, [replicated(self.model) for _ in range(2)]))

    @invariant()
    def check(self, model=None):
        assert_same_bits((model or self.model)(X), by_hand(self.formats, "lora" in self.tools))

    @invariant()
    def coverage_is_true(self):
        if self.handle is not None:
            self.check()
            coverage = self.handle.coverage()
            rounded = {entry.module.partition(".")[0] for entry in coverage.covered}
            names = ("", "layer", "mixer")
            assert rounded == {name for name, fmt in zip(names, self.formats, strict=True) if fmt}
            assert coverage.unrounded == ()

    def teardown(self):
        for undo in self.tools.values():
            undo()
        qfast.remove_simulation(self.model)
        assert_same_bits(self.model(X), by_hand(UNSIMULATED))
        assert not any("_call_impl" in vars(module) for module in self.model.modules())


TestAmongTools = pytest.mark.slowest(AmongTools.TestCase)
TestAmongTools.settings = settings(
    max_examples=150,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
SOME = ("e2m1", "int4", "fixed(5,1)")


def test_forward_may_be_called_directly_once_offloading_is_taken_off():
    model = accelerate.cpu_offload(Network(), execution_device="cpu")
    with simulate(model, policies_for(SOME), strict=True):
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert_same_bits(model.forward(X), by_hand(SOME))


def test_accelerates_mixed_precision_comes_off_again():
    accelerate.state.AcceleratorState._reset_state(True)
    model = nn.Linear(4, 4)
    with simulate(model, Policy("e2m1", "e2m1")):
        expected, accelerator = (
            model(X.float()),
            accelerate.Accelerator(mixed_precision="bf16", cpu=True),
        )
        try:
            accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False)
        finally:
            accelerate.state.AcceleratorState._reset_state(True)
        assert_same_bits(model(X.float()), expected)


def test_a_shallow_copy_runs_its_own_weights():
    mixer = Mixer()
    with simulate(mixer, Policy(weight="int4")):
        twin = copy.copy(mixer)
    twin._parameters = {"weight": nn.Parameter(eighths(4, 4, seed=9))}
    assert_same_bits(twin(X), X @ quantize(twin.weight, "int4").T)
    qfast.remove_simulation(twin)
    assert_same_bits(twin(X), X @ twin.weight.T)


def test_a_module_that_is_put_in_gets_its_pattern_and_is_restored():
    model = Network()
    with simulate(model, policies_for(SOME), strict=True) as simulation:
        model.layer, model.mixer = Network().layer, copy.deepcopy(model.mixer)
        assert_same_bits(model(X), by_hand(SOME))
        assert {entry.module for entry in simulation.coverage().covered} == {"", "layer", "mixer"}
    assert_same_bits(model(X), by_hand(UNSIMULATED))


def test_a_part_may_be_taken_out_of_a_simulation_and_given_its_own():
    model = Network()
    with simulate(model, policies_for(SOME), strict=True):
        qfast.remove_simulation(model.mixer)
        assert_same_bits(model(X), by_hand((*SOME[:2], None)))
        with simulate(model.mixer, Policy("e2m1", "e2m1")):
            assert_same_bits(model(X), by_hand((*SOME[:2], "e2m1")))


def test_a_restored_copy_that_is_put_in_gets_its_pattern():
    model = Network()
    with simulate(model, policies_for(SOME), strict=True):
        twin = copy.deepcopy(model.mixer)
        qfast.remove_simulation(twin)
        model.mixer = twin
        assert_same_bits(model(X), by_hand(SOME))


def test_a_pickle_from_a_later_version_is_refused(monkeypatch):
    with simulate(model := Network(), POLICY), monkeypatch.context() as patch:
        patch.setattr("qfast._training.simulate.frames.attachment._VERSION", 3)
        later = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"version 3.* Upgrade qfast"):
        pickle.loads(later)


def test_a_pickled_part_does_not_hold_the_whole():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(300, 300))
    with simulate(model, POLICY):
        assert len(pickle.dumps(model[0])) < 10_000


def test_threads_do_not_see_each_others_simulations():
    barrier, models = threading.Barrier(2, timeout=30), [Network(), Network()]

    def run(model):
        model.mixer.register_forward_pre_hook(lambda *_: [barrier.wait(), None][1])
        return model(X)

    with simulate(models[0], policies_for(SOME)), ThreadPoolExecutor(2) as threads:
        assert_all_same(threads.map(run, models), [by_hand(SOME), by_hand(UNSIMULATED)])


class Nested(LanguageModel):
    def body(self, x):
        if self.reentrant is None:
            return super().body(functional.linear(x, self.mixer))
        x = functional.linear(x, self.mixer)
        return checkpoint(super().body, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("first", "then"),
    [(POLICY, None), (POLICY, Policy("int2")), (None, POLICY)],
    ids=["removed", "replaced", "added"],
)
@pytest.mark.parametrize("whole", [False, True])
def test_a_checkpoint_recomputes_as_it_first_ran(whole, first, then, reentrant):
    plain, model = Nested(), Nested(reentrant)
    with simulate(plain, {"*": first}):
        expected = output_and_gradients(plain)
    simulation = first and simulate(model, first)
    if whole:
        needs_gradient = torch.ones(1, requires_grad=True)
        y = checkpoint(lambda _: model(TOKENS), needs_gradient, use_reentrant=reentrant)
    else:
        y = model(TOKENS)
    simulation and simulation.remove()
    simulation = then and simulate(model, then)
    loss_of(y).backward()
    assert_all_same([y, *(p.grad for p in model.parameters())], expected)
    assert ("forward" in vars(model)) == (then is not None)
