"""The drop-ins' numbers and their fixes, without the real packages."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import qfast.compat
from qfast.compat import qtorch, qtorch_plus
from qfast.compat.qtorch import quant
from qfast.compat.qtorch.auto_low import lower, sequential_lower
from qfast.compat.qtorch.optim import OptimLP
from qfast.compat.qtorch_plus import quant as plus

from ..support.helpers import assert_same_bits, normal, run_python

NAN, INF = torch.nan, torch.inf


@pytest.mark.parametrize(
    ("function", "options", "x", "expected"),
    [
        (
            quant.float_quantize,
            (4, 3),
            [1e3, -INF, 4.25, 2**-10, NAN],
            [480, -480, 4.5, 2**-9, NAN],
        ),
        (
            plus.float_quantize,
            (4, 3),
            [1e3, 2**-7 * 1.125, 2**-8 * 1.01, 2**-9],
            [240, 2**-7 * 1.125, 2**-7, 0],
        ),
        (quant.float_quantize, (8, 23), [3.0, 0.1, INF], [3.0, 0.1, INF]),
        (quant.fixed_point_quantize, (8, 8), [1.0, 2.5 / 256, -1], [127 / 256, 2 / 256, -0.5]),
        (quant.fixed_point_quantize, (4, 0, False), [1e3, 0.5 + 2**-24], [1e3, 1]),
        (quant.block_quantize, (4,), [1.99, -1.99, 0.375, -0.375], [1.75, -1.75, 0.5, -0.25]),
        (plus.block_quantize, (4, 0), [[-8, 1.1]], [[-8, 2]]),
        (
            plus.posit_quantize,
            (20, 1, 4.0),
            [0.25, 1 / 4 + 2**-18, NAN],
            [0.25, 1 / 4 + 2**-18, NAN],
        ),
        (plus.posit_sigmoid, (8,), [0, 1, -1, INF, NAN], [0.5, 0.75, 0.25, 255 / 256, NAN]),
        (plus.new_format_quantize, (), [0, -1e-9, 0.75, 1e6, NAN], [0, -(2**-16), 0.5, 1, NAN]),
        (plus.configurable_table_quantize, (torch.tensor([2.0, 1, 3]),), [1.5, -2.5], [2, -2]),
    ],
)
def test_numbers(function, options, x, expected):
    got = function(torch.tensor(x, dtype=torch.float32), *options, rounding="nearest")
    assert_same_bits(got, torch.tensor(expected, dtype=torch.float32))


def test_the_switch_for_fixed_point_ties(monkeypatch):
    monkeypatch.setenv("QFAST_FIXED_POINT_TIES", "even")
    quantizer = quant.Quantizer(qtorch.FixedPoint(8, 1), forward_rounding="nearest")
    for rule, expected in (("even", [0, -1]), ("away", [0.5, -1.5])):
        qfast.compat.set_fixed_point_ties(rule)
        assert quantizer(torch.tensor([0.25, -1.25])).tolist() == expected


@pytest.mark.parametrize(
    "number",
    [
        qtorch.FixedPoint(8, 2),
        qtorch.FloatingPoint(4, 1),
        qtorch.BlockFloatingPoint(3),
        qtorch_plus.Posit(5, 1, 2),
    ],
    ids=str,
)
def test_stochastic_rounding_is_unbiased_and_follows_the_seed(number):
    x, results = torch.full((20_000,), 0.3), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(quant.quantizer(number)(x))
    assert results[0].mean().item() == pytest.approx(0.3, abs=0.003)
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]


def test_results_are_contiguous_and_only_quantizers_have_a_gradient():
    x = normal(4, 5).requires_grad_()
    y = quant.float_quantize(x.t(), 4, 3)
    assert (y.is_contiguous(), y.requires_grad) == (True, False)
    for forward in (None, qtorch_plus.Posit(8, 1, 0.3)):
        y = quant.Quantizer(forward, qtorch.FixedPoint(8, 1), "nearest", "nearest")(x).relu_()
        assert torch.autograd.grad(y, x, torch.full_like(x, 0.7))[0].unique().tolist() == [0, 0.5]


@pytest.mark.parametrize("function", [lower, sequential_lower])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_lowered_model_can_be_copied(function, clone):
    model = nn.Sequential(nn.Linear(3, 3))
    model = (
        function(model, ["linear"], qtorch.FixedPoint(8, 2), forward_rounding="nearest") or model
    )
    expected, twin = model(normal(9, 3)), clone(model)
    nn.init.zeros_(next(model.parameters()))
    assert_same_bits(twin(normal(9, 3)), expected)
    assert (expected * 4).frac().count_nonzero() == 0


def bits(man):
    return lambda x: quant.float_quantize(x, 8, man, "nearest")


def start(make):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = OptimLP(make(model.parameters()), bits(2), 0.5, bits(3), bits(4), bits(12))
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def steps(model, optimizer, scheduler, count):
    def closure():
        optimizer.zero_grad()
        loss = (model(normal(9, 4)) - 1).square().mean()
        loss.backward()
        return loss

    losses = []
    for _ in range(count):
        losses.append(optimizer.step(closure).item())
        scheduler.step()
    return losses


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        lambda p: torch.optim.AdamW(p, 0.05),
        lambda p: torch.optim.RMSprop(p, 0.02),
        lambda p: torch.optim.LBFGS(p, 0.2, max_iter=2),
    ],
)
def test_the_optimizer_takes_closures_and_resumes(make):
    whole, resumed, file = start(make), start(make), io.BytesIO()
    first = steps(*whole, 3)
    torch.save([part.state_dict() for part in whole], file)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    assert steps(*resumed, 4) == (last := steps(*whole, 4))
    assert_same_bits(*(run[1].weight_acc[run[0].weight] for run in (resumed, whole)))
    assert last[-1] < first[0]


def test_the_optimizer_leaves_frozen_parameters_and_notices_loaded_ones():
    model, optimizer, scheduler = start(lambda p: torch.optim.SGD(p, 1e-6))
    bias = model.bias.requires_grad_(False).clone()
    for value in (3.0, -5.0):
        model.weight.data.fill_(value)
        steps(model, optimizer, scheduler, 1)
        assert (model.weight == value).all()
    assert_same_bits(model.bias, bias)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quant.float_quantize([1.0], 4, 3), "must be a tensor"),
        (lambda: quant.float_quantize(normal(2), 4, 3, "up"), "rounding"),
        (lambda: quant.block_quantize(normal(2), 8, 3), "axis"),
        (lambda: qtorch.FixedPoint(0, 1), "wl"),
        (lambda: plus.posit_quantize(normal(2), 40, 1), "width"),
        (lambda: plus.posit_quantize(normal(2), 8, 1, 0), "scale"),
        (lambda: plus.configurable_table_quantize(normal(2), normal(0)), "empty"),
        (lambda: quant.Quantizer("e4m3"), "must be a Number"),
        (
            lambda: quant.quantizer(qtorch.FloatingPoint(4, 3), clamping_grad_zero=True),
            "FixedPoint",
        ),
        (lambda: lower(nn.ReLU(), ["relu"]), "layer type"),
        (lambda: OptimLP(torch.optim.SGD([normal(1)]), grad_scaling=0), "grad_scaling"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


SCRIPT = """
import multiprocessing, sys, torch, helper
from qtorch.quant import *
import qtorch_plus.quant.quant_function

