import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qfast
import qref
from qfast import Table
from qfast.conformance.cases.inputs import around, element_points

from ..support import strategies
from ..support.helpers import COMPILED, assert_same_bits, normal, reference


@given(
    strategies.tables(), st.sampled_from(qfast.ROUNDING_MODES), strategies.dtypes, strategies.dtypes
)
def test_any_table_equals_qref(table, rounding, source, output):
    random = np.random.default_rng(0)
    x = around(np.abs(element_points(table, 8, random)), source, random, noise=4)
    expected = reference(x, table, rounding, seed=1, dtype=output)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, table, rounding, seed=1, dtype=output), expected)


@pytest.mark.parametrize("quantize", [qfast.quantize, qref.quantize])
@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("nearest_even", [-3, -3, 1, 1, 1, 1, 5]),
        ("nearest_away", [-3, -3, -1, 1, 5, 1, 5]),
        ("nearest_up", [-3, -1, 1, 1, 5, 1, 5]),
        ("toward_zero", [-3, -1, -1, 1, 1, 1, 5]),
        ("toward_positive", [-3, -1, 1, 1, 5, 5, 5]),
        ("toward_negative", [-3, -3, -1, -1, 1, 1, 5]),
        ("to_odd", [-3, -1, -1, -1, 5, 5, 5]),
    ],
)
def test_modes_on_the_signed_line(quantize, rounding, expected):
    x = np.array([-math.inf, -2, -0.0, 0.0, 3, 2.9, 1e9, math.nan])
    assert_same_bits(quantize(x, Table([5, -1, 1, -3]), rounding), [*expected, math.nan])


def test_a_draw_goes_up_the_signed_line():
    x, noise = torch.full((4,), -2.5), torch.arange(4)
    got = qfast.quantize(x, Table([-3, -1]), "stochastic", noise=noise, random_bits=2)
    assert got.tolist() == [-3, -3, -3, -1]


def test_geometric_thresholds_give_a_logarithmic_format():
    table = Table([1, 4, 16], thresholds=[2, 8])
    assert qfast.quantize(torch.tensor([2, 2.0000002, 8, 9]), table).tolist() == [1, 4, 4, 16]


@pytest.mark.parametrize("size", [1, 2, 8, 9, 16, 17, 255, 65536])
def test_every_value_of_a_table_of_any_size_is_found(backend, size):
    values = torch.arange(size) / 4 - 9
    table = Table(values.flip(0))
    assert_same_bits(qfast.quantize(values + 0.1, table), values)
    assert qfast.encode(values - 0.1, table).tolist() == list(range(size))
    assert qfast.get_format(str(table)) == table


def test_a_table_of_a_formats_values_is_that_format():
    x = normal(5000) * 100
    for rounding in ("nearest_away", "toward_zero", "toward_positive"):
        as_table = qfast.quantize(x, Table(qfast.get_format("e4m3").values()), rounding)
        assert torch.equal(as_table, qfast.quantize(x, "e4m3", rounding))


def test_a_table_is_a_set():
    assert (
        Table([1, 0.0, -0.0, 1.0]) == Table(np.array([0, 1])) == qfast.get_format("Table([0, 1e0])")
    )


def test_nf4_has_the_normal_quantiles_that_qlora_describes():
    levels = [torch.linspace(0.9677083, 0.5, n, dtype=torch.float64)[:-1] for n in (8, 9)]
    negative, positive = map(torch.special.ndtri, levels)
    quantiles = torch.cat([-negative, torch.zeros(1), positive.flip(0)]) / positive[0]
    assert qfast.get_format("nf4").values() == pytest.approx(quantiles.tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("values", "thresholds", "error", "cause"),
    [
        ([], None, ValueError, "at least one value"),
        ([1, math.nan], None, ValueError, "must be finite"),
        ([1, 10**400], None, ValueError, "must be finite"),
        (range(10**12), None, ValueError, "at most 65536 values"),
        ("123", None, TypeError, "sequence of numbers"),
        ([[1, 2]], None, TypeError, "real numbers"),
        ([1, 2, 3], [1.5], ValueError, "needs 2 thresholds"),
        ([1, 2, 3], [2.5, 1.5], ValueError, "thresholds must ascend"),
        ([1, 2], [2], ValueError, "thresholds must ascend"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_names_its_cause(values, thresholds, error, cause):
    with pytest.raises(error, match=cause):
        Table(values, thresholds=thresholds)


def test_a_single_bad_number_does_not_change_later_results(backend):
    table = Table([-1, 0.5, 3])
    for rounding in ("nearest_even", "stochastic"):
        assert qfast.quantize(torch.tensor(math.nan), table, rounding).isnan()
        assert qfast.quantize(torch.tensor([9.0, -9.0]), table, rounding).tolist() == [3, -1]
    assert qfast.decode(torch.tensor(3), table, check=False).isnan()
    assert qfast.decode(torch.tensor([0, 2]), table).tolist() == [-1, 3]


def large_tables():
    even, random = np.arange(-300, 212) / 64, np.random.default_rng(1)
    yield "even", even
    yield "positive", even[even > 1]
    yield "negative", even[even < 0]
    yield "random", random.normal(size=300)
    yield "a crowd among few", np.concatenate([even, 1.001 + np.arange(9) * 2.0**-22])
    yield "closer than float32s", np.concatenate([even, 1.001 + np.arange(9) * 2.0**-40])
    yield "all in crowds", (even[::16, None] + np.arange(9) * 2.0**-19).ravel()
    powers = 2.0 ** np.arange(-149, 128)
    yield "every binade", np.concatenate([powers, -powers, [0]])
    yield "subnormal", np.arange(-40, 40) * 2.0**-148
    yield "past float32", even * 2.0**126


@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero", "toward_positive"])
@pytest.mark.parametrize("values", [pytest.param(v, id=name) for name, v in large_tables()])
def test_buckets_give_what_a_search_would(values, rounding):
    table = Table(values.tolist())
    ordered = np.sort(values)
    with np.errstate(over="ignore"):
        points = np.concatenate([ordered, (ordered[1:] + ordered[:-1]) / 2, [0, 3e38]]).astype("f4")
    near = (points.view("i4")[:, None] + np.arange(-1, 2, dtype="i4")).view("f4").ravel()
    x = torch.from_numpy(np.concatenate([near, -near, np.float32([np.inf, -np.inf, np.nan])]))
    with qfast.use_backend("portable"):
        expected = qfast.quantize(x, table, rounding)
    assert_same_bits(expected[::37], reference(x[::37], table, rounding))
    for backend in COMPILED:
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, table, rounding), expected)
