import copy
import io

import pytest
import torch
from torch import nn, optim

import qfast
from qfast import Cast, Policy, quantize
from qfast._training.casts.watch import watchers
from qfast.nn import Quantizer
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal

WIDE = Cast("float(6,9)", "stochastic")
CASTS = {"weight": Cast("e4m3", "stochastic"), "grad": "e5m2", "state": WIDE, "master": WIDE}

OPTIMIZERS = {
    name: getattr(optim, name)
    for name in [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
} | {
    "SGD": lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=1e-3),
    "amsgrad": lambda p: optim.Adam(p, amsgrad=True, foreach=True),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "LBFGS": lambda p: optim.LBFGS(p, lr=0.3, max_iter=3),
}


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def train(model, optimizer, steps, first=0, scheduler=None):
    dtype = next(model.parameters()).dtype
    for step in range(first, first + steps):

        def closure(step=step):
            optimizer.zero_grad()
            loss = (model(normal(16, 6, dtype=dtype, seed=step)) - 1).square().mean()
            getattr(optimizer, "scale", lambda x: x)(loss).backward()
            return loss

        if isinstance(getattr(optimizer, "optimizer", optimizer), optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same_parameters(first, second):
    for pair in zip(first.parameters(), second.parameters(), strict=True):
        assert_same_bits(*pair)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def one_weight(value=1.0, dtype=torch.float32, size=1, **options):
    p = nn.Parameter(torch.full((size,), value, dtype=dtype))
    sgd = {name: options.pop(name) for name in ("weight_decay", "momentum") if name in options}
    return p, QuantizedOptimizer(optim.SGD([p], options.pop("lr", 1.0), **sgd), **options)


def step_with(optimizer, p, gradient):
    optimizer.zero_grad()
    optimizer.scale((p.float() * gradient).sum()).backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_exact_casts_any_optimizer_is_itself(name):
    plain, wrapped = network(), network()
    train(plain, OPTIMIZERS[name](plain.parameters()), 4)
    exact = dict.fromkeys(CASTS, "float32")
    train(
        wrapped,
        QuantizedOptimizer(OPTIMIZERS[name](wrapped.parameters()), **exact, loss_scale=64),
        4,
    )
    assert_same_parameters(wrapped, plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_is_bit_identical(name, dtype):
    def start():
        model = network(dtype)
        scale = DynamicScale(2.0**17, interval=2)
        optimizer = QuantizedOptimizer(
            OPTIMIZERS[name](model.parameters()), **CASTS, loss_scale=scale
        )
        return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    whole, resumed = start(), start()
    train(*whole[:2], 5, scheduler=whole[2])
    states = through_a_file([part.state_dict() for part in whole])
    train(*whole[:2], 4, 5, whole[2])
    torch.manual_seed(99)
    for part, state in reversed(list(zip(resumed, states, strict=True))):
        part.load_state_dict(state)
    train(*resumed[:2], 4, 5, resumed[2])
    assert_same_parameters(resumed[0], whole[0])
    assert resumed[1].optimizer.param_groups[0]["lr"] == whole[1].param_groups[0]["lr"]
    assert (resumed[1].loss_scale, resumed[1].skipped_steps) == (
        whole[1].loss_scale,
        whole[1].skipped_steps,
    )
    for p in whole[0].parameters():
        assert_same_bits(p, quantize(p, "e4m3"))
        assert_same_bits(master := whole[1].master_weight(p), quantize(master, WIDE.fmt))


def test_a_step_by_hand():
    p = nn.Parameter(normal(50))
    casts = {
        "weight": "e2m3",
        "grad": "e3m2",
        "state": {"momentum_buffer": "e4m3"},
        "master": "bfloat16",
    }
    optimizer = QuantizedOptimizer(optim.SGD([p], 0.5, momentum=0.5), **casts, loss_scale=3)
    master, momentum = normal(50), 0
    for seed in (1, 2, 3):
        step_with(optimizer, p, normal(50, seed=seed))
        momentum = 0.5 * momentum + quantize(3 * normal(50, seed=seed), "e3m2") / 3
        master, momentum = quantize(master - 0.5 * momentum, "bfloat16"), quantize(momentum, "e4m3")
        assert_same_bits(p, quantize(master, "e2m3"))
        assert_same_bits(optimizer.state[p]["momentum_buffer"], momentum)


def test_states_have_their_own_formats_and_counters_none():
    model = network()
    optimizer = QuantizedOptimizer(optim.Adam(model.parameters()), state={"exp_avg": "mxfp4"})
    train(model, optimizer, 5)
    state = optimizer.state[model[0].weight]
    assert torch.equal(state["exp_avg"], quantize(state["exp_avg"], "mxfp4"))
    assert not torch.equal(state["exp_avg_sq"], quantize(state["exp_avg_sq"], "bfloat16"))
    optimizer = QuantizedOptimizer(optim.Adam(model.parameters()), state="e5m2")
    train(model, optimizer, 9)
    assert optimizer.state[model[0].weight]["step"] == 9


def test_frozen_parameters_are_left_alone_and_groups_can_be_added():
    model = network()
    model[0].bias.requires_grad_(False)
    optimizer = QuantizedOptimizer(optim.Adam(model[0].parameters()), **CASTS)
    optimizer.add_param_group({"params": model[2].weight, "lr": 0.1})
    train(model, optimizer, 2)
    assert_same_bits(model[0].bias, network()[0].bias)
    assert_same_bits(model[2].weight, quantize(model[2].weight, "e4m3"))


@pytest.mark.parametrize(
    "load", [lambda p, x: p.data.copy_(x), lambda p, x: setattr(p, "data", x.clone())]
)
def test_master_weights_notice_loaded_parameters(load):
    p, optimizer = one_weight(size=30, lr=2.0**-20, **CASTS)
    step_with(optimizer, p, 1.0)
    loaded = quantize(normal(30) + 5, "e4m3")
    load(p, loaded)
    step_with(optimizer, p, 0.0)
    assert_same_bits(p, loaded)


def test_a_master_weight_gathers_updates_that_the_weight_cannot_hold():
    p, optimizer = one_weight(lr=2.0**-8, weight="e4m3", master="float32")
    for _ in range(32):
        step_with(optimizer, p, 1.0)
    assert p.item() == 0.875


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_are_rounded_while_scaled(dtype):
    for scale, expected in ((None, 0), (2.0**20, -(2.0**-10))):
        p, optimizer = one_weight(0.0, dtype, lr=2.0**20, grad="e5m2", loss_scale=scale)
        step_with(optimizer, p, 2.0**-30)
        assert p.item() == expected


def test_unscaling_first_allows_clipping():
    p, optimizer = one_weight(0.0, grad="e5m2", loss_scale=16)
    optimizer.scale(3.1 * p.sum()).backward()
    optimizer.unscale_()
    optimizer.unscale_()
    assert p.grad.item() == 3
    nn.utils.clip_grad_value_(p, 1.1)
    optimizer.step()
    assert_same_bits(p, torch.tensor([-1.1]))


def test_bfloat16_updates_are_wide_and_rounded_once():
    # In bfloat16 the decay would vanish when it is added to the gradient.
    p, optimizer = one_weight(1.0, torch.bfloat16, weight_decay=2.0**-10)
    step_with(optimizer, p, 1.0)
    assert p.item() == -(2.0**-10)


def test_stochastic_bfloat16_needs_no_master():
    results = []
    for seed in (0, 0, 1):
        p, optimizer = one_weight(
            1.0, torch.bfloat16, 4000, weight_decay=1e-4, weight=Cast("bfloat16", "stochastic")
        )
        torch.manual_seed(seed)
        for _ in range(50):
            step_with(optimizer, p, 0.0)
        assert p.float().mean().item() == pytest.approx(1 - 50e-4, abs=3e-4)
        assert optimizer.state_dict()["qfast"]["masters"] == {}
        results.append(p)
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]


def saturating(place, fmt):
    model = nn.Sequential(
        nn.Linear(2, 2), Quantizer(backward=fmt if "quantizer" in place else None)
    )
    if place.startswith("grad_"):
        qfast.simulate(model, Policy(**{place: fmt}))
    if "compiled" in place:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    grad = fmt if place == "optimizer" else None
    return model, QuantizedOptimizer(
        optim.SGD(model.parameters(), 1), grad=grad, loss_scale="dynamic"
    )


@pytest.mark.parametrize(
    ("place", "fmt", "scale"),
    [
        *(
            (place, "e4m3", 256)
            for place in ("optimizer", "grad_output", "grad_weight", "compiled quantizer")
        ),
        ("quantizer", "e5m2", 32768),
        ("quantizer", "int8", 64),
        ("quantizer", "posit(8,1)", 4096),
        ("quantizer", Cast("int8", scale=4), 256),
        ("quantizer", "mxfp4", 65536),
        ("quantizer", "scaled(e2m1,16,scale=e4m3,rule=absmax)", 2048),
    ],
    ids=str,
)
def test_dynamic_scaling_backs_off_until_nothing_saturates(place, fmt, scale):
    model, optimizer = saturating(place, fmt)
    before = model[0].weight.clone()
    while torch.equal(model[0].weight, before) and optimizer.skipped_steps < 20:
        optimizer.zero_grad()
        optimizer.scale(model(torch.ones(1, 2)).sum()).backward()
        optimizer.step()
    assert optimizer.loss_scale == scale == 65536 / 2**optimizer.skipped_steps
    assert model[0].weight.isfinite().all()
    # Any other backward pass saturates as usual.
    assert not watchers
    assert (
        torch.autograd.grad(1e4 * model(torch.ones(1, 2)).sum(), model[0].weight)[0]
        .isfinite()
        .all()
    )


def test_a_skipped_step_changes_no_state_and_good_ones_raise_the_scale():
    p, optimizer = one_weight(
        momentum=0.9, master="float32", loss_scale=DynamicScale(8, interval=2)
    )
    scales = []
    for gradient in (torch.inf, 0.0, torch.nan, 0.0, 0.0):
        step_with(optimizer, p, gradient)
        scales.append(optimizer.loss_scale)
    assert (scales, p.item(), optimizer.state[p]["momentum_buffer"].item()) == (
        [4, 4, 2, 2, 4],
        1,
        0,
    )


def test_a_closure_is_called_once_and_its_loss_returned():
    p, optimizer = one_weight(master="float32", grad="e4m3", loss_scale=DynamicScale(512))
    calls = []

    def closure():
        optimizer.zero_grad()
        calls.append(p.sum())
        optimizer.scale(calls[-1]).backward()
        return calls[-1]

    assert [(optimizer.step(closure) is calls[-1], p.item()) for _ in range(2)] == [
        (True, 1),
        (True, 0),
    ]
    assert len(calls) == 2


@pytest.mark.parametrize(
    "make", [lambda p: optim.SGD(p, 0.5, momentum=0.5), optim.SparseAdam, optim.Adagrad]
)
@pytest.mark.parametrize("grad", ["e5m2", "mxfp8"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(make, grad):
    table = nn.Embedding.from_pretrained(
        quantize(normal(5, 8), "bfloat16"), freeze=False, sparse=True
    )
    casts = {"grad": grad, "state": "mxfp8", "master": "float32", "weight": "float16"}
    optimizer = QuantizedOptimizer(make(table.parameters()), **casts, loss_scale=DynamicScale(4))
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.scale((table(torch.tensor([1, 3, 3])) * normal(8)).sum()).backward()
        optimizer.step()
    assert_same_bits(table.weight.grad.to_dense()[3], quantize(2 * normal(8), grad))
    assert (table.weight != quantize(normal(5, 8), "bfloat16")).any(1).nonzero().tolist() == [
        [1],
        [3],
    ]


def test_a_copy_goes_on_alike_and_a_plain_state_loads():
    model = network()
    plain = optim.Adam(model.parameters())
    train(model, plain, 2)
    optimizer = QuantizedOptimizer(optim.Adam(model.parameters()), **CASTS)
    optimizer.load_state_dict(through_a_file(plain.state_dict()))
    train(model, optimizer, 1)
    twins = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), twins):
        train(*pair, 2)
    assert_same_parameters(twins[0], model)
    assert optimizer.state[model[0].bias]["step"] == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2"),
        ({"masters": {0: torch.ones(9)}}, "does not fit"),
        ({"masters": {7: torch.ones(1)}}, "does not fit"),
        *(({"loss_scale": bad}, "loss_scale must lie") for bad in (0, torch.nan, -1, torch.inf)),
        ({"steps": -1}, "stored steps"),
        ({"seed": 2**64}, "stored seed"),
    ],
)
def test_a_bad_state_changes_nothing(change, cause):
    p, optimizer = one_weight(
        momentum=0.5, master="float32", loss_scale=DynamicScale(2, interval=1)
    )
    step_with(optimizer, p, 1.0)
    state = through_a_file(optimizer.state_dict())
    step_with(optimizer, p, 1.0)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(state | {"qfast": state["qfast"] | change})
    assert optimizer.state[p]["momentum_buffer"].item() == 1.5
    assert (optimizer.loss_scale, optimizer.master_weight(p).item()) == (8, -1.5)
    with pytest.raises(ValueError, match="needs master="):
        one_weight(momentum=0.5)[1].load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weight": "e6m9"}, "weight: unknown format"),
        ({"loss_scale": 0}, "loss_scale must lie"),
        ({"loss_scale": "auto"}, "'dynamic'"),
        ({"grad": Cast("e4m3", generator=torch.Generator())}, "seed="),
        ({"momentum": 0.9, "state": {"momentum": "e4m3"}}, "has: momentum_buffer"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        step_with(*reversed(one_weight(**options)), 1.0)


def test_a_loss_that_was_not_scaled_is_refused():
    p, optimizer = one_weight(loss_scale=1000)
    p.sum().backward()
    with pytest.raises(RuntimeError, match=r"scale\(loss\)"):
        optimizer.step()
    assert (p.item(), p.grad.item()) == (1, 1)


@pytest.mark.parametrize("role", ["weight", "master"])
def test_a_cast_that_would_lose_negative_weights_gets_a_warning(role):
    with pytest.warns(UserWarning, match=f"{role}: .* no negative values") as caught:
        one_weight(**{role: qfast.Scaled("uint4", 128, scale="float32", rule="absmax")})
    assert caught[0].filename == __file__


def test_a_master_weight_survives_a_rearrangement_of_the_groups():
    first, second = (nn.Parameter(normal(99, seed=seed)) for seed in (1, 2))

    def wrap(parameters):
        return QuantizedOptimizer(optim.SGD(parameters, 1), CASTS["weight"], master="float32")

    optimizer = wrap([first, second])
    step_with(optimizer, second, 0.0)
    optimizer.param_groups = [optimizer.param_groups[0] | {"params": [second]}]
    resumed = wrap([second])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    step_with(resumed, second, 0.0)
    assert_same_bits(resumed.master_weight(second), normal(99, seed=2))
