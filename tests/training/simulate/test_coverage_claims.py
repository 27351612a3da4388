"""A strict run that ends, and what coverage lists, are claims. Here each is made to fail."""

import contextlib
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Cast, Policy, simulate
from qfast._training.simulate.policies.names import is_product

from ...support.helpers import assert_same_bits, normal
from ...support.models import TOKENS, LanguageModel
from .test_weight_origins import Does

X = normal(4, 4)
WEIGHTS = Policy(weight="e2m1")


@torch.library.custom_op("qfast_tests::kernel", mutates_args=())
def kernel(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


def with_a_layer(function):
    """The layer gives the pattern something to round."""
    members = {"layer": nn.Linear(4, 4), "w": nn.Parameter(normal(4, 4))}
    return Does(lambda m, x: function(m.layer(x), m.w), **members)


UNROUNDABLE = {
    "bilinear": lambda x, w: functional.bilinear(x, x, w[None]),
    "einsum": lambda x, w: torch.einsum("ij,jk,kl", x, w * 2, x),
    "linalg_multi_dot": lambda x, w: torch.linalg.multi_dot([x, w, x]),
    "cdist": torch.cdist,
    "_addmm_activation": lambda x, w: torch._addmm_activation(x, x, w),
    "sum": lambda x, w: (x[..., None] * w).sum(1),
    "mean": lambda x, w: (x[..., None] * w).double().transpose(1, 2).clone().mean(2),
    "cosine_similarity": lambda x, w: functional.cosine_similarity(x[:, None], w[None], -1),
    "qfast_tests::kernel": kernel,
}


@pytest.mark.parametrize("function", UNROUNDABLE)
def test_a_product_that_cannot_be_rounded_is_refused_or_listed(function):
    model = with_a_layer(UNROUNDABLE[function])
    with simulate(model, WEIGHTS) as simulation:
        expected = model(X)
    coverage = simulation.coverage()
    assert [entry.function for entry in coverage.left_out] == [function]
    assert coverage.unrounded == ("w",)
    assert "ran unrounded: w." in str(coverage)
    # Skipping products of activations is no excuse for one with a weight.
    policy = Policy(weight="e2m1", skip="matmul")
    with simulate(model, policy, strict=True), pytest.raises(ValueError, match="covered") as error:
        model(X)
    advised = eval(re.search("skip=(.*)", str(error.value))[1])
    with simulate(model, Policy(weight="e2m1", skip=advised), strict=True) as simulation:
        assert_same_bits(model(X), expected)
    assert simulation.coverage().unrounded == ()


@pytest.mark.slow
def test_the_compiler_passes_over_none_of_them():
    torch.compiler.reset()
    functions = {name: f for name, f in UNROUNDABLE.items() if "::" not in name}
    model = with_a_layer(lambda x, w: [function(x, w) for function in functions.values()])
    with simulate(model, WEIGHTS) as simulation, torch.no_grad():
        torch.compile(model, fullgraph=True, backend="eager")(X)
    assert [entry.function for entry in simulation.coverage().left_out] == list(functions)


def test_every_product_of_aten_is_known_as_one():
    names = {
        name.partition("::")[2].partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }
    suspects = {name for name in names if re.search("mm|linear|conv|attention|rnn|lstm|gru", name)}
    harmless = "gamma|upsample|convert|weight$|pack$|_use_|backend|cumm|dummy|hamming"
    assert [
        name for name in suspects if not is_product(name) and not re.search(harmless, name)
    ] == []
    assert not any(map(is_product, ("upsample_linear1d", "lgamma", "cummax", "add", "sum")))


@pytest.mark.parametrize(
    ("policy", "unrounded"),
    [
        (WEIGHTS, ("1.weight_ih_l0", "1.weight_hh_l0")),
        (Policy(weight="e2m1", skip="recurrent"), ()),
        (Policy(weight="e2m1", ops=("linear", "recurrent")), ()),
        (Policy(input="e2m1"), ()),
    ],
)
def test_unrounded_has_only_what_a_policy_asks_to_round(policy, unrounded):
    model = nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4))
    with simulate(model, policy) as simulation:
        model(X)
    assert simulation.coverage().unrounded == unrounded


def test_a_weight_that_its_parent_multiplies_is_named():
    model = Does(lambda m, x: x @ m.layer.weight.T, layer=nn.Linear(4, 4))
    with simulate(model, {"*": None, "layer": WEIGHTS}) as simulation:
        model(X)
    assert simulation.coverage().unrounded == ("layer.weight",)
    warns = pytest.warns(UserWarning, match=r"no product rounded layer\.weight")
    with simulate(model, {"*": None, "layer": WEIGHTS}, strict=True), warns:
        model(X)


def test_a_call_from_outside_the_forward_is_noted():
    model = with_a_layer(torch.matmul)
    with simulate(model, WEIGHTS, strict=True) as simulation:
        model(X)
        assert simulation.coverage().notes == ()
        with pytest.warns(UserWarning, match="any product with w there is not seen"):
            model.layer(X) @ model.w
    assert "outside the model's forward, first layer" in str(simulation.coverage())


def test_a_weight_that_leaves_torch_is_named():
    hidden = Does(lambda m, x: torch.from_numpy(x.numpy() @ m.w.numpy()), w=nn.Parameter(X.clone()))
    model = nn.Sequential(
        nn.Linear(4, 4), hidden, torch.jit.script(nn.Linear(4, 4))
    ).requires_grad_(False)
    with simulate(model, WEIGHTS) as simulation:
        model(X)
    assert simulation.coverage().unrounded == ("1.w", "2.weight")


