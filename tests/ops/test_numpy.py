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
