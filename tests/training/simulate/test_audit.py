"""What coverage claims of real architectures, against what reaches aten."""

import dataclasses

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Policy, simulate

from ...support.helpers import assert_same_bits, normal
from ...support.transformers_models import (
    EXPERT_FORMS,
    MIXTURES,
    MODELS,
    TOKENS,
    tiny,
    transformers,
)
from .auditor import Auditor

pytestmark = pytest.mark.slow  # transformers takes seconds to load its models

# No one of the three holds all the values of another.
CASTS = {"input": "mxfp6_e2m3", "weight": "mxfp6_e3m2", "grad_output": "scaled(float(5,1),32)"}
EVERYTHING = Policy(**CASTS, ops=("linear", "conv", "attention", "matmul"))
LAYERS = Policy(**CASTS, skip=("attention", "matmul"))
CASES = [(name, None) for name in MODELS if name not in MIXTURES]
CASES += [(name, form) for name in MIXTURES for form in EXPERT_FORMS]


def audited(model, batch, policies, strict=True):
    with simulate(model, policies, strict=strict) as simulation, Auditor(model) as auditor:
        model(**batch).loss.backward()
    return auditor, simulation.coverage()


@pytest.mark.parametrize("policy", [EVERYTHING, LAYERS], ids=["everything", "layers"])
@pytest.mark.parametrize(("name", "experts"), CASES)
def test_coverage_is_what_ran(name, experts, policy):
    auditor, coverage = audited(*tiny(name, experts), policy)
    assert auditor.faults(coverage) == []
    assert len(auditor.backward) >= len(auditor.forward) > 4
    assert coverage.unrounded == ()
    products = {entry.op for entry in coverage.left_out} & {*policy.ops, *policy.skip}
    assert bool(products) == (policy is LAYERS)


def test_experts_that_are_left_out_are_listed():
    model, batch = tiny("mixtral", "grouped_mm")
    auditor, coverage = audited(model, batch, {"*": EVERYTHING, "*.experts": None})
    assert auditor.faults(coverage) == []
    assert "_grouped_mm" in [seen.kernel for seen in auditor.forward]


def recast(operand, product):
    def change(entry):
        chosen = entry.operand == operand and entry.product == product
        return dataclasses.replace(entry, cast=Cast("mxfp4")) if chosen else entry

    return lambda coverage: dataclasses.replace(
        coverage, covered=tuple(map(change, coverage.covered))
    )


def with_an_absent_module(coverage):
    absent = dataclasses.replace(coverage.covered[0], module="absent")
    return dataclasses.replace(coverage, covered=(*coverage.covered, absent))


@pytest.mark.parametrize(
    ("lie", "fault"),
    [
        (recast("weight", "forward"), "neither as covered nor left out"),
        (recast("grad_output", "weight gradient"), "a gradient's mm"),
        (recast("weight", "input gradient"), "a gradient's mm"),
        (lambda coverage: dataclasses.replace(coverage, left_out=()), "attention"),
        (with_an_absent_module, "did not run"),
    ],
)
def test_the_auditor_catches_a_false_claim(lie, fault):
    auditor, coverage = audited(*tiny("llama"), LAYERS)
    assert any(fault in found for found in auditor.faults(lie(coverage)))


