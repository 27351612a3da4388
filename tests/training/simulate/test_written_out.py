"""ops="elementwise" and "reduction", against the same steps with `quantize` after each."""

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Policy
from tests.support.helpers import assert_same_bits

BOTH = ("elementwise", "reduction")
pytestmark = pytest.mark.filterwarnings("ignore:.*has rounded nothing")


def q(x):
    return qfast.quantize(x, "e4m3")


def sample(*shape):
    return torch.randn(shape or (4, 8), generator=torch.Generator().manual_seed(0))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.layer = nn.Parameter(sample(8)), nn.Linear(8, 8)

    def forward(self, x):
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x + self.layer(self.gain * h)

    def by_hand(self, x, e, r):
        h = e(x * e(torch.rsqrt(e(r(e(x.pow(2)).mean(-1, keepdim=True)) + 1e-6))))
        return e(x + self.layer(e(self.gain * h)))


def run(function, policy=None, **options):
    model = Function(function)
    with qfast.simulate(model, policy or Policy(output="e4m3", ops=BOTH), **options) as sim:
        return model(sample()), sim.coverage()


def listed(entries):
    return {(entry.op, entry.function) for entry in entries}


@pytest.mark.parametrize("ops", [BOTH, BOTH[:1], BOTH[1:]])
def test_a_norm_and_a_residual_addition(ops):
    model, x = Block(), sample()
    expected = model.by_hand(x, *(q if op in ops else torch.clone for op in BOTH))
    with qfast.simulate(
        model, {"*": Policy(output="e4m3", ops=ops), "layer": None}, strict=True
    ) as sim:
        for _ in range(2):  # a repeated call takes another way
            assert_same_bits(model(x), expected)
    ran = {("elementwise", name) for name in ("pow", "add", "rsqrt", "mul")}
    ran.add(("reduction", "mean"))
    covered = {each for each in ran if each[0] in ops}
    assert listed(sim.coverage().covered) == covered
    assert listed(sim.coverage().left_out) == ran - covered | {("linear", "linear")}


def test_a_policy_that_does_not_ask_never_reaches_the_handler(monkeypatch):
    monkeypatch.setattr("qfast._training.simulate.modules.interceptor.handle_arithmetic", None)
    model = Block()
    with qfast.simulate(model, Policy(output="e4m3")) as sim:
        model(sample())
    assert listed(sim.coverage().covered + sim.coverage().left_out) == {("linear", "linear")}
    with pytest.raises(TypeError, match="not callable"):
        run(torch.exp)


def augmented(x):
    y = x.clone()
    y[0] **= 2
    return y[0]


FORMS = [
    lambda x: 1.1 - x,
    lambda x: 1.1 / x,
    lambda x: 1.1**x,
    lambda x: -x,
    lambda x: x % 0.7,
    lambda x: torch.add(x, other=x.flip(0), alpha=0.3),
    lambda x: x.clone().mul_(1.1),
    lambda x: torch.special.erf(x),
    lambda x: torch.linalg.vector_norm(x, dim=0),
    lambda x: x.sum(),
    lambda x: x.max(0).values,
    lambda x: torch.var_mean(x, 0)[1],
    augmented,
]


@pytest.mark.parametrize("function", FORMS)
def test_each_form_is_rounded(function):
    y, coverage = run(function)
    assert_same_bits(y, q(function(sample())))
    assert len(listed(coverage.covered)) == 1
    assert coverage.left_out == ()


def test_writes_reach_the_tensor_that_they_name():
    def function(x):
        y, out = x.clone(), torch.empty(0)
        row = y[1]
        assert row.add_(0.3) is row
        assert torch.mul(x, 1.1, out=out) is out
        return y, out

    (y, out), _ = run(function)
    x = sample()
    assert_same_bits(out, q(x * 1.1))
    x[1] = q(x[1] + 0.3)
    assert_same_bits(y, x)


def test_gradients_are_rounded_at_each_result():
    model, x = Function(lambda x: (x * 1.1).exp_()), sample().requires_grad_()
    with qfast.simulate(model, Policy(grad_output="e4m3", ops="elementwise")):
        model(x).backward(sample() * 3)
    assert_same_bits(x.grad, q(q(sample() * 3) * (sample() * 1.1).exp()) * 1.1)


