"""`Delayed` and `Learned`, and their state among torch's other tools."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qfast
from qfast import Cast, Delayed, Learned, Policy, Static, simulate
from qfast.nn import Quantizer
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal
from .by_hand import Runs, assert_same_state, at_amax, layer, network, stepped

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

E4M3, E5M2 = Cast("e4m3", scale=Delayed(2)), Cast("e5m2", scale=Delayed(2))
INT4 = Cast("int4", scale=Learned())
SIZES = (1, 9, 2, 0.5, 0.25, 4)


def batch(step):
    return (normal(5, 16, seed=step) * SIZES[step % 6]).requires_grad_()


@pytest.mark.parametrize("in_a_policy", [True, False])
def test_a_delayed_scale_comes_from_the_last_steps(in_a_policy):
    w, xs, gs = layer().weight.detach(), [], []
    model = nn.Sequential(Quantizer(E4M3), layer(), Quantizer(None, E5M2))
    if in_a_policy:
        simulate(model := layer(), Policy(E4M3, grad_output=E5M2))
    (weight,) = model.parameters()
    for step in range(6):
        x, g = batch(step), normal(5, 8, seed=step) * SIZES[-step]
        y = model(x)
        qx, qg = at_amax(x, "e4m3", *xs[-2:]), at_amax(g, "e5m2", *gs[-2:])
        assert_same_bits(y, qx @ w.T)
        for got, expected in zip(
            torch.autograd.grad(y, (x, weight), g), (qg @ w, qg.T @ qx), strict=True
        ):
            assert_same_bits(got, expected)
        xs, gs = [*xs, x], [*gs, g]
        # Evaluation uses the history, and adds nothing to it.
        y = model.eval()(x * 99)
        assert_same_bits(y, at_amax(x * 99, "e4m3", *xs[-2:]) @ w.T)
        y.backward(g * 99)
        model.train()


def test_a_step_is_one_call_of_the_model():
    model = Runs(lambda m, x: (m.a(x), m.a(x * 5)), a=layer())
    simulate(model, Policy(Cast("e4m3", scale=Delayed(1))))
    model(batch(1))
    for got, x in zip(model(batch(0)), (batch(0), batch(0) * 5), strict=True):
        assert_same_bits(got, at_amax(x, "e4m3", batch(1) * 5) @ model.a.weight.T)


def test_a_delayed_tensor_scale():
    quantizer = Quantizer(Cast("nvfp4", tensor_scale=Delayed(4)))
    quantizer(batch(1))
    t = 1 / (torch.tensor(2688.0) / batch(1).detach().abs().max())
    assert_same_bits(quantizer(batch(0)), qfast.quantize(batch(0), "nvfp4", tensor_scale=t))


def test_a_loss_scale_is_not_lowered_for_what_a_delayed_scale_clips():
    model = layer()
    simulate(model, Policy(grad_output=E5M2))
    optimizer = QuantizedOptimizer(torch.optim.SGD(model.parameters()), loss_scale=DynamicScale())
    for size, is_taken in ((1, True), (100, True), (math.inf, False), (1, True)):
        before = model.weight.detach().clone()
        optimizer.zero_grad()
        optimizer.scale(model(batch(0)).sum() * size).backward()
        optimizer.step()
        assert torch.equal(model.weight, before) != is_taken


@pytest.mark.parametrize("scaled", [False, True])
def test_a_learned_scale_has_the_start_and_the_gradients_of_lsq(scaled):
    model, cast, g = layer(), Cast("int4", scale=Learned(scale_gradient=scaled)), normal(5, 8)
    x = (batch(0) ** 3).detach().requires_grad_()
    sim = simulate(model, Policy(cast, cast, cast))
    of_input, of_output, of_weight = sim.parameters()
    y = model(x)
    own = [of_input, of_weight, of_output]
    got = torch.autograd.grad(y, (x, model.weight, *own), g)

    steps = [p.detach().clone().requires_grad_() for p in own]
    product = stepped(x, steps[0], 7) @ stepped(model.weight, steps[1], 7).T
    expected = stepped(product, steps[2], 7)
    assert torch.equal(y, expected)
    gradients = list(torch.autograd.grad(expected, (x, model.weight, *steps), g))
    for i, operand in enumerate((x, model.weight, product)):
        torch.testing.assert_close(steps[i], 2 * operand.abs().mean() / math.sqrt(7))
        gradients[2 + i] /= math.sqrt(operand.numel() * 7) if scaled else 1
    torch.testing.assert_close(got, gradients, rtol=1e-4, atol=1e-5)
    assert (got[0] == 0).any()


@pytest.mark.parametrize("in_a_policy", [True, False])
def test_an_optimizer_that_is_made_before_any_run_trains_the_scale(in_a_policy):
    x, model = normal(64, 16), Quantizer(INT4)
    holder = model
    if in_a_policy:
        model = nn.Linear(16, 16, bias=False).requires_grad_(False)
        nn.init.eye_(model.weight)
        holder = simulate(model, Policy(INT4))
    optimizer, losses = torch.optim.Adam(holder.parameters(), 0.02), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append((model(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.6 * losses[0]


def test_a_learned_scale_may_cross_zero():
    quantizer, results = Quantizer(INT4), []
    for value in (0.3, -0.3):
        quantizer.forward_scale.data.fill_(value)
        y = quantizer(batch(0))
        results.append((y, *torch.autograd.grad(y.sum(), quantizer.forward_scale)))
    assert_same_bits(results[0][0], results[1][0])
    assert results[0][1] == -results[1][1] != 0


def test_scales_that_no_optimizer_would_train_are_reported():
    model = Runs(
        lambda m, x, both=False: x @ m.a + (x @ m.b if both else 0),
        a=normal(16, 2),
        b=normal(16, 2),
    )
    sim = simulate(model, Policy(INT4))
    with pytest.raises(RuntimeError, match="do not exist until it has run"):
        sim.parameters()
    sim.calibrate([batch(0), batch(1)])
    (scale,) = sim.parameters()
    torch.testing.assert_close(scale, 2 * torch.cat([batch(0), batch(1)]).abs().mean() / 7**0.5)
    scale.data.fill_(0.5)
    sim.calibrate([batch(2)])
    assert scale == 0.5  # what may have been trained is kept
    with pytest.warns(UserWarning, match="'b' in the model .* no optimizer trains it"):
        model(batch(0), True)


class Network(nn.Module):
    """Has every kind of state, in shared modules and in products of its own."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.w = nn.Linear(16, 16), nn.Parameter(torch.randn(2, 16, 16) / 4)
        self.delayed, self.learned = Quantizer(E4M3, E5M2), Quantizer(INT4)
        self.reentrant = reentrant

    def part(self, x):
        return self.delayed(self.first(x) @ self.w[1]).sin()

    def forward(self, x):
        x = x @ self.w[1]
        for _ in range(2):
            if self.reentrant is None:
                x = self.part(x)
            else:
                x = checkpoint(self.part, x, use_reentrant=self.reentrant)
        return self.learned(x * 3) @ self.w[1]