class Multiplies(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T, x.T @ gradient


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_backward_pass_of_a_custom_function_is_not_claimed(compiled):
    torch.compiler.reset()
    model = with_a_layer(lambda x, w: Multiplies.apply(x, w))
    with simulate(model, WEIGHTS) as simulation:
        y = (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(X)
        assert_same_bits(y, model.layer(X) @ qfast.quantize(model.w, "e2m1"))
    y.backward(torch.eye(4))
    assert_same_bits(model.layer.bias.grad, model.w.T.contiguous().sum(0))
    coverage = simulation.coverage()
    claimed = {entry.product for entry in coverage.covered if not entry.module}
    if compiled and torch.__version__ < "2.11":  # it forgets what happened in there
        assert claimed == set()
    else:
        assert claimed == {"forward"}
        assert "custom autograd.Function" in coverage.left_out[0].reason
    with simulate(model, WEIGHTS, strict=True):
        with torch.no_grad():
            model(X)
        with pytest.raises(ValueError, match="custom autograd"):
            model(X)


IDLE = [
    {"*": None, "mlp": Policy(output="e2m1", ops="norm", skip="linear")},
    {"*": None, "block": Policy(weight="e2m1", ops="attention", skip="linear")},
    {"*": None, "head": Policy(bias="e2m1")},
]


@pytest.mark.parametrize(
    ("policies", "compiled"),
    [*((each, False) for each in IDLE), pytest.param(IDLE[0], True, marks=pytest.mark.slowest)],
)
def test_a_pattern_that_rounds_nothing(policies, compiled):
    torch.compiler.reset()
    model, idle = LanguageModel(), f"pattern '{[*policies][-1]}' has rounded nothing"
    run = torch.compile(model, backend="eager") if compiled else model
    with simulate(model, policies) as simulation:
        with pytest.warns(UserWarning, match=idle):
            run(TOKENS)
        with warnings.catch_warnings(action="error"):
            run(TOKENS)
    assert idle in str(simulation.coverage())
    with simulate(model, policies, strict=True), pytest.raises(ValueError, match=idle):
        run(TOKENS)


@pytest.mark.filterwarnings("ignore:.*called from outside")
def test_a_pattern_is_judged_once_the_whole_model_has_run_or_at_the_end():
    model = LanguageModel()
    with simulate(model, Policy(weight="e2m1", skip="attention"), strict=True):
        model.embed(TOKENS)
        model(TOKENS)
    with pytest.raises(ValueError, match="rounded nothing"), simulate(model, WEIGHTS, strict=True):
        model.embed(TOKENS)
    assert "forward" not in vars(model)
    with simulate(model, {"*": None, "head": WEIGHTS}, strict=True):
        model.embed(TOKENS)


def test_skip():
    assert Policy(skip="conv").ops == ("linear",)
    assert "skip=('attention',)" in repr(Policy(skip=["attention"]))
    with pytest.raises(ValueError, match="both ops and skip"):
        Policy(ops=("linear", "attention"), skip="attention")
    for name in ("norm", "atention", 3):
        with pytest.raises(ValueError, match="skip takes"):
            Policy(skip=[name])


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"weight": Cast("mxfp4", axis=0)}, "weight: axis=0 is ignored"),
        ({"grad_output": Cast("mxfp4", axis=1)}, "grad_output: axis=1 is ignored"),
        ({"grad_output": Cast("mxfp4", axis=1), "ops": "norm"}, None),
        ({"output": Cast("mxfp4", axis=0)}, None),
        ({"weight": qfast.Scaled("uint4", 128, scale="float32", rule="absmax")}, "negative"),
        ({"weight": Cast("uint4", scale=0.1, zero_point=8), "input": "uint4"}, None),
    ],
)
def test_a_cast_that_will_not_do_what_it_says_warns(options, warning):
    expects = pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext()
    with warnings.catch_warnings(action="error"), expects:
        Policy(**options)


@pytest.mark.parametrize(
    ("policy", "leaks"),
    [
        (Policy("nvfp4"), True),
        (Policy("mxfp4", ops="attention"), True),
        (Policy("mxfp4", "nvfp4"), False),
        (Policy("e4m3", ops=("linear", "attention")), False),
    ],
)
def test_coverage_says_when_later_tokens_change_earlier_results(policy, leaks):
    def causal(m, x):
        x = m.layer(x)
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    torch.manual_seed(0)
    model, x = Does(causal, layer=nn.Linear(32, 32)), normal(1, 8, 32)
    with simulate(model, policy) as simulation:
        first, second = model(x), model(torch.cat([x[:, :7], 77 * x[:, 7:]], 1))
    noted = "later tokens change earlier" in str(simulation.coverage())
    assert (not torch.equal(first[:, :7], second[:, :7])) == noted == leaks


@pytest.mark.parametrize(("fmt", "again"), [("nvfp4", True), ("posit16", True), ("mxfp8", False)])
def test_coverage_says_when_the_dtype_rounds_operands_again(fmt, again):
    layer, weight = nn.Linear(32, 32), qfast.quantize(normal(32, 32), fmt)
    with simulate(layer, Policy(weight=fmt)) as simulation, torch.autocast("cpu"):
        layer(weight)
    noted = "rounded again" in str(simulation.coverage())
    assert (not torch.equal(weight.bfloat16().float(), weight)) == noted == again
