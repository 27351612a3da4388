import json
import os
from dataclasses import fields

import numpy as np
import pytest
import torch

import qfast
from qfast import Accumulator, Cast, Codebook, Delayed, Learned, Policy, Scaled, Static
from tests.support.helpers import ROOT

INT4 = Scaled("uint4", 64, scale="float16", rule="minmax", search=(1, 0.95))
POLICIES = {
    "z*": Policy(
        input=Cast("e4m3", scale=Static("percentile", 99.9, sync=False)),
        weight=INT4,
        output=Cast("mxfp8", "toward_zero", axis=0),
        grad_output=Cast("e5m2", scale=Delayed(4)),
        grad_input=Cast("e5m2", "stochastic", random_bits=8, scale=Delayed(), overflow="standard"),
        grad_weight=Cast("nvfp4", tensor_scale=0.1),
        bias=Cast("int8", scale=Learned(scale_gradient=True), zero_point=3),
        accumulator=Accumulator("float16", "toward_zero", chunk=8),
        ops=("linear", "norm"),
        hadamard=16,
        hadamard_seed=2**64 - 1,
        skip=("attention", "bilinear"),
    ),
    "*": None,
    '=1+1 "é" 007\n\ud800': Policy(
        weight=Cast("int4", scale=torch.tensor([[0.1, 0.3]]).bfloat16(), block=16),
        query=Cast("uint8", scale=np.array([0.1, 1e-30]), zero_point=torch.tensor([1, 2])),
        key=Cast("nvfp4", tensor_scale=Static()),
        value=Codebook([0.1, -0.0, -1 / 3, 2]),
        probabilities="posit(9,1)",
        rotation=32,
    ),
    "a": Policy("e4m3", "e4m3", accumulator=qfast.tensor_core("h100", promote=128)),
    "b": Policy(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policies.json"


def test_every_field_and_option_comes_back_in_order(path):
    policies = [policy for policy in POLICIES.values() if policy]
    casts = [cast for policy in policies for cast in policy._casts()]
    for cls, each, plain in ((Policy, policies, Policy()), (Cast, casts, Cast("e4m3"))):
        unused = {
            field.name
            for field in fields(cls)
            if all(repr(getattr(x, field.name)) == repr(getattr(plain, field.name)) for x in each)
        }
        assert unused <= {"generator", "dtype"}  # one is refused, and a Policy takes no dtype
    qfast.save_policies(POLICIES, path)
    loaded = qfast.load_policies(str(path))
    assert list(loaded.items()) == list(POLICIES.items())
    assert list(loaded.values())[2].weight.scale.dtype == torch.bfloat16
    qfast.save_policies(POLICIES["a"], path)
    assert qfast.load_policies(path) == POLICIES["a"]


def test_version_1_still_loads():
    loaded = qfast.load_policies(ROOT / "tests/stored/policies-1.json")
    assert list(loaded.items()) == list(POLICIES.items())


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(weight=lambda x, axis: x), "'fc': weight: the function <lambda>"),
        (Policy(Cast("e4m3", "stochastic", generator=torch.Generator())), "input: .* generator"),
        (Policy(output=Cast("e4m3", scale=torch.ones(1, requires_grad=True))), "scale: .*gradient"),
        (Policy(Cast("e4m3", scale=torch.ones(1, device="meta"))), "ordinary tensor"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(policy, message, path):
    path.write_text("earlier", "utf-8")
    with pytest.raises(ValueError, match=message):
        qfast.save_policies({"fc": policy}, path)
    assert path.read_text("utf-8") == "earlier"


def test_an_interrupted_save_leaves_the_earlier_file(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    qfast.save_policies(Policy("e4m3"), path)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        qfast.save_policies(Policy("e5m2"), path)
    assert qfast.load_policies(path) == Policy("e4m3")
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_editors_and_json_tools_save_it(encoding, path):
    qfast.save_policies(POLICIES, path)
    text = json.dumps(json.loads(path.read_bytes()), indent="\t", sort_keys=True)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert list(qfast.load_policies(path).items()) == list(POLICIES.items())


def rules(*policies):
    listed = ",".join(f'{{"pattern": "fc", "policy": {policy}}}' for policy in policies)
    return f'{{"kind": "qfast policies", "version": 1, "rules": [{listed}]}}'


def scale(text):
    return rules(f'{{"input": {{"format": "e4m3", "scale": {text}}}}}')


MISTAKES = {
    "rule 1, for 'fc': unknown key 'wieght'. Did you mean 'weight'": rules('{"wieght": "e4m3"}'),
    "weight: unknown format 'mxfp5'": rules('{"weight": "mxfp5"}'),
    "the key 'weight' is given twice": rules('{"weight": "e4m3", "weight": "e5m2"}'),
    "rule 2, for 'fc': an earlier rule has the same pattern": rules("null", "{}"),
    "Did you mean 'rounding'": rules('{"input": {"format": "e4m3", "round": "stochastic"}}'),
    "the key 'format' is missing": rules('{"input": {}}'),
    "expected a format in quotes": rules('{"input": 8}'),
    "ops: expected a list": rules('{"ops": {"linear": false}}'),
    "or null with no quotes, got 'None'": rules('"None"'),
    "unknown kind 'statik'": scale('{"kind": "statik"}'),
    "Did you mean 'steps'": scale('{"kind": "delayed", "step": 4}'),
    "scale: expected a number": scale('"0,5"'),
    "scale must be positive": scale("NaN"),
    "int8 does not hold the value 1.5": scale('{"kind": "tensor", "dtype": "int8", "values": 1.5}'),
    "not strict JSON.* line 1": rules('{"weight": "e4m3",}'),
    "cut short": rules("{}")[:-5],
    "the list is empty": rules(),
    "version 2, .* Upgrade qfast": rules("{}").replace("1", "2"),
    '"version" must be': rules("{}").replace("1", "true"),
    'lacks "kind"': "{}",
    "and has 'qfast model' there": '{"kind": "qfast model"}',
    "it is empty": "",
    "nested too deeply": "[" * 100_000,
    "not UTF-8": rules('{"weight": "é"}'),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_place(message, path):
    path.write_bytes(MISTAKES[message].encode("cp1252"))
    with pytest.raises(ValueError, match=rf"policies\.json: .*{message}"):
        qfast.load_policies(path)
