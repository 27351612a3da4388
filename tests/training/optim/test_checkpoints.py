"""Resuming through torch.distributed.checkpoint, and under Hugging Face's Trainer."""

import copy
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

from qfast import Cast
from qfast.compat.qtorch.optim import OptimLP
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import ROOT, assert_same_bits, normal
from .helpers import CASTS, OPTIMIZERS, assert_same_parameters, network, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*pin_memory")


def quantized(plain):
    return QuantizedOptimizer(plain, **CASTS, loss_scale=DynamicScale(2.0**17, interval=2))


def optim_lp(plain):
    return OptimLP(plain, Cast("e4m3"), acc_quant=Cast("float16"))


def start(wrap, name, dtype=torch.float32):
    model = network(dtype)
    make = (lambda p: optim.SGD(p, 0.05)) if name == "stateless" else OPTIMIZERS[name]
    return model, wrap(make(model.parameters()))


def save(model, optimizer, folder, options=None):
    states = get_state_dict(model, optimizer, options=options)
    dcp.save(dict(zip("mo", states, strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder, options=None, **planning):
    states = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(states, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**planning))
    given = {"model_state_dict": states["m"], "optim_state_dict": states["o"]}
    set_state_dict(model, optimizer, **given, options=options)


def assert_same_state(first, second):
    states = [optimizer.state_dict() for optimizer in (first, second)]
    groups = [state.pop("param_groups") for state in states]
    assert [group.keys() for group in groups[0]] == [group.keys() for group in groups[1]]
    seeds = [state.get("qfast", {}).pop("seed", None) for state in states]
    assert seeds[0] == seeds[1]
    torch.testing.assert_close(*states, rtol=0, atol=0)


# With both options, set_state_dict fails for a plain optimizer too.
@pytest.mark.parametrize(("full", "flat"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("wrap", "name", "dtype"),
    [
        (quantized, "AdamW", torch.float32),
        (quantized, "fused", torch.bfloat16),
        (quantized, "stateless", torch.float32),
        (optim_lp, "SGD", torch.float32),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_distributed_checkpoint_resumes_bit_for_bit(wrap, name, dtype, full, flat, tmp_path):
    options = StateDictOptions(full_state_dict=full, flatten_optimizer_state_dict=flat)
    whole, resumed, unsaved = (start(wrap, name, dtype) for _ in range(3))
    for run in (whole, unsaved):
        torch.manual_seed(1)
        train(*run, 5)
        run[0].zero_grad()
    save(*whole, tmp_path, options)
    load(*resumed, tmp_path, options)
    assert_same_state(resumed[1], unsaved[1])
    for run in (whole, resumed, unsaved):
        train(*run, 4, 5)
    # The first is loaded again, now with state of its own.
    assert_same_parameters(whole[0], unsaved[0])
    load(*whole, tmp_path, options)
    train(*whole, 4, 5)
    for run in (whole, resumed):
        assert_same_parameters(run[0], unsaved[0])
        assert_same_state(run[1], unsaved[1])


@pytest.mark.parametrize("wrap", [quantized, optim_lp])
def test_looking_at_a_new_optimizer_changes_no_weight_and_draws_nothing(wrap, tmp_path):
    looked, other = start(wrap, "stateless"), start(wrap, "stateless")
    generator = torch.get_rng_state()
    save(*looked, tmp_path)
    load(*looked, tmp_path)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_parameters(looked[0], other[0])
    for run in (looked, other):
        torch.manual_seed(1)
        train(*run, 4)
    assert_same_parameters(looked[0], other[0])


def test_a_step_of_the_callers_own_rounds_even_if_it_moves_nothing():
    p = nn.Parameter(torch.tensor([1.1]))
    p.grad = torch.zeros(1)
    QuantizedOptimizer(optim.SGD([p], 0), "e2m1").step(closure=None)
    assert p.item() == 1


def test_an_unused_or_frozen_parameter_has_no_master_after_a_load(tmp_path):
    runs = [start(quantized, "stateless") for _ in range(2)]
    for model, optimizer in runs:
        model[0].bias.requires_grad_(False)
        model.register_parameter("unused", nn.Parameter(normal(3)))
        optimizer.add_param_group({"params": model.unused})
    train(*runs[0], 5)
    save(*runs[0], tmp_path)
    load(*runs[1], tmp_path)
    assert sorted(runs[1][1].state_dict()["qfast"]["masters"]) == [0, 2, 3]


def test_an_optimizer_may_be_given_to_save_and_load_itself(tmp_path):
    whole, resumed = start(quantized, "stateless"), start(quantized, "stateless")
    train(*whole, 5)
    dcp.save(dict(zip("mo", whole, strict=True)), checkpoint_id=tmp_path)
    dcp.load(dict(zip("mo", resumed, strict=True)), checkpoint_id=tmp_path)
    assert_same_state(resumed[1], whole[1])


def test_a_plain_optimizers_checkpoint_loads_and_says_what_it_lacks(tmp_path):
    plain = start(lambda optimizer: optimizer, "AdamW")
    train(*plain, 2)
    save(*plain, tmp_path)
    deterministic = start(lambda adam: QuantizedOptimizer(adam, "e4m3", loss_scale=4), "AdamW")
    load(*deterministic, tmp_path)
    partial, direct = start(quantized, "AdamW"), start(quantized, "AdamW")
    load(*partial, tmp_path, allow_partial_load=True)
    states = copy.deepcopy(get_state_dict(*plain))
    with pytest.warns(UserWarning, match="only a plain optimizer's state"):
        set_state_dict(*direct, model_state_dict=states[0], optim_state_dict=states[1])
    for _, optimizer in (deterministic, partial, direct):
        state = optimizer.state_dict()
        torch.testing.assert_close(state["state"], plain[1].state_dict()["state"], rtol=0, atol=0)
        assert state["qfast"]["masters"] == {}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return {"loss": (self.layers(x) - 1).square().mean()}


def trainer_for(wrap, folder):
    """Set up as the docs say."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    page = (ROOT / "docs/optimizer.md").read_text("utf-8")
    snippet = {}
    exec(re.search(r"^def use_loss_scale.*?\n\n\n", page, re.S | re.M)[0], snippet)
    model = Regression()
    optimizer = wrap(optim.SGD(model.parameters(), 0.1, momentum=0.9))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=8,
        save_steps=4,
        warmup_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"x": x} for x in normal(22, 6)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None)
    )
    if isinstance(optimizer, QuantizedOptimizer):
        snippet["use_loss_scale"](trainer, optimizer)
    return trainer, optimizer


@pytest.mark.slow
def test_trainer_clips_and_accumulates_as_with_a_plain_optimizer(tmp_path):
    def exact(sgd):
        return QuantizedOptimizer(sgd, *["float32"] * 4, loss_scale=DynamicScale(64, interval=2))

    plain, wrapped = (trainer_for(wrap, tmp_path)[0] for wrap in (lambda sgd: sgd, exact))
    assert plain.train().training_loss == wrapped.train().training_loss
    assert_same_parameters(wrapped.model, plain.model)


@pytest.mark.slow
def test_trainer_resumes_bit_for_bit(tmp_path):
    (whole, first), (resumed, second) = (trainer_for(quantized, tmp_path) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert 0 < first.skipped_steps < 4
    assert_same_parameters(resumed.model, whole.model)
    assert_same_state(second, first)
    for p in resumed.model.parameters():
        assert_same_bits(p, Cast("e4m3")(p))
