"""The `qfast` layout, and what both layouts do to a folder."""

import copy
import os
import shutil
import warnings

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Codebook, Delayed, Learned, Policy, Scaled, Static
from tests.support.helpers import ROOT, assert_same_bits, normal

safetensors = pytest.importorskip("safetensors.torch")

X = normal(4, 64)
LAYOUTS = ("qfast", "compressed-tensors")


def mlp(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 8))
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(normal(*parameter.shape, seed=seed))
    return model.to(dtype)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(32, 6, 3)
        self.experts = nn.Parameter(normal(3, 32, 8) * torch.tensor([1, 5, 25]).view(3, 1, 1))
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.second.weight = self.first.weight
        self.register_buffer("count", torch.tensor(7))

    def forward(self, x):
        x = self.second(self.first(x))
        return self.conv(x.T).sum() + sum((x @ self.experts[e]).sum() for e in (0, 1, 2))


def assert_same_state(got, expected):
    assert sorted(got) == sorted(expected)
    for name, x in expected.items():
        assert (type(got[name]), got[name].dtype) == (torch.Tensor, x.dtype)
        assert_same_bits(got[name], x)


def after_rounding(model, policies, x):
    model = copy.deepcopy(model)
    qfast.round_weights(model, policies, x)
    return model.state_dict()


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "fmt",
    [
        "nvfp4",
        "posit(5,1)",
        "float(8,30)",
        Scaled("uint3", 16, scale="float16", rule="minmax"),
        Scaled(Codebook([-1, -0.3, 0.2, 1]), "channel", scale="float32", rule="absmax"),
        Cast("uint8", "toward_zero", scale=0.3, zero_point=100),
    ],
    ids=str,
)
def test_any_format_comes_back_as_round_weights_writes_it(fmt, tmp_path):
    model, policy, x = Mixed(), Policy(weight=fmt), normal(5, 32)
    before = copy.deepcopy(model.state_dict())
    qfast.save_model(model, policy, tmp_path, "qfast", batch=x)
    assert_same_state(qfast.load_weights(tmp_path), after_rounding(model, policy, x))
    assert_same_state(model.state_dict(), before)
    assert qfast.load_policies(tmp_path) == policy


