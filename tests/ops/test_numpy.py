import numpy as np
import pytest
import torch

import qfast
import qref

from ..support.helpers import assert_same_bits

X = np.random.default_rng(0).normal(size=(6, 50))


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        unaligned,
        lambda x: x,
        lambda x: x[::-1, ::-3],
        lambda x: x[:0],
        lambda x: x[0, 0, ...],
        lambda x: np.broadcast_to(x[0], (3, 50)),
    ],
)
def test_arrays_give_arrays(backend, dtype, view):
    x = view(X.astype(dtype))
    got = qfast.quantize(x, "e2m1", "stochastic", seed=2)
    assert (type(got), got.dtype, got.flags.writeable) == (np.ndarray, x.dtype, True)
    assert_same_bits(got, qref.quantize(x, "e2m1", "stochastic", seed=2))


def test_bfloat16_arrays():
    x = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    got = qfast.quantize(x, "e2m1")
    assert got.dtype == x.dtype
    assert_same_bits(got, qref.quantize(x, "e2m1"))


def test_a_scalar_gives_a_scalar():
    got = qfast.quantize(np.float32(2.6), "e2m1")
    assert (type(got), got) == (np.float32, 3)


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2"), "float16", torch.float16])
def test_dtype(dtype):
    assert qfast.quantize(X, "e4m3", dtype=dtype).dtype == np.float16


@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_in_place(dtype):
    x = X.astype(dtype)[::-1]
    assert qfast.quantize(x, "e2m1", out=x) is x
    assert_same_bits(x, qref.quantize(X[::-1], "e2m1"))


def test_noise_and_generators_act_as_for_tensors():
    noise = np.arange(X.size, dtype=np.uint16).reshape(X.shape)
    options = {"noise": noise, "random_bits": 4}
    assert_same_bits(
        qfast.quantize(X, "e2m1", "stochastic", **options),
        qref.quantize(X, "e2m1", "stochastic", **options),
    )
    got, expected = (
        qfast.quantize(x, "e2m1", "stochastic", generator=torch.Generator().manual_seed(1))
        for x in (X, torch.from_numpy(X))
    )
    assert_same_bits(got, expected)


def test_bad_arrays_write_nothing():
    x = X.copy()
    with pytest.raises(ValueError, match="partly overlaps"):
        qfast.quantize(x, "e2m1", out=x[::-1])
    with pytest.raises(ValueError, match="read-only"):
        qfast.quantize(x, "e2m1", out=unaligned(x))
    with pytest.raises(ValueError, match="out has shape"):
        qfast.quantize(x[1:], "e2m1", out=x)
    with pytest.raises(TypeError, match="out has dtype"):
        qfast.quantize(x.astype("f4"), "e2m1", out=x)
    with pytest.raises(TypeError, match="out must be an array"):
        qfast.quantize(x, "e2m1", out=torch.from_numpy(x))
    with pytest.raises(TypeError, match="got int64"):
        qfast.quantize(np.arange(3), "e2m1")
    assert_same_bits(x, X)


def reversed_row(x):
    return x[:1].copy()[::-1]


def field_of_one_record(x):
    records = np.zeros(1, [("values", x.dtype, x.shape[1:]), ("flag", "u1")])
    records["values"] = x[0]
    return records["values"]


@pytest.mark.parametrize(
    "view",
    [
        reversed_row,
        field_of_one_record,
        lambda x: x[:, :1].copy()[:, ::-1],
        lambda x: x[0, :1][::-1],
        lambda x: x[::-1, :0],
    ],
)
def test_a_stride_that_is_never_stepped_may_be_anything(backend, view):
    whole = np.arange(X.size).reshape(X.shape)
    operands = {"x": X, "noise": whole, "scale": np.abs(X) + 0.5, "zero_point": whole % 3}
    odd = {name: view(array) for name, array in operands.items()}
    plain = {name: array.copy() for name, array in odd.items()}
    options = {"fmt": "int4", "rounding": "stochastic", "random_bits": 4}
    expected = qref.quantize(**plain, **options)
    assert_same_bits(qfast.quantize(**odd, **options), expected)
    assert_same_bits(qfast.quantize(**odd, **options, out=view(np.zeros_like(X))), expected)
    assert_same_bits(qfast.pack(**odd, **options).unpack(), expected)
    assert qfast.encode(**odd, **options).tolist() == qfast.encode(**plain, **options).tolist()
    codes = view((whole % 8).astype(np.uint8))
    assert qfast.decode(codes, "int4").tolist() == codes.tolist()


