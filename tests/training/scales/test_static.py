"""`Static`, and calibration."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qfast
from qfast import Cast, Delayed, Learned, Policy, Static, simulate
from qfast.nn import Quantizer

from ...support.helpers import assert_same_bits, normal
from .by_hand import Runs, assert_same_state, at_amax, layer, network, rounded, scale_of

INT8 = Cast("int8", scale=Static())
BATCHES = [normal(5, 16, seed=seed) * size for seed, size in enumerate((1, 3, 2))]


def calibrated_scale(cast, batches):
    quantizer = Quantizer(cast)
    qfast.calibrate(quantizer, batches)
    return quantizer.state_dict()["forward_scale"].item()


@pytest.mark.parametrize("fmt", ["int8", "e4m3", "e5m2"])
def test_each_operand_is_scaled_by_its_amax_in_the_unrounded_model(fmt):
    model, cast, x = network(), Cast(fmt, scale=Static("max")), normal(5, 16, seed=9) * 9
    hidden = [model[:2](batch) for batch in BATCHES]
    y = x
    for linear, seen, after in ((model[0], BATCHES, torch.tanh), (model[2], hidden, lambda y: y)):
        y = after(
            nn.functional.linear(at_amax(y, fmt, *seen), at_amax(linear.weight, fmt), linear.bias)
        )
    keys = list(model.state_dict())
    simulate(model, Policy(cast, cast)).calibrate(iter(BATCHES))
    for _ in range(3):  # a repeated call may take a shorter way
        assert_same_bits(model(x), y)
    assert list(model.state_dict()) == keys
    qfast.calibrate(model, [x])
    assert not torch.equal(model(x), y)


def test_every_role_forward_and_backward():
    torch.manual_seed(0)
    model, x, g = nn.Linear(16, 8), BATCHES[0].clone().requires_grad_(), normal(5, 8, seed=7)
    w, b = model.weight.detach(), model.bias.detach()
    plain = model(x)
    sim = simulate(model, Policy(*[INT8] * 7))
    sim.calibrate([x], lambda model, x: (model(x) * g).sum())
    assert x.grad is model.weight.grad is None
    y = model(x)
    y.backward(g)
    qx, qw, qb, qg = (at_amax(each, "int8") for each in (x, w, b, g))
    assert_same_bits(y, at_amax(nn.functional.linear(qx, qw, qb), "int8", plain))
    assert_same_bits(x.grad, at_amax(qg @ qw, "int8", g @ w))
    assert_same_bits(model.weight.grad, at_amax(qg.T @ qx, "int8", g.T @ x))


@pytest.mark.parametrize("percent", [50, 99, 99.9, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_percentile_is_of_all_the_batches(percent, dtype):
    batches = [normal(n, seed=n, dtype=dtype) * size for n, size in ((9000, 1), (1000, 300))]
    expected = torch.cat(batches).float().abs().sort().values[round(percent * 100) - 1].item()
    limit = calibrated_scale(Cast("int8", scale=Static("percentile", percent)), batches) * 127
    is_exact = dtype == torch.bfloat16 or percent == 100
    assert limit == pytest.approx(expected, rel=1e-15 if is_exact else 2**-11)


@pytest.mark.parametrize("fmt", ["int4", "int8"])
def test_mse_finds_the_least_error(fmt):
    x = normal(20000) ** 3 - 1

    def error(scale):
        return (rounded(x, fmt, scale) - x).double().square().sum()

    least = min(error(scale_of(fmt, x) * k / 200) for k in range(1, 201))
    found = error(calibrated_scale(Cast(fmt, scale=Static("mse")), x.chunk(4)))
    assert found < 1.005 * least < error(scale_of(fmt, x))


@pytest.mark.parametrize("kind", [Static(), Static("percentile"), Static("mse")])
def test_calibration_keeps_a_bounded_summary(kind):
    quantizer, sizes = Quantizer(Cast("int8", scale=kind)), []

    def batches():
        for seed in range(30):
            yield 1 + normal(30000, seed=seed).abs().clamp(max=0.9)
            sizes.append(len(pickle.dumps(quantizer._scales.store.seen)))

    qfast.calibrate(quantizer, batches())
    assert sizes[-1] < sizes[0] + 500 < 20000


def test_what_is_not_finite_or_is_zero_gives_no_bad_scale():
    odd = torch.tensor([torch.nan, -torch.inf, -254, 1])
    assert calibrated_scale(INT8, [odd, odd[:0]]) == 2
    for kind in (Static(), Static("percentile", 50), Static("mse")):
        assert calibrated_scale(Cast("int8", scale=kind), [torch.zeros(4)]) == 1
    sparse = [torch.tensor([0, 0, 0, 127.0, 254])]
    assert calibrated_scale(Cast("int8", scale=Static("percentile", 50)), sparse) == 1
    assert calibrated_scale(Cast("uint8", scale=Static(), zero_point=128), [odd]) == 2


def test_running_before_calibration_is_an_error():
    model = network()
    sim = simulate(model, {"2": Policy(INT8, grad_output=INT8)})
    with pytest.raises(RuntimeError, match=r"input cast in 2 \(Linear\) .* sim.calibrate"):
        model(BATCHES[0])
    sim.calibrate(BATCHES)
    y = model(BATCHES[0])
    with pytest.raises(RuntimeError, match=r"grad_output cast in 2 .*loss="):
        y.sum().backward()
    with pytest.raises(RuntimeError, match=r"Quantizer .* qfast.calibrate"):
        Quantizer(INT8)(y)


def test_a_branch_that_calibration_missed_is_an_error_until_another_reaches_it():
    model = Runs(lambda m, x, left: (m.a if left else m.b)(x), a=layer(0), b=layer(1))
    sim = simulate(model, Policy(INT8))
    sim.calibrate([(BATCHES[0], True)])
    before = model(BATCHES[1], True)
    with pytest.raises(RuntimeError, match=r"in b \(Linear\) has a Static scale that no calib"):
        model(BATCHES[0], False)
    sim.calibrate([{"x": BATCHES[1], "left": False}])
    assert_same_bits(model(BATCHES[1], True), before)
    assert_same_bits(
        model(BATCHES[0], False), at_amax(BATCHES[0], "int8", BATCHES[1]) @ model.b.weight.T
    )


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("failure", [None, KeyboardInterrupt])
def test_calibration_leaves_the_model_as_it_was(failure, reentrant):
    def forward(m, x):
        m.calls = m.calls + 1
        x = m.norm(m.first(x))
        return m.last(x) if reentrant is None else checkpoint(m.last, x, use_reentrant=reentrant)

    model = Runs(forward, first=layer(), norm=nn.BatchNorm1d(8), last=nn.Linear(8, 2).eval())
    model.register_buffer("calls", torch.zeros(()))
    model.last.weight.grad = gradient = torch.ones(2, 8)
    sim = simulate(model, Policy(INT8, grad_output=INT8))
    before = copy.deepcopy(model.state_dict())

    def loss(model, x):
        if failure and x is BATCHES[2]:
            raise failure
        return model(x).square().sum()

    sim.calibrate(BATCHES[:1], loss)
    state = sim.state_dict()
    if failure:
        with pytest.raises(failure):
            sim.calibrate(BATCHES, loss)
        assert_same_state(sim.state_dict(), state)
    else:
        sim.calibrate(BATCHES)
        assert (
            sim.state_dict()["first/weight/input/int8/scale"]
            > state["first/weight/input/int8/scale"]
        )
    assert_same_state(model.state_dict(), before)
    assert [m.training for m in model.modules()] == [True, True, True, False]
    assert model.last.weight.grad is gradient
    assert gradient.unique().tolist() == [1]
    assert model.first.weight.grad is model.last.bias.grad is None
    model(BATCHES[0]).sum().backward()


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4_4over6"])
def test_a_static_tensor_scale_keeps_later_tokens_from_earlier_ones(fmt):
    x, later = normal(6, 16), torch.tensor([1, 1, 1, 1, 1, 37.0])[:, None]
    model = layer()
    with simulate(model, Policy(fmt)) as sim:
        assert not torch.equal(model(x)[:5], model(x * later)[:5])
        assert sim.coverage().notes
    with simulate(model, Policy(Cast(fmt, tensor_scale=Static()))) as sim:
        sim.calibrate(BATCHES)
        assert_same_bits(model(x)[:5], model(x * later)[:5])
        y = model(x)
        assert not sim.coverage().notes
    reach = torch.tensor(6 * (448.0 if fmt == "nvfp4" else 256.0))
    t = 1 / (reach / torch.cat(BATCHES).abs().max())
    assert_same_bits(y, qfast.quantize(x, fmt, tensor_scale=t) @ model.weight.T)


def test_cached_weights_follow_calibration_and_loading():
    model, x = layer(), BATCHES[0]
    sim = simulate(model, Policy(weight=INT8), cache_weights=True)
    sim.calibrate([x])
    with torch.no_grad():
        assert_same_bits(model(x), x @ at_amax(model.weight, "int8").T)
        assert sim._rules.cache._has_kept
        sim.load_state_dict(sim.state_dict() | {"/weight/weight/int8/scale": torch.tensor(0.125)})
        assert_same_bits(model(x), x @ rounded(model.weight, "int8", 0.125).T)
    for kind in (Delayed(), Learned()):
        with pytest.raises(ValueError, match="would keep nothing"):
            simulate(layer(), Policy(weight=Cast("int8", scale=kind)), cache_weights=True)


def test_a_simulation_calibrates_the_quantizers_in_its_model():
    model = nn.Sequential(Quantizer(INT8, INT8), layer())
    x, g = BATCHES[0].clone().requires_grad_(), normal(5, 8)
    simulate(model, {"*": None}).calibrate([x], lambda model, x: (model(x) * g).sum())
    assert list(model.state_dict()) == ["0.forward_scale", "0.backward_scale", "1.weight"]
    y = model(x * 2)
    assert_same_bits(y, at_amax(x * 2, "int8", x) @ model[1].weight.T)
    y.backward(g)
    assert_same_bits(x.grad, 2 * at_amax(g @ model[1].weight, "int8"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Static("median"), ValueError, "method"),
        (lambda: Static("max", 99), ValueError, "takes no percentile"),
        (lambda: Static("percentile", 0), ValueError, "above 0"),
        (lambda: Static("percentile", "99"), TypeError, "must be a number"),
        (lambda: Delayed(0), ValueError, "steps"),
        (lambda: Learned(sync=1), TypeError, "sync must be"),
        (lambda: Cast("int8", scale=Static), TypeError, r"Write Static\(\)"),
        (lambda: Cast("nvfp4", scale=Static()), ValueError, "Give tensor_scale="),
        (lambda: Cast("mxfp4", tensor_scale=Static()), ValueError, "no tensor scale"),
        (lambda: Cast("nvfp4", tensor_scale=Learned()), ValueError, "cannot be Learned"),
        (lambda: Cast("nvfp4", tensor_scale=Static("mse")), ValueError, "cannot be Static"),
        (lambda: Cast("int8", scale=Static(), block=4), ValueError, "takes no block"),
        (lambda: Cast("int8", zero_point=Static()), TypeError, "zero_point"),
        (lambda: Cast("int8", scale=Static(), zero_point=torch.ones(2)), TypeError, "one number"),
        (lambda: INT8(BATCHES[0]), ValueError, "cannot be called alone"),
        (lambda: Quantizer(None, Cast("int8", scale=Learned())), ValueError, "backward: its"),
        (lambda: Policy(grad_input=Cast("int8", scale=Learned())), ValueError, "grad_input: its"),
        (lambda: Policy(Cast("int8", scale=Learned()), rotation=4), ValueError, "rotation"),
        (lambda: qfast.observe(layer(), [INT8]), ValueError, "observe keeps no state"),
        (lambda: qfast.round_weights(layer(), Policy(weight=INT8)), ValueError, "keeps no state"),
        (
            lambda: qfast.optim.QuantizedOptimizer(
                torch.optim.SGD(layer().parameters()), grad=INT8
            ),
            ValueError,
            "grad: the optimizer keeps no state",
        ),
        (lambda: qfast.calibrate(layer(), BATCHES), ValueError, "nothing to calibrate"),
        (lambda: qfast.calibrate(Quantizer(INT8), []), ValueError, "batches is empty"),
        (lambda: qfast.calibrate(Quantizer(INT8), BATCHES[0]), TypeError, r"give \[batch\]"),
        (lambda: qfast.calibrate(Quantizer(INT8), BATCHES, lambda m, x: m(x)), ValueError, "loss"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_state_is_refused_under_another_rotation_or_zero_point():
    shifted = Cast("int8", scale=Static(), zero_point=3)
    policies = [Policy(INT8), Policy(shifted), Policy(INT8, rotation=8), Policy(INT8, rotation=16)]
    policies.append(Policy(INT8, rotation=8, hadamard_seed=1))
    sims = [simulate(layer(), policy) for policy in policies]
    for source in sims:
        source.calibrate(BATCHES)
        source.load_state_dict(state := source.state_dict())
        for other in (sim for sim in sims if sim is not source):
            with pytest.raises(ValueError, match="where this simulation has"):
                other.load_state_dict(state)


@pytest.mark.parametrize("kind", [Static(), qfast.Delayed(), qfast.Learned()], ids=repr)
def test_wide_and_tapered_formats_do_not_suit_a_scale_from_their_largest_value(kind):
    for fmt in ("takum8", "bfloat16", "posit32"):
        with pytest.raises(ValueError, match=f"that of {fmt} is past 2"):
            Cast(fmt, scale=kind)
    with pytest.warns(UserWarning, match="where a posit is coarsest"):
        Cast("posit8", scale=kind)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Static(), qfast.Delayed(), qfast.Learned()], ids=repr)
def test_a_traced_model_keeps_its_scales(kind):
    model = layer().eval()
    simulate(model, Policy(Cast("int8", scale=kind))).calibrate(BATCHES)
    assert_same_bits(torch.jit.trace(model, BATCHES[0])(BATCHES[1]), model(BATCHES[1]))


def test_given_blocks_that_would_cross_the_sum_by_default_are_refused():
    w, x = normal(32, 32), normal(3, 32, seed=1)
    scales = w.unflatten(1, (2, 16)).abs().amax(-1) / 7
    model = Runs(lambda m, x: x @ m.w.T, w=w)
    with simulate(model, Policy(weight=Cast("int4", scale=scales, block=16))):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"gets as \(32, 32\) and sums along axis 0"):
            model(x)
    with simulate(model, Policy(weight=Cast("int4", scale=scales.T, block=16, axis=0))) as sim:
        assert_same_bits(model(x), x @ qfast.quantize(w, "int4", scale=scales, block=16).T)
    assert {entry.axis for entry in sim.coverage().covered if entry.cast} == {(0,)}


def test_round_weights_needs_no_scale_for_an_input():
    model = layer()
    assert qfast.round_weights(model, Policy(INT8, "e4m3"), BATCHES[0]) == ["weight"]
    assert_same_bits(model.weight, layer().weight.to(torch.float8_e4m3fn).float())


def test_casts_compare_and_print_by_their_kind_of_scale():
    assert Cast("int8", scale=Static("max")) == INT8 == pickle.loads(pickle.dumps(INT8))
    assert INT8 not in [Cast("int8", scale=each) for each in (Static("mse"), Delayed(), 1.0)]
    assert repr(Cast("e5m2", scale=Delayed(4))) == (
        "Cast('e5m2', overflow='saturate_finite', scale=Delayed(steps=4))"
    )