def test_what_is_not_rounded_is_not_claimed():
    def function(x):
        index = (torch.arange(4) * 17 + 1).sum() % 4
        y = x.index_add(0, index[None], x[:1]).index_put((index,), x[0], accumulate=True)
        return torch.fft.fft(x) * 2, y.t().contiguous()

    (_, y), coverage = run(function)
    assert_same_bits(y, function(sample())[1])
    assert coverage.covered == ()
    names = {entry.function for entry in coverage.left_out}
    assert names == {"fft_fft", "mul", "index_add", "index_put"}
    with pytest.raises(ValueError, match="has rounded nothing"):
        run(function, strict=True)


@torch.library.custom_op("written_out::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("written_out::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    total += x @ weight


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("einsum", lambda x: torch.einsum("ij->i", x)),
        ("inner", lambda x: torch.inner(x[0, 0], x)),
        ("cosine_similarity", lambda x: torch.cosine_similarity(x, x.flip(0))),
        ("written_out::triple", triple),
    ],
)
def test_a_function_that_might_have_been_a_product_is_listed(name, function):
    y, coverage = run(lambda x: function(torch.einsum("ij->ji", x)))
    assert_same_bits(y, function(sample().T))
    assert [entry.function for entry in coverage.left_out] == [name]


def test_an_operator_that_returns_nothing_runs_once():
    weight = nn.Parameter(torch.eye(8), requires_grad=False)

    def function(x):
        accumulate(total := torch.zeros(4, 8), x, weight)
        return total

    y, coverage = run(function, Policy("e4m3"))
    assert_same_bits(y, sample())
    assert [entry.function for entry in coverage.left_out] == ["written_out::accumulate"]


def test_a_custom_backward_pass_is_not_claimed():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    _, coverage = run(Twice.apply, Policy(output="e4m3", grad_output="e4m3", ops=BOTH))
    assert [entry.operand for entry in coverage.covered] == ["output"]
    assert "autograd.Function" in coverage.left_out[0].reason


def test_a_product_that_is_written_out_is_still_left_out():
    weight = nn.Parameter(sample(3, 8))
    y, coverage = run(lambda x: (x[:, None] * weight).sum(-1))
    assert_same_bits(y, q(q(sample()[:, None] * weight).sum(-1)))
    assert listed(coverage.left_out) == {("linear", "sum")}
    with pytest.raises(ValueError, match="written out by element"):
        run(lambda x: (x[:, None] * weight).sum(-1), strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: qfast.nn.Quantizer(Cast("int8", scale=qfast.Delayed(2))),
        lambda: qfast.nn.Quantizer("nvfp4", clip_gradient=True),
        lambda: lambda x: qfast.quantize(x, "nvfp4"),
        lambda: lambda x: qfast.pack(x, "nvfp4").unpack(),
    ],
)
def test_the_steps_of_qfast_itself_are_not_rounded(make):
    y, coverage = run(make())
    assert_same_bits(y, make()(sample()))
    assert coverage.covered == ()


def test_blocks_and_scales_with_state():
    y, _ = run(lambda x: (x + 1).sum(), Policy(output="mxfp8", ops=BOTH))
    total = qfast.quantize(sample() + 1, "mxfp8").sum()
    assert_same_bits(y, qfast.quantize(total[None], "mxfp8")[0])

    model, x = Function(lambda x: (x + x) + 100), sample()
    cast = Cast("int8", scale=qfast.Static())
    with qfast.simulate(model, Policy(output=cast, ops=BOTH)) as sim:
        sim.calibrate([x])
        h = qfast.quantize(x + x, "int8", scale=(x + x).abs().max() / 127)
        assert_same_bits(model(x), qfast.quantize(h + 100, "int8", scale=(x + x + 100).max() / 127))


@pytest.mark.slow
def test_compiled_code_rounds_and_lists_the_same():
    def every_form(x):
        return [function(x) for function in FORMS]

    expected, eager = run(every_form)
    model = Function(every_form)
    with qfast.simulate(model, Policy(output="e4m3", ops=BOTH)) as sim:
        results = torch.compile(model, backend="aot_eager", fullgraph=True)(sample())
    for y, each in zip(results, expected, strict=True):
        assert_same_bits(y, each)
    assert len(sim.coverage().covered) == len(eager.covered)
