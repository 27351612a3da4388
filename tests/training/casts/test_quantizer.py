import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qfast import Cast, Policy, quantize, round_weights, simulate
from qfast.nn import Quantizer, strip_quantizers

from ...support.helpers import assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def gradient(function, x, upstream):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, upstream)[0]


def test_a_cast_is_frozen_data():
    cast = Cast("e4m3", "nearest", overflow="saturate", scale=0.5)
    assert cast == pickle.loads(pickle.dumps(cast)) == eval(repr(cast))
    assert len({cast, copy.deepcopy(cast), Cast("e4m3")}) == 2
    assert_same_bits(cast(normal(9)), quantize(normal(9), "e4m3", overflow="saturate", scale=0.5))
    with pytest.raises(AttributeError):
        cast.rounding = "to_odd"


@pytest.mark.parametrize("option", ["scale", "zero_point"])
@pytest.mark.parametrize("make", [torch.tensor, np.array, lambda v: torch.tensor(v).bfloat16()])
def test_casts_and_policies_compare_tensors_and_arrays_by_value(make, option):
    def cast(values):
        return Cast("uint4", **{"zero_point": 1, option: values})

    equal = [cast(make([1.0, 2.0])), cast(make([1.0, 2.0])), cast(torch.tensor([1, 2]))]
    others = [cast(make(values)) for values in ([1.0, 3.0], [[1.0], [2.0]], [1.0, 2.0, 2.0])]
    others += [cast(1), cast(None), cast(torch.ones(2, device="meta"))]
    for wrap in (lambda each: each, Policy):
        first = wrap(equal[0])
        assert [first == wrap(each) for each in equal] == [True] * 3
        assert [first != wrap(each) for each in others] == [True] * 6
        assert len({wrap(each) for each in equal + others}) == 7
        assert first == pickle.loads(pickle.dumps(first))
    assert len({cast(2), cast(make(2.0)), cast(make([2.0]))}) == 1
    assert equal[0] != "uint4"


def test_a_cast_stays_in_a_set_while_its_scale_is_learned():
    cast = Cast("int4", scale=nn.Parameter(torch.ones(2)))
    casts, before = {cast}, copy.deepcopy(cast)
    cast.scale.data *= 2
    assert (cast in casts, before in casts) == (True, False)


def test_tied_weights_agree_if_their_scales_are_equal():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].weight = model[1].weight = nn.Parameter(normal(2, 2))
    scale = torch.tensor([[0.5], [0.25]])
    policies = {name: Policy(weight=Cast("int4", scale=scale.clone())) for name in "01"}
    with simulate(model, policies):
        expected = model(normal(3, 2))
    assert round_weights(model, policies, normal(3, 2)) == ["0.weight"]
    assert_same_bits(model(normal(3, 2)), expected)


