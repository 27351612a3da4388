"""A role for each operand of attention, and the KV cache, against the same steps made by hand."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from qfast import Cast, Policy, Scaled, observe, quantize, simulate

from ....support.helpers import assert_same_bits, normal
from .test_passes import BLOCKS, Apply, along, passes, wide
from .test_rotation import matrix

OTHER = Scaled("e3m2", 4)
QKV = [wide(2, 4, 6, 8, seed=1), wide(2, 2, 6, 8, seed=2), wide(2, 2, 6, 8, seed=3)]
CAUSAL = Apply(lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True))


def same(x):
    return x


def attend(q, k, v, of_p=same, width=8):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return of_p((q @ k.mT * (1 / width**0.5)).masked_fill(future, -torch.inf).softmax(-1)) @ v


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-13)


def run(policy, model=CAUSAL, inputs=QKV):
    with simulate(model, policy, strict=True) as sim:
        return model(*inputs), sim.coverage()


def test_each_role_rounds_its_own_operand_and_no_other():
    q, k, v = QKV
    rest = {"input": "e2m1", "output": "e2m1"}  # attention is not in ops, so these stay out of it
    for roles, expected in (
        ({"query": BLOCKS}, attend(along(q, -1), k, v)),
        ({"key": BLOCKS}, attend(q, along(k, -1), v)),
        ({"value": BLOCKS}, attend(q, k, along(v, -1))),
        ({"probabilities": BLOCKS}, attend(q, k, v, lambda p: along(p, -1))),
        (
            {"value": OTHER, "probabilities": BLOCKS},
            attend(q, k, along(v, -2, OTHER), lambda p: along(p, -1)),
        ),
    ):
        assert_same_bits(run(Policy(**rest, **roles))[0], expected)


def test_the_other_operands_take_input_if_ops_has_attention():
    q, k, v = QKV
    y, coverage = run(Policy(BLOCKS, key=OTHER, ops="attention"))
    assert_same_bits(
        y, attend(along(q, -1), along(k, -1, OTHER), along(v, -2), lambda p: along(p, -1))
    )
    forward = {e.operand: e.cast for e in coverage.covered if e.product == "forward" and e.cast}
    assert forward == dict.fromkeys("QPV", Cast(BLOCKS)) | {"K": Cast(OTHER)}


SHARING = [
    "nvfp4",
    Scaled("e4m3", "tensor", scale="float32", rule="absmax"),
    Scaled("e2m1", "channel", scale="float32", rule="absmax"),
    Scaled("e2m1", (4, 4), scale="e4m3", rule="two_level"),
]


@pytest.mark.parametrize("fmt", [*SHARING, "mxfp4"], ids=str)
def test_a_cache_rounds_each_head_of_each_token_alone(fmt):
    def alone(x):
        return torch.cat([quantize(row[None], fmt, axis=0 if "channel" in str(fmt) else -1)
                          for row in x.flatten(0, 2)]).view_as(x)  # fmt: skip

    q, k, v = QKV
    policy = pickle.loads(pickle.dumps(Policy(key=fmt, value=fmt)))
    y, coverage = run(policy)
    assert_same_bits(y, attend(q, alone(k), alone(v)))
    louder = [torch.cat([x[:, :, :-1], x[:, :, -1:] * 77], 2) for x in QKV]
    assert_same_bits(run(policy, inputs=louder)[0][:, :, :-1], y[:, :, :-1])
    is_changed = fmt != "mxfp4" and "channel" not in str(fmt)
    assert ["one head of one token" in note for note in coverage.notes] == [True] * is_changed
    axes = {(e.operand, e.axis) for e in coverage.covered if e.cast}
    assert axes == {("K", (2,)), ("V", (3,))}  # K is transposed


def test_what_is_no_cache_says_so():
    notes = run(Policy(key="nvfp4", value="mxfp4", probabilities="e4m3"))[1].notes
    assert "the key in nvfp4 shares a scale" in notes[0]
    assert "value in mxfp4 run along the keys" in notes[1]
    for fmt in ("e2m1", "nvfp4"):
        assert "draws afresh" in run(Policy(key=Cast(fmt, "stochastic")))[1].notes[-1]


def test_grouped_heads_share_one_rounding_and_its_scales():
    scale = torch.tensor([0.5, 0.125], dtype=torch.float64).view(2, 1, 1)
    q, k, v = QKV
    y = run(Policy(key=Cast("int4", scale=scale)))[0]
    assert_same_bits(y, attend(q, quantize(k, "int4", scale=scale), v))
    twins = [q[:, ::2].repeat_interleave(2, 1), k, v]
    y = run(Policy(key=Cast("e2m1", "stochastic")), inputs=twins)[0]
    assert_same_bits(y[:, ::2], y[:, 1::2])


@pytest.mark.parametrize("fmt", [BLOCKS, "nvfp4"], ids=str)
def test_the_backward_pass_uses_the_values_in_the_cache(fmt):
    def stored(x):
        rounded = torch.stack([quantize(row, fmt) for row in x.detach().flatten(0, 2)])
        return x + (rounded.view_as(x) - x).detach()

    with simulate(CAUSAL, Policy(key=fmt, value=fmt)):
        got = passes(CAUSAL, *QKV)
    assert_close(got, passes(Apply(lambda q, k, v: attend(q, stored(k), stored(v))), *QKV))


@pytest.mark.parametrize("size", [4, 16])
def test_a_rotated_cache_is_rotated_along_the_head_dimension(size):
    h = torch.block_diag(*[matrix(size, 5)] * max(8 // size, 1))[:8]
    q, k, v = QKV
    y, coverage = run(Policy(key=BLOCKS, value=BLOCKS, rotation=size, hadamard_seed=5))
    assert_close(y, attend(q @ h, along(k @ h, -1), along(v @ h, -1) @ h.T))
    assert coverage.notes == ()
    assert "rotation of P and V" in run(Policy(probabilities="e4m3", rotation=4))[1].notes[0]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_multi_head_attention(need_weights, masked):
    torch.manual_seed(0)
    layer, x = nn.MultiheadAttention(32, 2, batch_first=True).double(), wide(3, 5, 32)
    mask = torch.full((5, 5), -torch.inf, dtype=torch.float64).triu(1) * 1 if masked else None
    projected = x @ layer.in_proj_weight.T + layer.in_proj_bias
    q, k, v = (each.unflatten(-1, (2, 16)).transpose(1, 2) for each in projected.chunk(3, -1))
    scores = along(q, -1, OTHER) @ along(k, -1).mT / 4
    p = (scores + mask if masked else scores).softmax(-1)
    expected = layer.out_proj((p @ along(v, -1)).transpose(1, 2).flatten(2))
    with simulate(layer, Policy(query=OTHER, key=BLOCKS, value=BLOCKS), strict=True) as sim:
        for _ in range(2):
            assert_close(layer(x, x, x, need_weights=need_weights, attn_mask=mask)[0], expected)
    assert {e.operand for e in sim.coverage().covered if e.cast} == set("QKV")


def test_observe_sees_what_the_cache_rounds():
    with simulate(CAUSAL, Policy(key="nvfp4", value=BLOCKS)), observe(CAUSAL) as seen:
        CAUSAL(*QKV)
    errors = {r["role"]: r["relative_error"] for r in seen.records() if r["in_use"]}
    k, v = QKV[1].flatten(0, 2), QKV[2]
    by_rows = torch.stack([quantize(row, "nvfp4") for row in k])
    assert errors == pytest.approx(
        {
            "K": float((by_rows - k).norm() / k.norm()),
            "V": float((along(v, -1) - v).norm() / v.norm()),
        }
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled():
    torch.compiler.reset()
    with simulate(CAUSAL, Policy(key="nvfp4", value=BLOCKS, rotation=4), strict=True):
        got = passes(torch.compile(CAUSAL, fullgraph=True, backend="eager"), *QKV)
        assert_close(got, passes(CAUSAL, *QKV))


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4"])
def test_generate_gives_the_logits_of_one_pass_over_the_whole_text(fmt):
    from ....support.transformers_models import TOKENS, tiny

    model = tiny("llama")[0].double().eval()
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with simulate(model, Policy(key=fmt, value=fmt, skip="matmul"), strict=True):
        made = model.generate(TOKENS[:1, :5], max_new_tokens=4, min_new_tokens=4, **options)
        whole = model(made.sequences[:, :-1]).logits[:, 4:].float()
    torch.testing.assert_close(torch.stack(made.logits, 1), whole, rtol=0, atol=1e-6)
    assert (model(made.sequences[:, :-1]).logits[:, 4:] - whole).abs().max() > 1e-4


class Mixed(nn.Module):
    """One attention that can be taken apart, and one that is written out."""

    def __init__(self):
        super().__init__()
        self.fused, self.written = Apply(sdpa), Apply(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)

    def forward(self, x):
        return self.written(self.fused(x, x, x), x, x)


@pytest.mark.parametrize("options", [{}, {"skip": "matmul"}, {"input": "e4m3", "ops": "matmul"}])
def test_attention_that_is_written_out_is_never_passed_over(options):
    model, x, policy = Mixed(), normal(2, 5, 8), Policy(key="e4m3", **options)
    with simulate(model, policy) as sim, pytest.warns(UserWarning, match="written out.*sdpa"):
        model(x)
    (entry,) = [e for e in sim.coverage().left_out if e.op == "attention"]
    assert entry.module == "written"
    assert "cannot be told apart" in entry.reason
    with pytest.raises(ValueError, match=r"written.*sdpa"), simulate(model, policy, strict=True):
        model(x)
    with simulate(model, {"*": policy, "written": None}, strict=True):
        model(x)


def test_transformers_eager_attention_names_its_cure():
    from ....support.transformers_models import TOKENS, tiny

    model = tiny("llama", attn_implementation="eager")[0]
    names_the_cure = pytest.warns(UserWarning, match='attn_implementation="sdpa"')
    with simulate(model, Policy(weight="mxfp4", key="e4m3")) as sim, names_the_cure:
        model(TOKENS)
    missed = [e.module for e in sim.coverage().left_out if e.op == "attention"]
    assert missed == ["model.layers.0.self_attn"]


def test_roles_that_meet_no_attention_are_reported():
    layer = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="ran no attention"):
        run(Policy(weight="e4m3", value="e4m3"), layer, [normal(8)])
    with pytest.raises(ValueError, match="skip has 'attention'"):
        Policy(key="e4m3", skip="attention")
    with pytest.warns(UserWarning, match="key: axis=-2 is ignored"):
        Policy(key=Cast("mxfp4", axis=-2))
