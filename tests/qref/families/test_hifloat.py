"""Conformance holds every value and boundary against en_dtypes. These are the published facts."""

import pickle
from math import inf, nan

import pytest

import qref
from qfast._cli import main

from ...support.both import coded, rounded
from ...support.helpers import assert_same_bits

HIF8 = qref.get_format("hif8")


def test_limits_and_special_codes():
    assert (len(HIF8.values()), HIF8.max, HIF8.smallest_subnormal) == (253, 32768, 2.0**-22)
    assert (HIF8.smallest_normal, HIF8.eps, HIF8.has_negative_zero) == (2.0**-15, 1 / 8, False)
    assert coded([0.0, -0.0, nan, inf, -inf, 2.0**-22, 1], HIF8) == [0, 0, 0x80, 0x6F, 0xEF, 1, 8]
    assert pickle.loads(pickle.dumps(HIF8)) == HIF8 == qref.get_format(str(HIF8))
    assert b"_families" not in pickle.dumps(HIF8)


@pytest.mark.parametrize(
    ("rounding", "overflow", "expected"),
    [
        ("nearest_away", "standard", [32768, inf, -inf, inf, inf]),
        ("nearest_away", "nan", [32768, inf, -inf, inf, inf]),
        ("nearest_away", "saturate", [32768, 32768, -32768, 32768, 32768]),
        ("nearest_away", "saturate_finite", [32768, 32768, -32768, 32768, inf]),
        ("nearest_even", "standard", [32768, 32768, -32768, inf, inf]),
        ("toward_zero", "standard", [32768, 32768, -32768, 32768, inf]),
        ("to_odd", "standard", [32768, 32768, -32768, 32768, inf]),
        ("toward_positive", "standard", [inf, inf, -32768, inf, inf]),
    ],
)
def test_past_the_range(rounding, overflow, expected):
    x = [40959.99, 40960, -40960, 1e300, inf]
    assert_same_bits(rounded(x, HIF8, rounding, overflow=overflow), expected)


def test_the_oracle_passes_and_catches_ties_to_even(monkeypatch):
    pytest.importorskip("en_dtypes")
    command, right = ["conformance", "--format", "hif8", "--oracle", "en_dtypes"], qref.quantize
    assert main(command) == 0
    monkeypatch.setattr(qref, "quantize", lambda x, fmt, _: right(x, fmt))
    assert main(command) == 1