def tie():
    return fixed_point_quantize(torch.tensor(0.5), 8, 0, rounding="nearest").item()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sys.argv[1:], tie(), pool.apply(tie))
    sys.exit(7)
"""


@pytest.mark.slowest
def test_an_unchanged_script_runs_even_beside_a_broken_install(tmp_path):
    (tmp_path / "work").mkdir()
    for name, text in (
        ("script", SCRIPT),
        ("helper", ""),
        ("qtorch", "raise SystemExit('the real one')"),
    ):
        (tmp_path / "work" / f"{name}.py").write_text(text, "utf-8")
    command = [
        sys.executable,
        "-m",
        "qfast.compat",
        "--fixed-point-ties",
        "away",
        "work/script.py",
        "--",
        "-h",
    ]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=100
    )
    assert (result.stdout, result.returncode) == ("['--', '-h'] 1.0 1.0\n", 7), result.stderr


@pytest.mark.slowest
def test_install_is_repeatable_but_must_come_first(tmp_path):
    code = """
        import sys, types, qfast.compat
        qfast.compat.install(), qfast.compat.install()
        import qtorch.optim
        print(qtorch.optim.OptimLP is qfast.compat.qtorch.optim.OptimLP)
        sys.modules["qtorch"] = types.SimpleNamespace(__file__="elsewhere")
        try:
            qfast.compat.install()
        except RuntimeError as error:
            print(error)
    """
    assert run_python(code, tmp_path).startswith("True\nthe real qtorch is already imported")