def test_a_layer_of_an_unknown_class_needs_a_batch_or_its_packed_weight(tmp_path):
    model, policy = Mixed(), Policy(weight="mxfp4")
    with pytest.raises(ValueError, match=r"'experts'\. Give a batch"):
        qfast.save_model(model, policy, tmp_path, "qfast")
    packed = {"experts": qfast.pack(model.experts, "mxfp4", axis=-2)}
    with pytest.warns(UserWarning, match="are not the model's"):
        qfast.save_model(model, policy, tmp_path, "qfast", packed)
    assert_same_state(qfast.load_weights(tmp_path), after_rounding(model, policy, normal(5, 32)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_weights_are_written_unchanged(layout, tmp_path):
    model, policy = mlp(torch.bfloat16), Policy(weight="nvfp4")
    packed = qfast.pack(model[0].weight.float(), "nvfp4", "toward_zero", tensor_scale=2**-8)
    with pytest.warns(UserWarning, match="are not the model's"):
        qfast.save_model(model, policy, tmp_path, layout, {"0.weight": packed})
    expected = after_rounding(model, policy, X.bfloat16())
    assert not torch.equal(expected["0.weight"], packed.unpack().bfloat16())
    expected["0.weight"] = packed.unpack().bfloat16()
    assert_same_state(qfast.load_weights(tmp_path), expected)
    stored = safetensors.load_file(tmp_path / "model.safetensors")
    key = "0.weight" if layout == "qfast" else "0.weight_packed"
    assert torch.equal(stored[key].flatten(), packed.data)


@pytest.mark.parametrize(
    ("name", "packed", "message"),
    [
        ("9.weight", qfast.pack(normal(32, 64), "mxfp4"), "not in the model"),
        ("0.weight", qfast.pack(normal(64, 32), "mxfp4"), "its shape is"),
        ("0.weight", qfast.pack(normal(32, 64), "nvfp4"), "its policy asks for mxfp4"),
        ("0.weight", qfast.pack(normal(32, 64), "mxfp4", axis=0), "along axis 0"),
        ("2.weight", qfast.pack(normal(8, 32), "mxfp4"), "no policy rounds"),
    ],
)
def test_packed_weights_must_fit_the_policies(name, packed, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        qfast.save_model(mlp(), {"0": Policy(weight="mxfp4")}, tmp_path, "qfast", {name: packed})
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "cast",
    [
        *(Cast("int4", scale=kind) for kind in (Static("mse"), Delayed(), Learned())),
        Cast("nvfp4", tensor_scale=Static()),
    ],
    ids=repr,
)
def test_scales_with_state_come_back(cast, tmp_path):
    model, x = Mixed().eval(), normal(5, 32)
    policy = Policy(Cast("e4m3", scale=Static()), cast)
    with pytest.raises(ValueError, match="not being simulated"):
        qfast.save_model(model, policy, tmp_path, "qfast", batch=x)
    with qfast.simulate(model, policy) as sim:
        with pytest.raises(ValueError, match=r"sim\.calibrate first"):
            qfast.save_model(model, policy, tmp_path, "qfast", batch=x)
        sim.calibrate([x])
        qfast.save_model(model, policy, tmp_path, "qfast", batch=x)
        expected, state = model(x), sim.state_dict()
    fresh = Mixed().eval()
    fresh.load_state_dict(qfast.load_weights(tmp_path))
    for e, suffix in enumerate(("", "+256", "+512")):
        (own,) = (x for name, x in state.items() if name.startswith(f"/experts{suffix}/weight/"))
        scale = float(own.max() / 7 if own.ndim else own)
        rounded = cast._given(scale)(model.experts[e], axis=0)
        assert_same_bits(fresh.experts[e], rounded)
    with qfast.simulate(fresh, qfast.load_policies(tmp_path)) as sim:
        sim.load_state_dict(safetensors.load_file(tmp_path / "qfast-scales.safetensors"))
        assert_same_state(sim.state_dict(), state)
        assert torch.equal(fresh(x), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_models_own_tensors_may_have_the_names_of_a_schemes(layout, tmp_path):
    model, policy = mlp(torch.bfloat16), {"0": Policy(weight="mxfp4")}
    for name in ("q_scale", "output_scale", "weight_scale"):
        model[1].register_buffer(name, normal(4))
    model[2].register_buffer("input_scale", normal(1))
    model.register_buffer("used_blocks", torch.arange(3))
    qfast.save_model(model, policy, tmp_path, layout)
    assert_same_state(qfast.load_weights(tmp_path), after_rounding(model, policy, X.bfloat16()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rotated_weight_is_refused_with_advice_that_works(layout, tmp_path):
    with pytest.raises(ValueError, match=r"after a rotation.*\. Leave rotation out"):
        qfast.save_model(mlp(), Policy(weight="mxfp4", rotation=32), tmp_path, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_of_gptq_come_back(layout, tmp_path):
    model, policy = mlp(torch.bfloat16), STORED_POLICIES["2"]
    packed = qfast.gptq(model, policy, [normal(128, 64).bfloat16()])
    qfast.save_model(model, policy, tmp_path, layout, packed)
    assert_same_state(qfast.load_weights(tmp_path), model.state_dict())


STORED_POLICIES = {
    "0": Policy(Cast("e4m3", scale=Static()), "nvfp4"),
    "2": Policy(weight=Scaled("uint4", 16, scale="bfloat16", rule="minmax")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_version_1_still_loads(layout):
    folder = ROOT / f"tests/stored/model-{layout}-1"
    expected = torch.load(ROOT / "tests/stored/model-weights-1.pt", weights_only=True)
    assert_same_state(qfast.load_weights(folder), expected["weights"])
    assert qfast.load_policies(folder) == STORED_POLICIES
    if layout == "qfast":
        with qfast.simulate(mlp(), STORED_POLICIES) as sim:
            sim.load_state_dict(safetensors.load_file(folder / "qfast-scales.safetensors"))
            assert_same_state(sim.state_dict(), expected["scales"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_that_stops_at_any_step_leaves_a_whole_one(layout, tmp_path, monkeypatch):
    """At each step the folder is copied, as a killed process would leave it, and then Ctrl-C."""
    model, folder = mlp(torch.bfloat16), tmp_path / "model"
    old, new = Policy(weight="mxfp4"), Policy(weight="mxfp8")
    states = {policy: after_rounding(model, policy, X.bfloat16()) for policy in (old, new)}
    qfast.save_model(model, old, folder)
    (folder / "notes.txt").write_text("mine", "utf-8")
    before, steps = contents(folder), [0, 0]

    def counted(function):
        def call(*args, **kwargs):
            steps[0] += 1
            if steps[0] == steps[1]:
                shutil.copytree(folder, tmp_path / f"killed-{steps[1]}")
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    while qfast.load_policies(folder) == old:
        assert contents(folder) == before
        steps[:] = 0, steps[1] + 1
        with monkeypatch.context() as patch:
            for name in ("fsync", "link", "replace", "unlink"):
                patch.setattr(os, name, counted(getattr(os, name)))
            with pytest.raises(KeyboardInterrupt):
                qfast.save_model(model, new, folder, layout)
    assert steps[1] > 12
    for killed in tmp_path.glob("killed-*"):
        with warnings.catch_warnings(action="ignore"):
            assert_same_state(qfast.load_weights(killed), states[qfast.load_policies(killed)])
        qfast.save_model(model, new, killed, layout)
        assert contents(killed) == contents(folder)
    assert contents(folder)["notes.txt"] == b"mine"


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model.safetensors.index.json", "config.json"]
)
def test_another_programs_file_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}', "utf-8")
    with pytest.raises(FileExistsError, match=f"{name} is not from save_model"):
        qfast.save_model(mlp(torch.bfloat16), Policy(weight="mxfp4"), tmp_path)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


def test_weights_that_replaced_an_earlier_save_are_kept_too(tmp_path):
    qfast.save_model(mlp(), Policy(weight="mxfp4"), tmp_path, "qfast")
    safetensors.save_file(mlp().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match=r"model\.safetensors is not from"):
        qfast.save_model(mlp(), Policy(weight="mxfp4"), tmp_path, "qfast")


def test_a_model_that_is_not_in_memory_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"0\.weight, which is not an ordinary tensor"):
        qfast.save_model(mlp().to("meta"), Policy(weight="mxfp4"), tmp_path, "qfast")
