"""Which operands are weights, wherever they were made and however the product is spelled."""

import gc
import io
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from qfast import Policy, quantize, simulate

from ...support.helpers import assert_same_bits, normal

aten = torch.ops.aten
# In float64 their products add up exactly, in any order.
INPUT, WEIGHT = "e2m1", "fixed(6,3)"
POLICY = Policy(INPUT, WEIGHT)
X, W = normal(4, 6, dtype=torch.float64), normal(6, 6, dtype=torch.float64, seed=1)
EXPECTED = quantize(X, INPUT) @ quantize(W, WEIGHT)
ONE, ORDER = torch.tensor(1), torch.arange(6)


class Does(nn.Module):
    """Runs a function of itself and its inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def model_of(function):
    model = Does(
        function,
        w=nn.Parameter(W.clone()),
        stack=nn.Parameter(torch.stack([-W, W])),
        attribute=torch.ones_like(W),
        takes=Does(lambda _, x, w: x @ w),
        gives=Does(lambda m: {"weights": [m.w * 1]}, w=nn.Parameter(W.clone())),
    )
    model.gives.register_buffer("mask", torch.ones_like(W))
    model.register_buffer("mask", torch.ones(6, 6, dtype=torch.bool))
    return model


def filled(w, how):
    target = torch.zeros(6, 6, dtype=w.dtype)
    how(target, w)
    return target


MADE = {
    "by a number in a tensor": lambda m, x, e, i: x @ m.stack[e],
    "by an index_select": lambda m, x, e, i: x @ m.stack.index_select(0, e[None])[0],
    "by a gather": lambda m, x, e, i: x @ m.stack.gather(0, e.expand(1, 6, 6))[0],
    "by a boolean mask": lambda m, x, e, i: x @ m.stack[i[:2] == e][0],
    "by its rows": lambda m, x, e, i: x @ m.w[i],
    "by its columns": lambda m, x, e, i: x @ m.w[:, i],
    "by where": lambda m, x, e, i: x @ torch.where(e > 0, m.w, m.stack[0]),
    "by unbind": lambda m, x, e, i: x @ m.stack.unbind()[1],
    "by keywords": lambda m, x, e, i: x @ torch.mul(input=m.w, other=1),
    "by cat": lambda m, x, e, i: x @ torch.cat(tensors=[m.w[:2], m.w[2:]]),
    "detached": lambda m, x, e, i: x @ m.w.detach().T.mT,
    "with a buffer": lambda m, x, e, i: x @ (m.w * m.mask.to(x).T),
    "with a child's buffer": lambda m, x, e, i: x @ (m.w * m.gives.mask),
    "with an attribute": lambda m, x, e, i: x @ (m.w * m.attribute),
    "with a constant": lambda m, x, e, i: x @ (m.w * torch.ones(6) + torch.zeros_like(m.w)),
    "with a constant like the input": lambda m, x, e, i: x @ (m.w * torch.ones(6, 6).to(x)),
    "after the input, in a list": lambda m, x, e, i: x @ torch.cat([i[:0, None] * i, m.w * 1]),
    "by assignment": lambda m, x, e, i: x @ filled(m.w, lambda t, w: t.__setitem__(..., w)),
    "by a copy": lambda m, x, e, i: x @ filled(m.w, torch.Tensor.copy_),
    "in the parent": lambda m, x, e, i: m.takes(x, m.w * 1),
    "in a sibling": lambda m, x, e, i: m.takes(x, m.gives()["weights"][0]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("how", MADE)
def test_a_tensor_made_from_parameters_is_a_weight(how, mode):
    model = model_of(MADE[how])
    with simulate(model, POLICY, strict=True), mode():
        assert_same_bits(model(X, ONE, ORDER), EXPECTED)


@pytest.mark.slow
def test_the_compiler_finds_the_same_weights():
    torch.compiler.reset()
    # The first two have sizes that depend on the data.
    forms = [
        f for how, f in MADE.items() if how not in ("by a number in a tensor", "by a boolean mask")
    ]
    model = model_of(lambda *inputs: [form(*inputs) for form in forms])
    with simulate(model, POLICY, strict=True):
        for y in torch.compile(model, fullgraph=True, backend="eager")(X, ONE, ORDER):
            assert_same_bits(y, EXPECTED)


def test_a_weight_written_through_a_view():
    model = model_of(lambda m, x: x @ filled(m.w, lambda t, w: t.view(36).add_(w.flatten())))
    with simulate(model, POLICY, strict=True):
        assert_same_bits(model(X), EXPECTED)


def test_a_weight_kept_from_an_earlier_call():
    model = model_of(lambda m, x: x @ vars(m).setdefault("kept", [m.w.clone()])[0])
    with simulate(model, POLICY, strict=True), torch.no_grad():
        for _ in range(2):
            assert_same_bits(model(X), EXPECTED)
    file = io.BytesIO()
    torch.save(model.kept, file)
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=True)[0], W)


@pytest.mark.parametrize(
    "make", [lambda w: w * 1, lambda w: w.data, lambda w: (w * torch.ones(6)).T.T, lambda w: w]
)
def test_a_weight_made_outside_the_forward_pass(make):
    model = model_of(lambda m, x, *w: x @ (w[0] if w else m.outside))
    with simulate(model, POLICY, strict=True):
        assert_same_bits(model(X, make(model.w)), EXPECTED)
        model.outside = make(model.w)
        assert_same_bits(model(X), EXPECTED)


def test_a_weight_made_by_a_hook():
    model = model_of(lambda m, x: x @ m.w)
    with simulate(model, POLICY, strict=True), torch.no_grad():
        prune.identity(model, "w")
        assert_same_bits(model(X), EXPECTED)


@pytest.mark.parametrize("form", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hook_or_a_parametrization_makes_its_weight_exactly(wrapped, form):
    results = []
    for policy in (POLICY, None):
        torch.manual_seed(0)
        model = nn.Sequential(form(nn.Linear(6, 6, bias=False, dtype=torch.float64)))
        with simulate(model, {"*": policy}, strict=True) as simulation:
            if wrapped:
                model[0].forward = partial(nn.Linear.forward, model[0])
            results += [model(X), model.eval()[0].weight]
        assert simulation.coverage().unrounded == ()
    assert_same_bits(results[1], results[3])
    assert_same_bits(results[0], quantize(X, INPUT) @ quantize(results[3], WEIGHT).T)


@pytest.mark.parametrize("name", ["", "takes"])
def test_a_hook_has_its_modules_policy(name):
    model = model_of(lambda m, x: m.takes(x))
    model.takes.function = lambda _, x: x
    model.get_submodule(name).register_forward_hook(lambda _, inputs, y: y @ model.w)
    with simulate(model, {"*": None, name: POLICY, "gives": None}, strict=True):
        assert_same_bits(model(X), EXPECTED)


def test_a_childs_weight_under_torch_func():
    model = model_of(lambda m, x: x @ m.gives.w.T.T)
    with simulate(model, POLICY, strict=True):
        assert_same_bits(torch.func.functional_call(model, {"gives.w": W}, X), EXPECTED)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [lambda w: w, lambda w: w * 1])
def test_a_weight_given_to_a_checkpoint(make, reentrant):
    gradients = []
    for run in (torch.mm, lambda *xs: checkpoint(torch.mm, *xs, use_reentrant=reentrant)):
        model, x = model_of(lambda m, x, run=run: run(x, make(m.w))), X.clone().requires_grad_()
        with simulate(model, POLICY):
            model(x).backward(X)
        gradients.append(torch.cat([x.grad, model.w.grad]))
    assert_same_bits(*gradients)


ACTIVATIONS = {
    "rows of a table": lambda m, x, i: m.table[i],
    "an embedding": lambda m, x, i: functional.embedding(i, m.table),
    "rows of a table, normalized": lambda m, x, i: m.table[i] * m.gain,
    "noise times a gain": lambda m, x, i: torch.tensor(X.tolist(), dtype=x.dtype) * m.gain,
    "a weight with an activation added": lambda m, x, i: (m.table * 0).add_(x),
    "the same, through a view": lambda m, x, i: (t := m.table * 0, t[:].add_(x))[0],
    "a view of what was overwritten": lambda m, x, i: ((t := m.table * 0)[:], t.copy_(x))[0],
    "a layer's output for learned queries": lambda m, x, i: functional.linear(
        m.table[None], m.gain.diag().double()
    )[0],
    "a parameter given as the input": lambda m, x, i: x * m.gain,
}


@pytest.mark.parametrize("how", ACTIVATIONS)
def test_an_input_that_parameters_went_into_is_no_weight(how):
    model = model_of(lambda m, x, i: ACTIVATIONS[how](m, x, i) @ m.w)
    model.table, model.gain = nn.Parameter(X.clone()), nn.Parameter(torch.ones(6))
    x = nn.Parameter(X.clone()) if "given" in how else X
    with simulate(model, POLICY, strict=True):
        assert_same_bits(model(x, ORDER[:4]), EXPECTED)


def test_weights_made_in_a_loop_are_not_kept():
    made = []

    def loop(m, h):
        for _ in range(5):
            made.append(weakref.ref(w := m.w * m.mask))
            h = torch.tanh(h @ w)
        return [each() is None for each in made]

    gc.disable()
    try:
        with simulate(model := model_of(loop), POLICY), torch.no_grad():
            assert model(X) == [True] * 4 + [False]
    finally:
        gc.enable()


def zeros(x):
    return x.new_zeros(4, 6)


SPELLINGS = {
    "keywords": lambda x, w: torch.matmul(other=w, input=x),
    "NumPy's keywords": lambda x, w: torch.matmul(x2=w, x1=x),
    "mm": lambda x, w: torch.mm(mat2=w, input=x),
    "aten": lambda x, w: aten.mm(mat2=w, self=x),
    "an overload": lambda x, w: aten.linear.default(x, w.T),
    "linear, swapped": lambda x, w: functional.linear(w.T, x).T,
    "linear, by NumPy's keyword": lambda x, w: functional.linear(x=x, weight=w.T),
    "reflected": lambda x, w: w.__rmatmul__(x),
    "out": lambda x, w: (torch.mm(x, w, out=(out := x.new_empty(0))), out)[1],
    "addmm": lambda x, w: torch.addmm(mat2=w, mat1=x, input=zeros(x)),
    "addmm in place": lambda x, w: zeros(x).addmm_(x, w),
    "addmm, the older order": lambda x, w: torch.addmm(0, zeros(x) + 1, 2, x, w) / 2,
    "its method": lambda x, w: (zeros(x) + 1).addmm(0, 2, x, w) / 2,
    "baddbmm": lambda x, w: torch.baddbmm(zeros(x), batch2=w[None], batch1=x[None])[0],
    "addbmm": lambda x, w: torch.addbmm(zeros(x), x[None], w[None]),
    "mv": lambda x, w: torch.stack([torch.mv(vec=row, input=w.T) for row in x]),
    "vecdot": lambda x, w: torch.linalg.vecdot(x[:, :, None], w, dim=1),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w]),
    "tensordot": lambda x, w: torch.tensordot(x, w, torch.tensor([1])),
    "aten's tensordot": lambda x, w: aten.tensordot(x, w, dims_other=[0], dims_self=[1]),
    "einsum by sublists": lambda x, w: torch.einsum(x, [0, 1], w, [1, 2]),
    "aten's einsum": lambda x, w: aten.einsum("ik,kj", tensors=[x, w]),
    "conv1d": lambda x, w: torch.conv1d(weight=w.T[..., None], input=x[..., None])[..., 0],
    "_convolution": lambda x, w: torch._convolution(
        x[..., None], w.T[..., None], None, [1], [0], [1], False, [0], 1, False, False, True, True
    )[..., 0],
}


@pytest.mark.filterwarnings("ignore:This overload of")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_rounded(spelling):
    model = model_of(lambda m, x: SPELLINGS[spelling](x, m.w)).requires_grad_(False)
    assert_same_bits(
        model(quantize(X, INPUT)).round(decimals=6), (quantize(X, INPUT) @ W).round(decimals=6)
    )
    with simulate(model, POLICY, strict=True):
        assert_same_bits(model(X), EXPECTED)


@pytest.mark.slowest
def test_every_spelling_is_rounded_by_the_compiler():
    torch.compiler.reset()
    # The compiler refuses these without qfast too.
    refused = ("out", "tensordot", "addmm, the older order", "its method")
    spellings = {name: spelling for name, spelling in SPELLINGS.items() if name not in refused}
    model = model_of(lambda m, x: {name: spell(x, m.w) for name, spell in spellings.items()})
    with simulate(model, POLICY, strict=True), torch.no_grad():
        results = torch.compile(model, fullgraph=True, backend="eager")(X)
    assert [name for name, y in results.items() if not torch.equal(y, EXPECTED)] == []