@pytest.mark.parametrize(("fmt", "sign"), [("table([1,2,4])", 1), ("table([-4,-2,-1])", -1)])
def test_a_table_of_one_sign_clips_at_both_ends(fmt, sign):
    x = sign * torch.tensor([-1, 0, 0.5, 1, 3, 4, 5])
    _, grad = gradient(Quantizer(fmt, clip_gradient=True), x, torch.ones(7))
    assert grad.tolist() == [0, 0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Cast("e4m3", "stochastic", seed=1), "same random bits"),
        (lambda: Cast("e4m3", "stochastic", noise=torch.ones(1)), "same random bits"),
        (lambda: Cast("e4m3", out=None), "no option 'out'"),
        (lambda: Cast("e4m3", "closest"), "rounding mode"),
        (lambda: Cast("posit8", overflow="nan"), "does not apply"),
        (lambda: Cast("e4m3", scale=-1), "positive"),
        (lambda: Cast("e4m3", generator=1), "Generator"),
        (lambda: Quantizer(backward="e6m9"), "backward: unknown format"),
        (lambda: Quantizer(backward=Cast("e4m3", dtype=torch.half)), "keeps its dtype"),
        (lambda: Quantizer(backward="e4m3", clip_gradient=True), "needs a forward cast"),
        (lambda: Quantizer("e4m3")([1.0]), "one tensor"),
    ],
)
def test_bad_input(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()


@pytest.mark.parametrize("forward", ["e2m1", None])
@pytest.mark.parametrize("backward", ["mxfp4", None])
def test_each_direction_has_its_format(forward, backward):
    x, upstream = normal(3, 40), normal(3, 40, seed=1)
    y, grad = gradient(Quantizer(forward, backward), x, upstream)
    assert_same_bits(y, quantize(x, forward) if forward else x)
    assert_same_bits(grad, quantize(upstream, backward) if backward else upstream)


@pytest.mark.parametrize(
    ("cast", "x", "kept"),
    [
        ("e4m3", [448, 460, 470, -500, 1e-9, torch.inf], [1, 1, 0, 0, 1, 0]),
        ("e5m2", [57344, 1e6, 0], [1, 0, 1]),
        (Cast("uint4", scale=0.5, zero_point=2), [-1.2, -1.3, 6.7, 6.8], [1, 0, 1, 0]),
        ("posit(4,0)", [4, 4.5, -5, 1e-9, -1e-9, 0], [1, 0, 0, 1, 1, 1]),
        ("table([1,2])", [0.5, 1, 2, 3], [0, 1, 1, 0]),
        ("table([-4,-2,-1])", [-0.5, -1, -3, -5, 0, 1], [0, 1, 1, 0, 0, 0]),
        ("mxfp4", [7, 6, 0.01, -6.5], [0, 1, 1, 0]),
        ("scaled(e4m3,tensor,scale=float32,rule=absmax)", [0.7, -0.3, 0.1234], [1, 1, 1]),
    ],
)
def test_the_gradient_is_zeroed_where_the_input_was_clipped(cast, x, kept):
    x = torch.tensor(x, dtype=torch.float32)
    y, grad = gradient(Quantizer(cast, clip_gradient=True), x, torch.ones_like(x))
    assert grad.tolist() == kept
    assert_same_bits(y, Quantizer(cast)(x))


def test_a_stochastic_cast_is_clipped_only_where_it_drew_upward():
    torch.manual_seed(0)
    quantizer = Quantizer(Cast("e5m2", "stochastic"), clip_gradient=True)
    y, grad = gradient(quantizer, torch.full((200,), 60000.0), torch.ones(200))
    assert torch.equal(grad == 0, y.isinf())
    assert 0 < grad.sum() < 200


def test_an_in_place_relu_may_follow_a_backward_only_quantizer():
    x, upstream = normal(50), normal(50, seed=1)
    _, grad = gradient(nn.Sequential(Quantizer(backward="e2m1"), nn.ReLU(True)), x, upstream)
    assert_same_bits(grad, quantize(upstream.where(x > 0, 0), "e2m1"))


def test_channels_last_and_autocast():
    x = normal(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    for quantizer in (Quantizer("e4m3", "e5m2"), Quantizer(backward="e5m2")):
        assert all(t.stride() == x.stride() for t in gradient(quantizer, x, x))
    layer = nn.Linear(4, 4)
    with torch.autocast("cpu"):
        y, grad = gradient(nn.Sequential(layer, Quantizer("e2m1", "e2m1")), x, x.bfloat16())
        assert_same_bits(y, quantize(layer(x), "e2m1"))
    assert (y.dtype, grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_stochastic_rounding_is_seeded_and_equal_on_recomputation(reentrant):
    cast = Cast("e2m1", "stochastic")

    def block(x):
        return Quantizer(cast, cast)(x).square()

    results = []
    for function in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x = normal(500).requires_grad_()
        function(x).backward(normal(500, seed=1))
        results.append(x.grad)
    assert_same_bits(*results)


def test_a_sparse_gradient_is_rounded():
    table = nn.Embedding(9, 40, sparse=True)
    weight = Quantizer(backward="mxfp4")(table.weight)
    nn.functional.embedding(torch.tensor([1, 4]), weight, sparse=True).backward(normal(2, 40))
    assert_same_bits(table.weight.grad.to_dense()[[1, 4]] + 0, quantize(normal(2, 40), "mxfp4") + 0)


def test_a_learned_scale_is_a_parameter_of_the_module():
    quantizer = Quantizer(Cast("int4", scale=nn.Parameter(torch.tensor(0.3))))
    quantizer(normal(50)).sum().backward()
    assert quantizer.forward_scale.grad != 0
    quantizer.load_state_dict({"forward_scale": torch.tensor(2.0)}, assign=True)
    assert quantizer(torch.tensor(3.3)) == 4
    assert Quantizer("e4m3", "e5m2").state_dict() == {}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.half(),
        lambda model: model.type(torch.HalfTensor),
        lambda model: model.double().bfloat16().float(),
    ],
)
def test_scales_keep_their_precision_in_a_converted_model(convert, learned):
    scale = nn.Parameter(torch.tensor(0.01)) if learned else torch.tensor(0.01)
    given = Cast("int16", scale=scale, zero_point=torch.tensor(2049))
    model = nn.Sequential(Quantizer(given), nn.PReLU())
    x = torch.tensor([0.53515625], dtype=torch.bfloat16)
    model(x.float()).backward()
    quantizer = convert(model)[0]
    assert quantizer(x).item() == 0.5390625
    assert quantizer.forward_zero_point.item() == 2049
    assert_same_bits(quantizer.forward_scale, torch.tensor(0.01))
    if learned:
        assert quantizer.forward_scale is scale
        assert scale.grad.dtype == torch.float32
    model.to("meta", torch.float16)
    assert (quantizer.forward_scale.is_meta, quantizer.forward_scale.dtype) == (True, torch.float32)
    assert model[1].weight.dtype == torch.float16
    assert model.double()[0].forward_scale.dtype == torch.float64


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    "cast",
    [
        Cast("int4", "stochastic", scale=torch.tensor(0.25), zero_point=torch.tensor(1.0)),
        Cast("nf4", scale=nn.Parameter(torch.tensor(0.5))),
    ],
    ids=["fixed", "table"],
)
@pytest.mark.slow
def test_tensor_scales_compile_in_both_directions(cast, clip):
    torch.compiler.reset()
    quantizer, results = Quantizer(cast, cast, clip_gradient=clip), []
    for module in (quantizer, torch.compile(quantizer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(gradient(module, normal(99), normal(99, seed=1)))
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)


def saved(trace, x):
    file = io.BytesIO()
    traced = torch.jit.trace(trace, x)
    assert "qfast" in str(traced.inlined_graph)
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(
            lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda module, x: torch.compile(module, fullgraph=True), marks=pytest.mark.toolchain
        ),
        lambda module, x: torch.export.export(module, (x,)).module(),
        saved,
        lambda module, x: pickle.loads(pickle.dumps(module)),
    ],
    ids=["compile", "inductor", "export", "trace", "pickle"],
)
def test_a_captured_module_rounds_both_ways(capture):
    model = nn.Sequential(
        Quantizer(Cast("int4", scale=torch.tensor(0.25)), "mxfp4", clip_gradient=True),
        Quantizer(backward="e4m3"),
        nn.ReLU(inplace=True),
        Quantizer("bfloat16"),
    )
    x, upstream = normal(3, 40), normal(3, 40, seed=1)
    got = gradient(capture(model, normal(3, 40, seed=2)), x, upstream)
    for pair in zip(got, gradient(model, x, upstream), strict=True):
        assert_same_bits(*pair)


