import io
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import qfast
from qfast import Packed

from ...support import strategies
from ...support.helpers import DTYPES, assert_same_bits, normal

CALLS = [
    ("posit(9,1)", {}),
    ("mxfp6_e2m3", {"axis": 0}),
    ("nvfp4", {"dtype": torch.bfloat16}),
    ("scaled(table([-1,1]),(4,4),scale=float16,rule=absmax)", {}),
    ("uint4", {"scale": torch.rand(37, 1) + 0.1, "zero_point": 8}),
    ("uint4", {"scale": torch.rand(37, 4) + 0.1, "zero_point": 8, "block": 16}),
    ("nvfp4_4over6", {"tensor_scale": 0.003}),
    ("scaled(int4,16,scale=float16,rule=minmax)", {"axis": 0}),
]


@pytest.mark.parametrize(("fmt", "options"), CALLS)
def test_a_state_survives_saving(fmt, options):
    x, file = normal(37, 50), io.BytesIO()
    torch.save(qfast.pack(x, fmt, **options).state_dict(), file)
    file.seek(0)
    packed = Packed.from_state_dict(torch.load(file, weights_only=True))
    expected = qfast.quantize(x, fmt, **options)
    assert (packed.format, packed.shape, packed.dtype) == (
        qfast.get_format(fmt),
        x.shape,
        expected.dtype,
    )
    assert_same_bits(packed.unpack(), expected)
    assert_same_bits(pickle.loads(pickle.dumps(packed)).to("cpu").unpack(), expected)


def test_only_a_state_with_newer_parts_has_the_newer_version():
    states = [qfast.pack(normal(37, 50), fmt, **options).state_dict() for fmt, options in CALLS]
    assert [state["version"] for state in states] == [1, 1, 1, 1, 1, 2, 1, 2]


def test_a_state_of_version_1_opens():
    state = {
        "version": 1,
        "format": "scaled(float(2,1,specials=none),2,scale=float(4,3,specials=fn),rule=two_level)",
        "shape": [1, 3],
        "axis": -1,
        "dtype": "float16",
        "source_dtype": "float32",
        "data": torch.tensor([0xA7, 0x03], dtype=torch.uint8),
        "scales": torch.tensor([[0x38, 0x40]], dtype=torch.uint8),
        "tensor_scale": torch.tensor(0.25),
    }
    assert Packed.from_state_dict(state).unpack().tolist() == [[1.5, -0.25, 0.75]]


@pytest.mark.parametrize(("fmt", "bits"), [("mxfp4", 4.25), ("mxfp6_e3m2", 6.25), ("int1", 1)])
def test_storage_is_dense(fmt, bits):
    assert qfast.pack(normal(64, 4096), fmt).nbytes == 64 * 4096 * bits / 8


def test_zero_points_count_in_the_size_and_are_checked():
    packed = qfast.pack(normal(4, 256), "scaled(uint4,128,scale=float16,rule=minmax)")
    assert packed.nbytes == 4 * 256 // 2 + 8 * (2 + 1)
    state = packed.state_dict()
    with pytest.raises(ValueError, match="16 is not a code of"):
        Packed.from_state_dict(state | {"zero_points": torch.full((4, 2), 16).byte()}).unpack()
    del state["zero_points"]
    with pytest.raises(ValueError, match="packed zero_points should be"):
        Packed.from_state_dict(state)


def test_mxfp4_bytes_are_torchaos():
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = normal(8, 64)
    ours, theirs = qfast.pack(x, "mxfp4"), mx_tensor.MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32)
    assert torch.equal(ours.data, theirs.qdata.view(torch.uint8).flatten())
    assert torch.equal(ours.scales, theirs.scale.view(torch.uint8))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sign_of_a_nan_is_not_stored(backend, dtype):
    nan = torch.tensor([torch.nan], dtype=dtype).abs()
    assert qfast.pack(torch.cat([nan, -nan]), "mxfp4").codes().tolist() == [7, 7]


