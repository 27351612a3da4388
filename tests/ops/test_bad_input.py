import pytest
import torch

import qfast

from ..support.helpers import assert_same_bits, normal


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"fmt": "e6m9"}, ValueError, "unknown format 'e6m9'"),
        ({"fmt": ["e4m3"]}, TypeError, "a format must be"),
        ({"fmt": torch.complex64}, ValueError, "unknown format 'complex64'"),
        ({"rounding": "closest"}, ValueError, "unknown rounding mode 'closest'"),
        ({"rounding": None}, TypeError, "rounding mode must be a string"),
        ({"overflow": "clamp"}, ValueError, "unknown overflow rule"),
        ({"overflow": "wrap"}, ValueError, "does not apply to float"),
        ({"fmt": "posit8", "overflow": "nan"}, ValueError, "does not apply to posit"),
        ({"fmt": "fixed(8,symmetric=true)", "overflow": "wrap"}, ValueError, "symmetric"),
        ({"random_bits": 33}, ValueError, "random_bits must be from 1 to 32"),
        ({"random_bits": 32.0}, TypeError, "random_bits must be an integer"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": 2**64}, ValueError, "seed must be from 0"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"offset": -1}, ValueError, "offset must be from 0"),
        ({"offset": None}, TypeError, "offset must be an integer"),
        ({"generator": 3}, TypeError, "torch.Generator"),
        ({"seed": 1, "generator": torch.Generator()}, ValueError, "at most one"),
        ({"noise": torch.zeros(4, 6)}, TypeError, "noise must have an integer dtype"),
        ({"noise": torch.zeros(24, dtype=torch.int32)}, ValueError, "noise has shape"),
        ({"noise": torch.zeros(4, 6, dtype=torch.int32, device="meta")}, ValueError, "noise is on"),
        ({"noise": 3}, TypeError, "noise must be a strided tensor"),
        ({"dtype": "float32"}, TypeError, "dtype must be a torch.dtype"),
        ({"dtype": torch.float64}, TypeError, "out has dtype"),
    ],
)
def test_a_bad_option_writes_and_draws_nothing(options, error, cause, requires_grad):
    x, out = normal(4, 6).requires_grad_(requires_grad), torch.full((4, 6), 7.0)
    qfast.quantize(x, "e4m3", "stochastic")  # so that a valid neighbour is in every cache
    state = torch.get_rng_state()
    with pytest.raises(error, match=cause):
        qfast.quantize(x, **{"fmt": "e4m3", "rounding": "stochastic", "out": out} | options)
    assert (out == 7).all()
    assert out._version == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "dtype", [torch.int32, torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fn]
)
def test_other_dtypes_are_refused(dtype):
    name = str(dtype).removeprefix("torch.")
    with pytest.raises(TypeError, match=f"input's dtype must be .* got {name}"):
        qfast.quantize(torch.zeros(3).to(dtype), "e4m3")
    with pytest.raises(TypeError, match=f"dtype must be .* got {name}"):
        qfast.quantize(torch.zeros(3), "e4m3", dtype=dtype)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_other_kinds_of_input_are_refused():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    for x in (1.5, [1.5], None, nested, torch.ones(2, 2).to_mkldnn()):
        with pytest.raises(TypeError, match="the input must be"):
            qfast.quantize(x, "e4m3")


@pytest.mark.parametrize(
    ("views", "error", "cause"),
    [
        (lambda m: (m[0], m[1, 1:]), ValueError, "out has shape"),
        (lambda m: (m[0], m[1].numpy()), TypeError, "out must be a tensor"),
        (lambda m: (m[0], m[1].to_sparse()), ValueError, "out has layout"),
        (lambda m: (m[0], m[1].to("meta")), ValueError, "out has device"),
        (lambda m: (m[:-1], m[1:]), ValueError, "partly overlaps"),
        (lambda m: (m[1:], m[:-1]), ValueError, "partly overlaps"),
        (lambda m: (m, m.t()), ValueError, "partly overlaps"),
        (lambda m: (m[0].expand(6, 6), m), ValueError, "partly overlaps"),
        (lambda m: (m[:3], m[5].expand(3, 6)), ValueError, "out's elements overlap"),
        (lambda m: (m[:5, :2], m[5].unfold(0, 2, 1)), ValueError, "out's elements overlap"),
        (lambda m: (m[0], torch.nn.Parameter(m)[1]), ValueError, "leaf that requires grad"),
    ],
)
def test_a_bad_out_is_left_alone(views, error, cause):
    memory = normal(6, 6)
    x, out = views(memory)
    with pytest.raises(error, match=cause):
        qfast.quantize(x, "e2m1", out=out)
    assert_same_bits(memory, normal(6, 6))


def test_out_may_not_share_memory_under_another_dtype():
    x = normal(8)
    with pytest.raises(ValueError, match="partly overlaps"):
        qfast.quantize(x, "e2m1", dtype=torch.half, out=x.view(torch.half)[:8])
    with pytest.raises(ValueError, match="out overlaps noise"):
        qfast.quantize(normal(8), "e2m1", "stochastic", noise=x.view(torch.int32), out=x)


def test_freed_storage_does_not_end_the_process():
    x = normal(1000)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        qfast.quantize(x, "e4m3")


def test_an_unknown_backend():
    with pytest.raises(ValueError, match=r"'sse2' is unknown .* scalar"), qfast.use_backend("sse2"):
        pass
