import copy
import pickle
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qfast
import qref
from qfast.conformance.cases.inputs import around, element_points
from qref import Accumulator, Codebook, Scaled, Table

from ...support import strategies
from ...support.both import coded, rounded
from ...support.helpers import DETERMINISTIC, assert_same_bits, normal, reference


def edges(fmt, dtype=torch.float64):
    random = np.random.default_rng(0)
    return around(np.abs(element_points(fmt, 40, random)), dtype, random, noise=4)


def codebook_of(name):
    return Codebook(qref.decode(np.arange(1 << qref.get_format(name).bits), name))


@pytest.mark.parametrize("name", ["e2m1", "float(3,2)", "float(3,2,specials=fnuz)", "int4"])
@pytest.mark.parametrize("rounding", DETERMINISTIC)
def test_with_another_formats_codes_it_is_that_format(name, rounding):
    book, x = codebook_of(name), edges(qref.get_format(name)).numpy()
    for overflow in book._overflow_rules:
        expected = qref.quantize(x, name, rounding, overflow=overflow)
        assert_same_bits(rounded(x, book, rounding, overflow=overflow), expected)
    x = x[~np.isnan(x)]
    assert coded(x, book, rounding) == qref.encode(x, name, rounding).tolist()


@pytest.mark.parametrize("rounding", qref.ROUNDING_MODES)
def test_in_ascending_order_it_is_a_table(rounding):
    values = [-3, -0.7, 0, 0.1, 1, 64]
    for thresholds in (None, [-1, -0.5, 0, 0.9, 2]):
        book, table = (kind(values, thresholds=thresholds) for kind in (Codebook, Table))
        x = edges(table).numpy()
        assert_same_bits(rounded(x, book, rounding, seed=1), rounded(x, table, rounding, seed=1))


@given(strategies.listed, st.sampled_from(qref.ROUNDING_MODES), strategies.dtypes, st.data())
def test_any_listed_format_equals_qref(fmt, rounding, dtype, data):
    x, overflow = edges(fmt, dtype), data.draw(st.sampled_from(fmt._overflow_rules))
    x = x[:: len(x) // 150 + 1]
    options = {"overflow": overflow, "seed": 3, "dtype": data.draw(strategies.dtypes)}
    expected = reference(x, fmt, rounding, **options)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)


def test_even_and_odd_speak_of_the_code():
    assert rounded([1.5, 2.5], Codebook([2, 1, 4, 3])).tolist() == [2, 2]
    assert rounded([1.2, 2.9], Codebook([2, 1, 4, 3]), "to_odd").tolist() == [1, 3]
    # 1 and 2 have the codes 0 and 2, so their places decide.
    assert rounded([1.5], Codebook([1, 9, 2])).tolist() == [1]


def test_zeros_repeats_and_nan():
    book = Codebook([1, nan, 0.0, -0.0, 1, nan, -1])
    assert coded([1, nan, 0.1, -0.1, -0.0, inf], book) == [0, 1, 2, 3, 3, 0]
    assert_same_bits(rounded([-0.1, -0.0], Codebook([-1, 0, 1])), [0.0, 0.0])
    assert_same_bits(rounded([0.1, 0.0], Codebook([-1, -0.0, 1])), [-0.0, -0.0])
    assert (book.bits, book.values(), book.has_nan, book.has_negative_zero) == (
        3,
        [-1, 0, 1],
        True,
        True,
    )
    for decode in (qref.decode, qfast.decode):
        with pytest.raises(ValueError, match="7 is not a code"):
            decode(np.array([1, 7]), book)
    with pytest.raises(ValueError, match="no code for NaN"):
        qfast.encode(torch.tensor([nan]), Codebook([0, 1]))


def test_where_infinity_starts():
    x, values = [2.4, 2.6, 100, 100.5, -9, -inf], [inf, 0, 1, 2]
    halfway = [2, inf, inf, inf, 0, 0]
    assert rounded(x, Codebook(values)).tolist() == halfway
    assert rounded(x, Codebook(values, thresholds=[0.5, 1.5])).tolist() == halfway
    given = Codebook(values, thresholds=[0.5, 1.5, 100])
    assert rounded(x, given).tolist() == [2, 2, 2, inf, 0, 0]
    assert rounded(x, given, overflow="saturate").tolist() == [2, 2, 2, 2, 0, 0]


