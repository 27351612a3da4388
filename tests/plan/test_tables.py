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
from ..support.helpers import assert_same_bits, normal, reference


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