POLICY = Policy(E4M3, INT4, grad_output=E5M2, bias=Cast("int8", scale=Static()))


def start(reentrant=None):
    model = Network(reentrant)
    sim = simulate(model, POLICY)
    sim.calibrate([batch(0)])
    return model, sim


def train(model, sim, steps, run=None):
    """Two forward passes come before each backward pass. Gives all that was learned."""
    optimizer = torch.optim.SGD([*model.parameters(), *sim.parameters()], 1e-4)
    for step in steps:
        optimizer.zero_grad()
        losses = [
            (model if run is None else run)(batch(2 * step + i)).square().sum() for i in range(2)
        ]
        sum(losses).backward()
        optimizer.step()
    return model.state_dict() | sim.state_dict()


def assert_close_state(got, expected):
    """Where gradients are summed in another order."""
    torch.testing.assert_close(dict(got), dict(expected), rtol=1e-5, atol=1e-7)


def test_a_run_resumes_bit_for_bit_in_a_fresh_simulation():
    (model, sim), file = start(), io.BytesIO()
    train(model, sim, range(2))
    torch.save([model.state_dict(), sim.state_dict()], file)
    copies = [copy.deepcopy((model, sim)), pickle.loads(pickle.dumps((model, sim)))]
    expected = train(model, sim, range(2, 4))

    file.seek(0)
    fresh = Network()
    resumed = simulate(fresh, POLICY)
    for holder, state in zip((fresh, resumed), torch.load(file, weights_only=True), strict=True):
        holder.load_state_dict(state)
    for each in [(fresh, resumed), *copies]:
        assert_same_state(train(*each, range(2, 4)), expected)
    assert_same_state(model.state_dict() | sim.state_dict(), expected)
    assert list(fresh.state_dict()) == list(Network().state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": torch.tensor(2)}, "version 2"),
        ({"version": None}, "no 'version'"),
        ({"0/weight/input/e4m3/history": None}, "lacks '0/weight/input"),
        ({"9/weight/input/e4m3/history": torch.ones(2)}, "no scale with state"),
        (
            {"2/weight/input/e5m2/history": torch.ones(2)},
            "this simulation has '2/weight/input/e4m3",
        ),
        ({"2/weight/input/e4m3/history": torch.ones(3)}, r"shape \(2,\)"),
        ({"2/weight/input/e4m3/history": -torch.ones(2)}, "not negative"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    sim = simulate(model := network(), Policy(E4M3))
    empty = sim.state_dict()
    model(batch(0))
    before = sim.state_dict()
    with pytest.raises(ValueError, match=message):
        sim.load_state_dict({k: v for k, v in (empty | change).items() if v is not None})
    assert_same_state(sim.state_dict(), before)


def test_a_quantizer_reports_state_that_does_not_fit():
    with pytest.raises(RuntimeError, match=r"Missing .*forward_history"):
        Quantizer(E4M3).load_state_dict({})
    with pytest.raises(RuntimeError, match=r"shape \(2,\)"):
        Quantizer(E4M3).load_state_dict({"forward_history": torch.ones(3)})


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_sees_the_same_scales_and_advances_nothing(reentrant):
    expected = train(*start(), range(3))
    compare = assert_close_state if reentrant else assert_same_state
    compare(train(*start(reentrant), range(3)), expected)
    model, sim = start(reentrant)
    compare(
        train(model, sim, range(3), lambda x: checkpoint(model, x, use_reentrant=reentrant)),
        expected,
    )


def test_another_librarys_checkpoint_recomputes_the_last_step():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().requires_grad_()
            return model(x)

        @staticmethod
        def backward(ctx, g):
            with torch.enable_grad():
                model(ctx.x).backward(g)
            return ctx.x.grad

    results = []
    for recomputes in (False, True):
        sim = simulate(model := network(), Policy(E4M3))
        for step in range(4):
            (Recomputed.apply if recomputes else model)(batch(step)).sum().backward()
        results.append(sim.state_dict() | {"gradient": model[0].weight.grad})
    assert_same_state(*results)


@pytest.mark.slowest
def test_compiled_code_trains_as_eager_code_does():
    def forward(m, x):
        return checkpoint(lambda x: m.q(m.q(x) @ m.w[1]).sin(), x, use_reentrant=False)

    torch.compiler.reset()
    results = []
    for compiles in (False, True):
        model = Runs(forward, w=normal(2, 16, 4), q=Quantizer(E4M3, E5M2))
        sim = simulate(model, Policy(E4M3, INT4, grad_output=E5M2))
        sim.calibrate([batch(0)])
        run = torch.compile(model, fullgraph=True, backend="aot_eager", disable=not compiles)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results.append(train(model, sim, range(3), run))
    assert_close_state(*results)


@pytest.mark.slow
def test_compiled_layers_share_a_graph_and_make_their_state_as_they_run():
    torch.compiler.reset()
    results = []
    for compiles in (False, True):
        blocks = [Runs(_attend, w=normal(16, 16, seed=i) * 3**i / 9) for i in range(3)]
        model = nn.Sequential(*blocks)
        sim = simulate(model, Policy(E4M3, E4M3, ops=("linear", "matmul")))
        for block in blocks * compiles:
            block.compile(fullgraph=True, backend="aot_eager")
        with torch._dynamo.config.patch(recompile_limit=2):
            results.append(train(model, sim, range(2)))
    assert_close_state(*results)


def _attend(m, x):
    return (x @ (x @ m.w).T).softmax(-1) @ x


@pytest.mark.slow
def test_compiled_code_reports_a_scale_that_is_not_calibrated_and_follows_calibration():
    torch.compiler.reset()
    simulate(model := layer(), Policy(Cast("int8", scale=Static())))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="no calibration has reached"):
        compiled(batch(0))
    for step in (1, 2):
        qfast.calibrate(compiled, [batch(step)])
        assert_same_bits(
            compiled(batch(0)), at_amax(batch(0), "int8", batch(step)) @ model.weight.T
        )


def test_an_exported_graph_keeps_the_scales_as_they_are():
    model = nn.Sequential(Quantizer(INT4), layer())
    sim = simulate(model, Policy(E4M3, Cast("int8", scale=Static()), INT4))
    x = batch(1).detach()
    with pytest.raises(RuntimeError, match="no scale yet for an exported graph"):
        torch.export.export(model, (x,))
    sim.calibrate([batch(0)])
    assert_same_bits(torch.export.export(model.eval(), (x,)).module()(x), model(x))


def test_torch_func_can_use_scales_but_not_record_them():
    quantizer = Quantizer(E4M3)
    with pytest.raises(RuntimeError, match=r"under torch\.func"):
        torch.vmap(quantizer)(batch(0))
    quantizer(batch(1))
    assert_same_bits(torch.vmap(quantizer.eval())(batch(0)), at_amax(batch(0), "e4m3", batch(1)))
