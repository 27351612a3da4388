"""What a release wrote must open in every later one. The files in stored/ are never rewritten."""

import json
import os
import pickle

import pytest
import torch

import qfast
from qfast import Cast, Delayed, Learned, Policy, Static
from qfast._cli import main
from qfast.compat.qtorch.optim import OptimLP
from qfast.compat.qtorch.quant import fixed_point_quantize

from .support import pickled
from .support.helpers import ROOT, assert_same_bits, run_python
from .training import released_pickles

STORED = ROOT / "tests/stored"


def load(name):
    return torch.load(STORED / name, weights_only=True)


def test_format_text():
    for text, facts in json.loads((STORED / "format-text-1.json").read_bytes()).items():
        fmt = qfast.get_format(text)
        rounded = qfast.quantize(torch.tensor([[0.3, -4.25], [1e3, 1e-3]]), fmt)
        assert [fmt.bits, fmt.max, str(rounded.tolist())] == facts


def test_packed_tensors():
    stored = load("packed-1.pt")
    assert len(stored) == 6
    for state, values in stored:
        assert_same_bits(qfast.Packed.from_state_dict(state).unpack(), values)


def quantized(sgd):
    wide = qfast.Cast("float(6,9)", "stochastic")
    return qfast.optim.QuantizedOptimizer(sgd, "e5m2", "e5m2", wide, wide, loss_scale="dynamic")


def optim_lp(sgd):
    def fixed(fl):
        return lambda x: fixed_point_quantize(x, 16, fl, rounding="nearest")

    return OptimLP(sgd, weight_quant=fixed(3), momentum_quant=fixed(6), acc_quant=fixed(10))


def steps(wrap, weight, state=None):
    """Three of them. The constants are powers of two, so that no machine's arithmetic differs."""
    weight = torch.nn.Parameter(weight.clone())
    optimizer = wrap(torch.optim.SGD([weight], lr=2**-5, momentum=0.5))
    if state:
        optimizer.load_state_dict(state)
    for _ in range(3):
        optimizer.zero_grad()
        getattr(optimizer, "scale", lambda loss: loss)(weight.square().sum() / 8).backward()
        optimizer.step()
    return weight.detach(), optimizer.state_dict()


@pytest.mark.parametrize(
    ("name", "wrap"), [("optimizer-1.pt", quantized), ("optim-lp-1.pt", optim_lp)]
)
def test_optimizer_state(name, wrap):
    stored = load(name)
    weight, state = steps(wrap, stored["weight"], stored["state"])
    assert_same_bits(weight, stored["later weight"])
    assert_same_bits(state["state"][0]["momentum_buffer"], stored["later momentum"])


SCALED_POLICIES = {
    "0": Policy(
        input=Cast("uint8", scale=Static(), zero_point=128),
        weight=Cast("nvfp4", tensor_scale=Static()),
        grad_output=Cast("e5m2", scale=Delayed(4)),
    ),
    "1": Policy(Cast("e4m3", scale=Delayed(4)), Cast("int4", scale=Learned())),
}


def simulated(weights):
    """Diagonal weights leave nothing to sum, so that no machine's arithmetic differs."""
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in weights))
    for layer, diagonal in zip(model, weights, strict=True):
        layer.weight.data = diagonal.diag()
    return model, qfast.simulate(model, SCALED_POLICIES)


def one_step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(x.detach())
    return y.detach(), x.grad


def test_simulation_state():
    stored = load("simulation-1.pt")
    model, sim = simulated(stored["weights"])
    sim.load_state_dict(stored["state"])
    y, grad = one_step(model, stored["x"])
    assert_same_bits(y, stored["y"])
    assert_same_bits(grad, stored["grad"])
    state = sim.state_dict()
    assert len(stored["later scales"]) == 5
    for name, scale in stored["later scales"].items():
        assert_same_bits(state[name], scale)


PICKLES = {name: source for source in (pickled, released_pickles) for name in source.OBJECTS}


@pytest.mark.parametrize("name", PICKLES)
def test_pickles(name):
    data, expected = torch.load(PICKLES[name].FILE, weights_only=True)[name]
    for got, wanted in zip(PICKLES[name].results(name, data), expected, strict=True):
        if isinstance(wanted, torch.Tensor):
            assert_same_bits(got, wanted)
        else:
            assert got == wanted


def test_a_removed_handle_in_a_pickle_does_not_hide_the_newer_simulation():
    stored = torch.load(released_pickles.FILE, weights_only=True)
    model, _ = pickle.loads(stored["simulated model and an old handle"][0])
    with pytest.raises(ValueError, match="already simulated"):
        qfast.simulate(model, qfast.Policy("e4m3"))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="each pickle gets a forked process")
def test_pickles_load_in_a_process_that_has_not_imported_qfast(tmp_path):
    # In these the first thing to be looked up has a private path that is now gone.
    bare = [b"cqfast._quantize\nquantize\n.", b"cqfast._observe.tally\nTally\n."]
    code = f"""
        import os, pickle, sys, torch

        pickles = dict(enumerate({bare!r}))
        for path in {[str(pickled.FILE), str(released_pickles.FILE)]!r}:
            pickles |= {{name: data for name, (data, _) in torch.load(path).items()}}
        for name, data in pickles.items():
            assert "qfast" not in sys.modules
            if not os.fork():
                pickle.loads(data)
                print(name, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0, name
    """
    assert run_python(code, tmp_path).splitlines() == ["0", "1", *PICKLES]


@pytest.mark.parametrize("name", ["vectors-1.hex", "vectors-1.csv"])
def test_vectors(name):
    assert main(["verify", str(STORED / name), "--count", "12"]) == 0


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("conformance-1.json", ["qref against gfloat 0.5.2", "PASSED: no mismatch in"]),
        ("conformance-subject-1.json", ["MISMATCH (overflow)", "nearest_even, overflow=nan"]),
        ("bench-1.json", ["2^20 e4m3 stochastic", "Targets: 0 met"]),
    ],
)
def test_reports(name, facts, tmp_path, capsys):
    assert main(["report", str(STORED / name), "--html", str(tmp_path / "page.html")]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text("utf-8")):
        assert [fact for fact in facts if fact not in text] == []


@pytest.mark.slowest
def test_a_stored_speed_report_is_a_baseline(capsys):
    pytest.importorskip("pytest_benchmark")
    flags = ["--compare", str(STORED / "bench-1.json"), "--tolerance", "1e9"]
    assert main(["bench", "--quick", "--rows", "2^8 e4m3", *flags]) == 0
    assert "0 of 2 rows" in capsys.readouterr().out