def masked(dtype="f8"):
    values = np.array([[1.1, 1e6, 2.6], [np.nan, 5, 7]], dtype)
    return np.ma.array(values, mask=[[0, 1, 0], [1, 1, 1]])


ROUNDED = [[1, None, 3], [None] * 3]


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_an_unscaled_format_keeps_the_mask(backend, dtype):
    x = masked(dtype)
    assert qfast.quantize(x, "e2m1").tolist() == ROUNDED
    assert qfast.quantize(x, "e2m1", out=np.ma.zeros(x.shape, dtype)).tolist() == ROUNDED
    assert qfast.quantize(x, "e2m1", out=x).tolist() == ROUNDED
    x = masked(dtype)
    qfast.quantize(x, "e2m1", out=x.data)
    assert x.tolist() == ROUNDED


def test_a_mask_that_out_cannot_hold_is_refused():
    out = np.zeros((2, 3))
    with pytest.raises(ValueError, match="out cannot hold a mask"):
        qfast.quantize(masked(), "e2m1", out=out)
    assert not out.any()


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4", "scaled(e4m3,tensor,scale=float32,rule=absmax)"])
def test_a_masked_value_never_sets_a_scale(fmt):
    x = masked()
    for function in (qfast.quantize, qfast.pack):
        with pytest.raises(ValueError, match=r"masked values.*filled\(0\)"):
            function(x, fmt)
    advised = np.ma.array(qfast.quantize(x.filled(0), fmt), mask=x.mask)
    assert_same_bits(advised.compressed(), qref.quantize(x.compressed(), fmt))


def test_codes_cannot_carry_a_mask():
    codes = np.ma.array([1, 2], np.uint8, mask=[0, 1])
    for function, x in ((qfast.encode, masked()), (qfast.pack, masked()), (qfast.decode, codes)):
        with pytest.raises(ValueError, match="cannot carry a mask"):
            function(x, "e4m3")


def test_a_mask_that_hides_nothing_is_accepted(backend):
    x, scale = np.ma.array(X, mask=False), np.ma.array(0.5, mask=False)
    assert_same_bits(qfast.quantize(x, "mxfp4").filled(0), qref.quantize(X, "mxfp4"))
    assert_same_bits(qfast.pack(x, "mxfp4").unpack(), qref.quantize(X, "mxfp4"))
    assert (qfast.encode(x, "int8", scale=scale) == qfast.encode(X, "int8", scale=0.5)).all()


@pytest.mark.parametrize("function", [qfast.quantize, qfast.encode, qfast.pack])
@pytest.mark.parametrize("name", ["scale", "zero_point", "noise"])
def test_a_masked_operand_of_an_unmasked_input_is_refused(function, name):
    operand = np.ma.array([1, 2], mask=[0, 1])
    with pytest.raises(ValueError, match=rf"{name}.*masked.*filled"):
        function(np.ones(2), "int8", "stochastic", **{name: operand})


def test_operands_may_be_masked_where_the_input_is(backend):
    x = masked()
    scale = np.abs(x).max(axis=1, keepdims=True) / 7
    zero_point = np.ma.array([[0], [99]], mask=scale.mask)
    noise = np.ma.array(np.zeros(x.shape, int), mask=x.mask)
    got = qfast.quantize(x, "int4", "stochastic", scale=scale, zero_point=zero_point, noise=noise)
    seen = x.compressed()
    expected = qref.quantize(seen, "int4", "stochastic", scale=2.6 / 7, noise=noise.compressed())
    assert (got.mask == x.mask).all()
    assert_same_bits(got.compressed(), expected)
    with pytest.raises(ValueError, match="masked value counts as NaN"):
        qfast.quantize(x, "int4", scale=scale[::-1])