def test_it_compares_prints_and_pickles():
    book = Codebook(torch.tensor([0.1, nan, -0.0, -inf]), thresholds=[-1, 0.01])
    for other in (
        qref.get_format(str(book)),
        pickle.loads(pickle.dumps(book)),
        copy.deepcopy(book),
    ):
        assert (other, hash(other)) == (book, hash(book))
    assert Codebook([0.0, 1]) != Codebook([-0.0, 1]) == qref.get_format("codebook([-0, 1])")
    assert Codebook([0, 1]) not in (Codebook([1, 0]), Table([0, 1]))
    packed = qfast.pack(torch.tensor([-5, 0.2, nan]), book)
    again = qfast.Packed.from_state_dict(packed.state_dict())
    assert_same_bits(again.unpack(), torch.tensor([-inf, 0.1, nan]))


@pytest.mark.slow
def test_the_largest_prints_as_text_that_parses():
    book = Codebook(np.random.default_rng(0).standard_normal(65536))
    assert qref.get_format(str(book)) == book
    assert coded(book._by_code[-3:], book) == [65533, 65534, 65535]


@pytest.mark.parametrize(
    ("values", "thresholds", "message"),
    [
        (range(65537), None, "at most 65536"),
        ([1], None, "at least 2"),
        ([nan, inf], None, "needs a finite value"),
        ([0, 1, 2], [1.5, 0.5], "must ascend"),
        ([0, 1, 2], [0.5], "needs 2 thresholds"),
        ([0, 1, inf], [0.5, 2, 3], "needs 2 thresholds, or 1"),
        ([0, 1, inf], [0.5, 0.9], "must ascend"),
        ([0, 1], [nan], "finite"),
        ([0, 10**400], None, "float64s"),
        ({0, 1}, None, "order of their codes"),
        ([[0, 1], [2, 3]], None, "real numbers"),
        ([0, 1.7e308, inf], None, "infinity to take the place of"),
    ],
)
def test_a_bad_one_is_refused(values, thresholds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Codebook(values, thresholds=thresholds)


@pytest.mark.parametrize("rule", ["floor", "absmax", "two_level", "two_level_torchao"])
def test_as_element_and_scale_it_equals_the_float_with_those_codes(rule, backend):
    x = normal(8, 40) * 2.0 ** torch.arange(-12, 12, 3)[:, None]
    # A Float's least normal scale counts under torchao's rule, and this one has no subnormals.
    scale = "float(4,3,specials=fn,signed=false,zero=false)"
    ours = qfast.pack(x, Scaled(codebook_of("e2m1"), 16, scale=codebook_of(scale), rule=rule))
    theirs = qfast.pack(x, Scaled("e2m1", 16, scale=scale, rule=rule))
    assert (ours.data.tolist(), ours.scales.tolist()) == (
        theirs.data.tolist(),
        theirs.scales.tolist(),
    )
    assert_same_bits(ours.unpack(), theirs.unpack())
    assert_same_bits(qfast.quantize(x, ours.format), theirs.unpack())


@pytest.mark.parametrize("options", [{}, {"chunk": 4}, {"exact": True}])
def test_as_an_accumulator_it_equals_the_float_with_those_codes(options, backend):
    a, b = normal(5, 20, dtype=torch.float64) * 30, normal(20, 7, seed=1) * 300
    book = codebook_of("e5m2")
    for rounding in DETERMINISTIC:
        ours, theirs = (Accumulator(f, rounding, product=f, **options) for f in (book, "e5m2"))
        assert_same_bits(qfast.matmul(a, b, ours), qfast.matmul(a, b, theirs))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Accumulator(Codebook([0, 1 / 3])), "significant bits"),
        (lambda: Accumulator(Codebook([2.0**-80, 1])), "thresholds that float32 holds"),
        (lambda: Accumulator("nf4"), "write Codebook"),
        (lambda: Scaled("e2m1", 4, scale=Codebook([1, 4])), "unbroken run"),
        (lambda: Scaled("e2m1", 4, scale=Codebook([1, 3, 200])), "unbroken run"),
        (lambda: Scaled("e2m1", 4, scale=Codebook([-1, 1]), rule="absmax"), "negative"),
        (lambda: Scaled(Codebook([-1, 0]), 4), "positive value"),
    ],
)
def test_a_role_that_its_values_do_not_allow_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
