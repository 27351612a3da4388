import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qfast
from qref._formats import overflow_rules

from ..support import strategies
from ..support.helpers import DTYPES, assert_same_bits, normal, reference

roundings = st.sampled_from(qfast.ROUNDING_MODES)


def on_every_backend(function):
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            yield function()


@settings(max_examples=500)
@given(strategies.formats, roundings, strategies.dtypes, st.none() | strategies.dtypes, st.data())
def test_any_format_equals_qref(fmt, rounding, source, output, data):
    x = strategies.edge_cases(fmt, source)
    options = {
        "overflow": data.draw(st.sampled_from(overflow_rules(fmt))),
        "random_bits": data.draw(st.integers(1, 32)),
        "seed": data.draw(strategies.seeds),
        "dtype": output or source,
    }
    expected = reference(x, fmt, rounding, **options)
    for got in on_every_backend(lambda: qfast.quantize(x, fmt, rounding, **options)):
        assert got.dtype == options["dtype"]
        assert_same_bits(got, expected)


@given(strategies.shapes(), strategies.dtypes, st.data())
def test_any_layout_equals_qref(shape, dtype, data):
    values = normal(*shape, dtype=dtype)
    fmt = data.draw(st.sampled_from(["e2m1", "posit(5,1)"]))
    rounding = data.draw(st.sampled_from(["nearest_even", "stochastic", "stochastic"]))
    options = {"dtype": data.draw(st.just(dtype) | strategies.dtypes)}
    if data.draw(st.booleans()):
        options |= {"seed": 5, "offset": data.draw(st.integers(0, 9) | st.just(2**34 - 50))}
    else:
        noise = torch.randint(2**32, shape, generator=torch.Generator().manual_seed(1))
        options["noise"] = data.draw(strategies.laid_out(noise))
    expected = reference(values, fmt, rounding, **options)

    x = data.draw(strategies.laid_out(values))
    out = data.draw(strategies.laid_out(torch.zeros(shape, dtype=options["dtype"])))
    whole = torch.empty(0, dtype=out.dtype).set_(out.untyped_storage())
    untouched = int((whole == 7).sum())
    for got in on_every_backend(lambda: qfast.quantize(x, fmt, rounding, **options)):
        assert got.stride() == torch.empty_like(x).stride()
        assert_same_bits(got, expected)
    for got in on_every_backend(
        lambda: qfast.quantize(x, fmt, rounding, out=out.zero_(), **options)
    ):
        assert got is out
        assert_same_bits(out, expected)
        assert int((whole == 7).sum()) == untouched
    assert_same_bits(x, values)
    if options["dtype"] == dtype:
        assert_same_bits(qfast.quantize(x, fmt, rounding, out=x, **options), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_around_a_vector_write_nothing_else(backend, dtype):
    x = normal(140, dtype=dtype)
    expected = reference(x, "e2m1", "stochastic", seed=3)
    for length in range(131):
        out = torch.full((140,), 7, dtype=dtype)
        qfast.quantize(x[:length], "e2m1", "stochastic", seed=3, out=out[1 : length + 1])
        assert_same_bits(out, [7, *expected[:length], *[7] * (139 - length)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("start", [0, 3])
def test_a_streamed_output_equals_a_fresh_one(compiled_backend, dtype, start):
    x = normal(1 << 12, dtype=dtype).repeat(2100)
    x[::100_003] = torch.inf
    out = torch.full((len(x) + 4,), 7, dtype=dtype)
    qfast.quantize(x, "e5m2", "stochastic", seed=1, out=out[start : start + len(x)])
    assert torch.equal(out[start : start + len(x)], qfast.quantize(x, "e5m2", "stochastic", seed=1))
    assert (out[:start] == 7).all()
    assert (out[start + len(x) :] == 7).all()


def test_channels_last_is_kept():
    x = normal(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert qfast.quantize(x, "e4m3").is_contiguous(memory_format=torch.channels_last)


def test_expanded_and_negated_views():
    expanded = normal(3, 1).expand(3, 50)
    negated = torch.complex(normal(20), normal(20, seed=1)).conj().imag
    assert negated.is_neg()
    for x in (expanded, negated):
        expected = reference(x.resolve_neg(), "e2m1", "stochastic", seed=1)
        assert_same_bits(qfast.quantize(x, "e2m1", "stochastic", seed=1), expected)


def test_views_that_interleave_without_touching_are_apart():
    x = normal(40, 2)
    expected = reference(x[:, 0], "e2m1")
    qfast.quantize(x[:, 0], "e2m1", out=x[:, 1])
    assert_same_bits(x[:, 1], expected)


def test_a_format_can_be_an_object_text_or_a_dtype():
    x = normal(50)
    expected = x.to(torch.float8_e5m2).float()
    for spec in (qfast.Float(5, 2), "Float(5, 2)", "e5m2", torch.float8_e5m2):
        assert_same_bits(qfast.quantize(x, spec), expected)
        assert_same_bits(qfast.quantize(x.clone().requires_grad_(), spec), expected)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    count = 2**31 + 100
    try:
        x = torch.full((count,), 1.25, dtype=torch.float16)
    except RuntimeError:
        pytest.skip("needs 4 GiB of memory")
    qfast.quantize(x, "e2m1", "stochastic", seed=7, out=x)
    for start in (0, 2**30 - 100, 2**31 - 100):
        expected = reference(torch.full((200,), 1.25), "e2m1", "stochastic", seed=7, offset=start)
        assert_same_bits(x[start : start + 200], expected)
    assert not any((part == 1.25).any() for part in x.split(1 << 26))
    far_apart = x[:: 2**30].fill_(2.75)
    assert qfast.quantize(far_apart, "e2m1", out=far_apart).tolist() == [3, 3, 3]