@pytest.mark.slow
def test_a_compiled_stochastic_cast_draws_afresh_both_ways():
    cast = Cast("e2m1", "stochastic")
    compiled = torch.compile(Quantizer(cast, cast), fullgraph=True, backend="aot_eager")
    first, second = (gradient(compiled, normal(99), normal(99)) for _ in range(2))
    assert not any(map(torch.equal, first, second))


def test_torch_func_and_double_backward():
    quantizer, x = Quantizer("e2m1", "e4m3"), normal(4, 9)

    def cube(x):
        return quantizer(x).pow(3).sum()

    expected = quantize(3 * quantize(x, "e2m1") ** 2, "e4m3")
    assert_same_bits(torch.func.grad(cube)(x), expected)
    assert_same_bits(torch.vmap(torch.func.grad(cube))(x), expected)
    assert_same_bits(torch.func.jvp(quantizer, (x,), (x,))[1], x)
    (first,) = torch.autograd.grad(cube(x.requires_grad_()), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert_same_bits(second, quantize(6 * quantize(x, "e2m1"), "e4m3"))


def test_quantizers_can_be_stripped():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(Quantizer("e2m1"), nn.Sequential(layer, Quantizer("e2m1")))
    keys = list(model.state_dict())
    assert_same_bits(strip_quantizers(model)(normal(3, 4)), layer(normal(3, 4)))
    assert list(model.state_dict()) == keys