def test_a_packed_tensor_keeps_its_own_copy_of_a_scale():
    x, scale = normal(5), torch.ones(5)
    packed = qfast.pack(x, "int4", scale=scale)
    scale *= 2
    assert_same_bits(packed.unpack(), qfast.quantize(x, "int4"))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"version": 4}, ValueError, "has version 4"),
        ({"format": None}, ValueError, "lacks format"),
        ({"colour": "red"}, ValueError, "colour"),
        ({"shape": [4, 10**9]}, ValueError, "packed data should be"),
        ({"shape": [-4, -40]}, ValueError, "packed size"),
        ({"axis": 0}, ValueError, "packed scales should be"),
        ({"axis": 5}, ValueError, "axis must be"),
        ({"dtype": "int8"}, TypeError, "dtype must be"),
        ({"data": torch.zeros(80)}, ValueError, "packed data should be"),
        ({"data": [1, 2]}, TypeError, "data must be a tensor"),
        ({"scales": None}, ValueError, "packed scales should be"),
        ({"tensor_scale": None}, ValueError, "packed tensor_scale should be"),
        ({"zero_points": torch.zeros(4, 3).byte()}, ValueError, "packed zero_points should be"),
        ({"block": 16}, ValueError, "has its own blocks"),
        ({"block": "16"}, TypeError, "block must be"),
        ({"scale": torch.ones(())}, ValueError, "chooses its own scales"),
    ],
)
def test_a_damaged_state_is_refused(change, error, cause):
    state = qfast.pack(normal(4, 40), "nvfp4").state_dict() | change
    with pytest.raises(error, match=cause):
        Packed.from_state_dict({key: value for key, value in state.items() if value is not None})


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4_torchao"])
@pytest.mark.parametrize("bad", [0.0, -0.0, torch.nan, -1.0, torch.inf])
def test_a_damaged_tensor_scale_is_refused(fmt, bad):
    packed = qfast.pack(normal(4, 40), fmt)
    with pytest.raises(ValueError, match="tensor_scale must be positive"):
        Packed.from_state_dict(packed.state_dict() | {"tensor_scale": torch.tensor(bad)})
    packed.tensor_scale.fill_(bad)
    with pytest.raises(ValueError, match="tensor_scale must be positive"):
        packed.unpack()


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4_torchao"])
@pytest.mark.parametrize("size", [0, 1e-44, 1e-40, 1e38, torch.nan])
def test_every_tensor_scale_that_pack_makes_is_accepted(fmt, size):
    x = normal(2, 32).clamp(-3, 3) * size
    state = qfast.pack(x, fmt).state_dict()
    assert_same_bits(Packed.from_state_dict(state).unpack(), qfast.quantize(x, fmt))


def test_a_damaged_code_is_refused():
    state = qfast.pack(normal(4), "table([1,2,3])").state_dict()
    state["data"] = torch.tensor([0xFF], dtype=torch.uint8)
    with pytest.raises(ValueError, match="code outside"):
        Packed.from_state_dict(state).unpack()


@settings(max_examples=150)
@given(
    strategies.scaled_formats() | strategies.small_formats,
    st.sampled_from(qfast.ROUNDING_MODES),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.data(),
)
def test_every_backend_stores_the_same_state(fmt, rounding, dtype, data):
    """The compiled kernels make most codes in 32-bit lanes, and the portable ones never do."""
    scaled = isinstance(fmt, qfast.Scaled)
    assume(max(fmt.bits, fmt.scale.bits if scaled else 0) <= 32)
    x = data.draw(strategies.wide_ranging((3, 48), dtype))
    options = {} if scaled else {"scale": data.draw(st.sampled_from([None, 0.3, 1e-30, 1e30]))}
    found = []
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            packed = qfast.pack(x, fmt, rounding, seed=1, check=False, **options)
            found.append((packed, packed.unpack(check=False)))
    expected, values = found.pop()
    for packed, unpacked in found:
        assert_same_bits(unpacked, values)
        for name in ("data", "scales", "tensor_scale", "zero_blocks"):
            part = getattr(packed, name)
            assert part is None or torch.equal(part, getattr(expected, name))


@pytest.mark.parametrize(
    ("fmt", "size"), [("scaled(nf4,16,scale=bfloat16,rule=two_level)", 0.3), ("nvfp4", 1e-35)]
)
def test_a_subnormal_tensor_scale_survives_flush_to_zero(backend, fmt, size):
    x = torch.linspace(-size, size, 16)
    packed = qfast.pack(x, fmt)
    assert 0 < packed.tensor_scale < torch.finfo(torch.float32).smallest_normal
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no flush-to-zero mode")
    try:
        got = packed.unpack()
    finally:
        torch.set_flush_denormal(False)
    assert got.any()
    assert_same_bits(got, qfast.quantize(x, fmt))
