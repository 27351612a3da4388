"""Experts, recurrent layers and jagged tensors, against the same work done by plain layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import qfast
from qfast import Policy, quantize, simulate

from ....support.helpers import assert_same_bits, normal
from .test_passes import Apply, assert_equal, passes, wide

FORMATS = ["scaled(e2m1,4)", "scaled(e2m1,tensor)", "scaled(e2m1,(3,4))"]


def uneven(*shape, seed=0):
    """Each index of the first dimension has another size, so that a shared scale would show."""
    return normal(*shape, seed=seed) * 2.0 ** (torch.arange(shape[0]) % 5).view(
        -1, *[1] * (len(shape) - 1)
    )


def simulated_passes(function, fmt, x, w):
    model = Apply(function, w)
    with simulate(model, Policy(fmt, fmt, grad_output=fmt), strict=True) as simulation:
        results = passes(model, x)
    assert simulation.coverage().unrounded == ()
    return results


ENDS = torch.tensor([5, 5, 12, 15], dtype=torch.int32)
GROUPS = [slice(0, 5), slice(5, 5), slice(5, 12), slice(12, 15)]
# Each form of a stack's product, the same as a loop over the experts, and the input's shape.
STACKED = {
    "grouped rows": (
        lambda x, w: functional.grouped_mm(x, w, offs=ENDS),
        lambda x, w: torch.cat([x[rows] @ w[e] for e, rows in enumerate(GROUPS)]),
        (15, 12),
    ),
    "grouped columns": (
        lambda x, w: torch._grouped_mm(w.mT, x, ENDS),
        lambda x, w: torch.cat([w[e].T @ x[:, part] for e, part in enumerate(GROUPS)], 1),
        (12, 15),
    ),
    "grouped stacks": (
        functional.grouped_mm,
        lambda x, w: torch.stack([x[e] @ w[e] for e in range(4)]),
        (4, 6, 12),
    ),
    "bmm": (torch.bmm, lambda x, w: torch.stack([x[e] @ w[e] for e in range(4)]), (4, 6, 12)),
    "baddbmm": (
        lambda x, w: torch.baddbmm(x[:, :1, :1].detach().round(), x, w),
        lambda x, w: torch.stack([x[e] @ w[e] + x[e, 0, 0].detach().round() for e in range(4)]),
        (4, 6, 12),
    ),
    "a shared input": (torch.matmul, lambda x, w: torch.stack([x @ each for each in w]), (6, 12)),
    "einsum": (
        lambda x, w: torch.einsum("tk,ekn->ten", x, w),
        lambda x, w: torch.stack([x @ each for each in w], 1),
        (6, 12),
    ),
}


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("form", STACKED)
def test_each_expert_is_a_matrix_of_its_own(form, fmt):
    together, apart, shape = STACKED[form]
    x, w = uneven(*shape), uneven(4, 12, 10, seed=1)
    assert_equal(simulated_passes(together, fmt, x, w), simulated_passes(apart, fmt, x, w))


def test_rows_past_the_last_group_are_zero_and_a_sum_may_be_grouped():
    x, w = normal(16, 12), normal(4, 12, 8, seed=1)
    y, *_ = simulated_passes(STACKED["grouped rows"][0], "e2m1", x, w)
    assert_equal([y[15], y[:5]], [torch.zeros(8), quantize(x[:5], "e2m1") @ quantize(w[0], "e2m1")])
    w = normal(16, 8, seed=1)
    y, *_ = simulated_passes(lambda x, w: functional.grouped_mm(x.T, w, offs=ENDS), "e2m1", x, w)
    assert_equal(y, [quantize(x[k].T, "e2m1") @ quantize(w[k], "e2m1") for k in GROUPS])


@pytest.mark.slow
def test_grouped_experts_compile():
    torch.compiler.reset()
    model = Apply(
        lambda x, ends, w: functional.grouped_mm(x, w, offs=ends), uneven(4, 16, 8).bfloat16()
    )
    compiled, x = (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        normal(15, 16).bfloat16(),
    )
    with simulate(model, Policy(FORMATS[0], FORMATS[0], grad_output=FORMATS[0]), strict=True):
        for ends in (ENDS, ENDS.clamp(min=11)):
            results = [run(x, ends) for run in (model, compiled)]
            gradients = [torch.autograd.grad(y, model.weight, x[:, :8])[0] for y in results]
            assert_equal([results[0], gradients[0]], [results[1], gradients[1]])


@pytest.mark.parametrize(
    ("use", "shape", "by_hand"),
    [
        (
            lambda x, w: x @ w[:, 1],
            (8, 3, 4),
            lambda w, r: torch.stack([r(m, 0) for m in w.unbind(1)], 1),
        ),
        (
            lambda x, w: x @ w.view(3, 4, 8)[1].T,
            (12, 8),
            lambda w, r: torch.cat([r(m, 1) for m in w.split(4)]),
        ),
        (lambda x, w: x @ w[torch.tensor([4, 0, 2])].T, (5, 8), lambda w, r: r(w, 1)),
        (
            lambda x, w: x @ w[torch.tensor([2])][0].mT.contiguous(),
            (3, 4, 8),
            lambda w, r: torch.stack([r(m, 1) for m in w]),
        ),
    ],
)
def test_round_weights_rounds_the_parts_that_were_not_reached(use, shape, by_hand):
    w, fmt = uneven(*shape), "scaled(e2m1,4,scale=e4m3,rule=two_level)"
    model = Apply(use, w.clone())
    assert qfast.round_weights(model, Policy(weight=fmt), normal(2, 8)) == ["weight"]
    assert_same_bits(model.weight, by_hand(w, lambda m, axis: quantize(m, fmt, axis=axis)))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.spare = nn.Linear(8, 2)

    def forward(self, x):
        return self.experts[1](x)


def test_round_weights_rounds_experts_that_are_modules_and_names_what_it_leaves():
    model = Routed()
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="unrounded.*: spare.weight"):
        names = qfast.round_weights(model, Policy(weight="scaled(e2m1,4)"), normal(8))
    assert sorted(names) == [f"experts.{e}.weight" for e in range(3)]
    for layer, old in zip(model.experts, before.experts, strict=True):
        assert_same_bits(layer.weight, quantize(old.weight, "scaled(e2m1,4)"))
    assert_same_bits(model.spare.weight, before.spare.weight)


def test_round_weights_of_a_lazy_layer_that_is_observed():
    layer = nn.LazyLinear(4)
    with qfast.observe(layer) as stats:
        assert qfast.round_weights(layer, Policy(weight="e2m1"), normal(8)) == ["weight"]
        layer(normal(8))
    assert_same_bits(layer.weight, quantize(layer.weight, "e2m1"))
    assert {record["calls"] for record in stats.records()} == {1}


@pytest.mark.parametrize(
    "use", [lambda i, w: w[i] @ w.T, lambda i, w: (w[i] + i[:, None].float()) @ w.T]
)
def test_round_weights_refuses_a_table_that_is_indexed_by_hand(use):
    model = Apply(use, normal(4, 8))
    with pytest.raises(ValueError, match="share a weight"):
        qfast.round_weights(model, Policy(weight="e2m1"), torch.tensor([1, 2]))
    assert_same_bits(model.weight, normal(4, 8))


def test_round_weights_refuses_an_offloaded_model():
    model = pytest.importorskip("accelerate").cpu_offload(nn.Linear(4, 4), execution_device="cpu")
    with pytest.raises(ValueError, match="offloaded"):
        qfast.round_weights(model, Policy(weight="e2m1"), normal(4))


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 6, 2, bidirectional=True, batch_first=True, dropout=0.25),
    "projected": lambda: nn.LSTM(5, 6, 2, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(5, 6, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 6),
    "relu": lambda: nn.RNN(5, 6, 2, nonlinearity="relu", bias=False),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", RECURRENT)
def test_with_room_for_every_bit_a_recurrent_layer_is_torchs(name, packed):
    """Both round their own sums in float64, so the results are compared in float16."""
    torch.manual_seed(0)
    layer, x = RECURRENT[name]().double(), wide(4, 4, 5).requires_grad_()
    layer.train(not layer.batch_first or packed)

    def run():
        torch.manual_seed(1)
        y, state = layer(
            pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False) if packed else x
        )
        results = [pad_packed_sequence(y)[0] if packed else y, *state]
        total = sum(each.square().sum() for each in results)
        return [t.half() for t in (*results, *torch.autograd.grad(total, [x, *layer.parameters()]))]

    expected = run()
    with simulate(layer, Policy("float64", "float64", ops="recurrent"), strict=True) as simulation:
        assert_equal(run(), expected)
    assert {entry.op for entry in simulation.coverage().covered} == {"recurrent"}


def lstm_by_hand(x, w_ih, w_hh, b_ih, b_hh):
    h = c = x.new_zeros(3, 6)
    for row in x:
        i, f, g, o = (functional.linear(row, w_ih, b_ih) + functional.linear(h, w_hh, b_hh)).chunk(
            4, 1
        )
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


@pytest.mark.parametrize("kind", [nn.LSTM, nn.LSTMCell])
def test_a_recurrent_product_has_every_role(kind):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = kind(5, 6, dtype=torch.float64)

        def forward(self, x, state=None):
            if by_hand:
                return lstm_by_hand(x, *self.parameters())
            for row in x if kind is nn.LSTMCell else ():
                state = self.layer(row, state)
            return state[0] if state else self.layer(x)[0][-1]

    casts = dict.fromkeys(("input", "weight", "grad_output"), FORMATS[0])
    casts |= dict.fromkeys(("output", "grad_input", "grad_weight", "bias"), "e4m3")
    model, results = Recurrent(), []
    for by_hand in (False, True):
        with simulate(
            model, Policy(**casts, ops="linear" if by_hand else "recurrent"), strict=True
        ):
            results.append(passes(model, wide(4, 3, 5)))
    assert_equal(*results)


LENGTHS = [3, 6, 1]


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 9, 10]))


def attention(x, w):
    heads = functional.linear(x, w).unflatten(-1, (2, 4)).transpose(-3, -2)
    return functional.scaled_dot_product_attention(heads, heads, heads).transpose(-3, -2)


@pytest.mark.parametrize(
    ("function", "dense"),
    [
        (functional.linear, functional.linear),
        (torch.matmul, torch.matmul),
        (lambda x, w: functional.gelu(x @ w), lambda x, w: functional.gelu(x @ w)),
        (
            lambda x, w: x @ w.expand(3, 8, 8),
            lambda x, w: torch.cat([part @ w for part in x.split(LENGTHS)]),
        ),
    ],
)
def test_a_jagged_tensor_is_rounded_as_its_rows_are(function, dense):
    results, fmt = [], FORMATS[0]
    policy = Policy(fmt, fmt, "e4m3", fmt, ops=("linear", "activation"))
    for run in (lambda x, w: (function(nested := jagged(x), w) + nested * 0).values(), dense):
        with simulate(model := Apply(run, wide(8, 8, seed=1)), policy, strict=True):
            results.append(passes(model, wide(10, 8)))
    assert_equal(*results)


def test_jagged_attention_is_that_of_each_sequence():
    results, policy = [], Policy("e2m1", "e2m1", grad_output="e2m1", ops=("linear", "attention"))
    for run in (
        lambda x, w: attention(jagged(x), w).values(),
        lambda x, w: torch.cat([attention(part, w) for part in x.split(LENGTHS)]),
    ):
        with simulate(model := Apply(run, wide(8, 8, seed=1)), policy, strict=True):
            results.append(passes(model, wide(10, 8)))
    assert_equal(*results)