def test_the_auditor_catches_blocks_along_the_wrong_axis_and_a_weight_taken_for_an_input():
    layer, x = nn.Linear(64, 64), normal(64, 64)
    with simulate(layer, Policy("mxfp4", "mxfp4")) as simulation:
        layer(x)
    coverage, weight = simulation.coverage(), layer.weight.detach().clone()
    for axis, clean in ((1, True), (0, False)):
        layer.weight.data = qfast.quantize(
            weight * 2.0 ** (torch.arange(64) % 9), "mxfp4", axis=axis
        )
        with Auditor(layer) as auditor:
            layer(qfast.quantize(x, "mxfp4"))
        assert (auditor.faults(coverage) == []) == clean
    inputs = tuple(dataclasses.replace(e, operand="input") for e in coverage.covered if e.cast)
    layer.weight.data = qfast.quantize(weight, "mxfp4")
    with Auditor(layer) as auditor:
        layer(qfast.quantize(x, "mxfp4"))
    assert auditor.faults(dataclasses.replace(coverage, covered=inputs))


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("experts", EXPERT_FORMS)
@pytest.mark.parametrize("name", MIXTURES)
def test_one_token_rounds_every_expert(name, experts, fmt):
    model, _ = tiny(name, experts)
    stacks = {n: p.detach().clone() for n, p in model.named_parameters() if p.ndim == 3}
    names = qfast.round_weights(model, {"*.experts": Policy(weight=fmt)}, TOKENS[:1, :1])
    assert sorted(names) == sorted(stacks)
    axis = 0 if name == "gpt-oss" else 1
    for key, stack in stacks.items():
        expected = torch.stack([qfast.quantize(matrix, fmt, axis=axis) for matrix in stack])
        assert_same_bits(model.get_parameter(key), expected)


def test_a_norm_that_is_written_out_is_not_passed_as_rounded():
    model, batch = tiny("llama")
    policies = {"*": None, "*norm": Policy(output="e2m1", ops=("norm",))}
    with simulate(model, policies, strict=True), pytest.raises(ValueError, match="'\\*norm' has"):
        model(**batch)


def test_following_the_advice_of_strict_keeps_the_projections():
    model, batch = tiny("llama")
    advice = pytest.raises(ValueError, match=r"skip=\('attention',\)")
    with simulate(model, Policy("mxfp4", "mxfp4"), strict=True), advice:
        model(**batch)
    auditor, coverage = audited(model, batch, Policy("mxfp4", "mxfp4", skip=("attention",)))
    assert auditor.faults(coverage) == []
    assert "model.layers.0.self_attn.q_proj" in {entry.module for entry in coverage.covered}


def trainer_for(folder):
    model, _ = tiny("gpt-oss")
    mxfp8, ops = "mxfp8", ("linear", "matmul")
    policy = Policy(mxfp8, mxfp8, grad_output=Cast(mxfp8, "stochastic"), ops=ops)
    simulation = simulate(model, policy, strict=True)
    optimizer = qfast.optim.QuantizedOptimizer(
        torch.optim.AdamW(model.parameters(), 1e-2),
        weight=Cast("bfloat16", "stochastic"),
        master="float32",
        state={"exp_avg": Cast(mxfp8, "stochastic")},
    )
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"input_ids": row, "labels": row} for i in range(8) for row in TOKENS.roll(i, 1)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, optimizers=(optimizer, None)
    )
    return trainer, simulation


def test_a_mixture_of_experts_trains_under_trainer_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    whole, simulation = trainer_for(tmp_path / "whole")
    with Auditor(whole.model) as auditor:
        whole.train()
    assert auditor.faults(simulation.coverage()) == []
    assert simulation.coverage().unrounded == ()
    assert any(seen.module.endswith("experts") for seen in auditor.forward)
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]

    resumed, _ = trainer_for(tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3"))
    for pair in zip(resumed.model.parameters(), whole.model.parameters(), strict=True):
        assert_same_bits(*pair)


@pytest.mark.slowest
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_mixture_of_experts_has_the_same_logits_and_coverage():
    torch.compiler.reset()
    (model, _), results = tiny("mixtral", "grouped_mm"), []
    for run in (model, torch.compile(model, fullgraph=True, backend="eager")):
        with simulate(model, EVERYTHING, strict=True) as simulation, torch.no_grad():
            results.append((run(TOKENS, use_cache=False).logits, simulation.coverage()))
    assert_same_bits(results[0][0], results[1][0])
    eager, compiled = ({(e.module, e.op, e.operand, e.axis) for e in c.covered} for _, c in results)
    assert eager == compiled
