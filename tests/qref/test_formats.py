import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

import qfast
import qref
from qref import Fixed, Float, Posit, get_format

from ..support import strategies


@pytest.mark.parametrize(
    ("specials", "bias", "largest", "infinity", "nan", "negative_zero"),
    [
        ("ieee", 7, 240, True, True, True),
        ("fn", 7, 448, False, True, True),
        ("none", 7, 480, False, False, True),
        ("fnuz", 8, 240, False, True, False),
        ("p3109", 8, 224, True, True, False),
    ],
)
def test_specials_set_the_top_of_4_3(specials, bias, largest, infinity, nan, negative_zero):
    fmt = Float(4, 3, specials=specials)
    assert (fmt.bias, fmt.max, fmt.min) == (bias, largest, -largest)
    assert (fmt.has_infinity, fmt.has_nan, fmt.has_negative_zero) == (infinity, nan, negative_zero)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_limits_equal_finfo(dtype):
    fmt, info = qfast.get_format(dtype), torch.finfo(dtype)
    for limit in ("bits", "max", "min", "eps", "tiny", "smallest_normal"):
        assert getattr(fmt, limit) == getattr(info, limit)


def test_every_real_type_of_ml_dtypes_has_its_name_and_limits():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    names = [
        name for name in ml_dtypes.__all__ if name.startswith(("float", "bfloat", "int", "uint"))
    ]
    assert len(names) >= 14
    for name in names:
        fmt, integer = get_format(name), "int" in name
        info = (ml_dtypes.iinfo if integer else ml_dtypes.finfo)(getattr(ml_dtypes, name))
        extra = () if integer else ("eps", "smallest_normal", "smallest_subnormal")
        for limit in ("bits", "max", "min", *extra):
            assert getattr(fmt, limit) == float(getattr(info, limit)), (name, limit)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32])
def test_integer_dtypes_name_formats(dtype):
    fmt, info = qfast.get_format(dtype), torch.iinfo(dtype)
    assert (fmt.bits, fmt.min, fmt.max) == (info.bits, info.min, info.max)


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ("fixed(3,1)", [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5]),
        ("fixed(2,-2,symmetric=true)", [-4, 0, 4]),
        ("uint2", [0, 1, 2, 3]),
        ("int1", [-1, 0]),
        ("posit(3,1)", [-4, -1, -0.25, 0, 0.25, 1, 4]),
        ("float(2,1,signed=false,specials=none)", [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        ("float(2,1,signed=false,specials=none,subnormals=false)", [0, 1, 1.5, 2, 3, 4, 6]),
        ("float(2,0,signed=false,specials=fn,zero=false)", [0.5, 1, 2]),
        ("binary3p2ue", [0, 0.25, 0.5, 0.75, 1, 1.5]),
    ],
)
def test_values(spec, values):
    assert get_format(spec).values() == values


def test_a_fixed_width_counts_all_bits():
    assert (Fixed(8, 8).min, Fixed(8, 8).max) == (-0.5, 127 / 256)
    assert Fixed(8, 8, symmetric=True).min == -127 / 256


def test_posit_names_follow_the_standard():
    assert [get_format(f"posit{n}") for n in (8, 16, 32)] == [
        Posit(8, 2),
        Posit(16, 2),
        Posit(32, 2),
    ]
    assert (Posit(16).max, Posit(16).smallest_subnormal, Posit(16).eps) == (2**56, 2**-56, 2**-11)


@given(strategies.elements | strategies.scaled_formats())
def test_formats_survive_text_and_pickle(fmt):
    assert fmt.min <= fmt.max  # fills the cached limits, which a pickle must leave out
    for twin in (get_format(str(fmt)), pickle.loads(pickle.dumps(fmt)), copy.deepcopy(fmt)):
        assert (twin, hash(twin), twin.max) == (fmt, hash(fmt), fmt.max)
    assert b"_formats" not in pickle.dumps(fmt)
    assert b"Fraction" not in pickle.dumps(fmt)


def test_formats_are_frozen():
    for fmt in (Float(4, 3), Fixed(8), Posit(8)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(fmt, dataclasses.fields(fmt)[0].name, 5)


def test_equal_parameters_give_equal_formats():
    assert Float(4, 3) == Float(np.int64(4), 3, bias=7) != Float(4, 3, bias=8)
    assert Float(8, 0, specials="fn", signed=False, zero=False, subnormals=False) == get_format(
        "e8m0"
    )


@pytest.mark.parametrize(
    "text",
    [" Float ( 4, 3, SPECIALS = FN ) ", "E4M3", "float(exp_bits=4,man_bits=+3,specials='fn')"],
)
def test_case_and_spaces_do_not_matter(text):
    assert get_format(text) == Float(4, 3, specials="fn")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("e6m9", r"write 'float\(6,9\)'"),
        ("posit9", r"write 'posit\(9\)'"),
        ("", "unknown format"),
        ("float(0,3)", "exp_bits must be from 1 to 11"),
        ("float(4,53)", "man_bits must be from 0 to 52"),
        ("float(4,0)", "no room for NaN"),
        ("float(1,0,specials=fn)", "no room for a positive value"),
        ("float(1,3,subnormals=false)", "no room for a positive value"),
        ("float(4,3,specials=fnuz,zero=false)", "no room for NaN"),
        ("float(4,3,bias=1073)", "inside float64"),
        ("float(11,3,specials=fn)", "inside float64"),
        ("float(4,3,bias=" + "9" * 900 + ")", "inside float64"),
        ("float(4,3,specials=odd)", "unknown specials"),
        ("float(4,3,signed=1)", "signed must be True or False"),
        ("float(4.5,3)", "exp_bits must be an integer"),
        ("float(4)", "man_bits"),
        ("float(4,3,colour=red)", "colour"),
        ("float(4,3,bias=1,bias=2)", "twice"),
        ("float(exp_bits=4,3)", "needs a keyword"),
        ("float(4,3", r"expected '\)'"),
        ("float(4,,3)", "expected a name or a number"),
        ("float(4,3)x", "after the closing bracket"),
        ("fixed(54)", "width must be from 1 to 53"),
        ("fixed(8,2000)", "inside float64"),
        ("fixed(8,signed=false,symmetric=true)", "needs signed=True"),
        ("posit(33)", "width must be from 2 to 32"),
        ("posit(8,5)", "es must be from 0 to 4"),
        ("binary8p9se", "exp_bits"),
        ("__import__('os').getcwd()", "unknown family"),
        ("float(" * 100, "nested too deeply"),
        ("float(4,3" + " " * 5_000_000 + ")", "too long"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_text_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause) as error:
        get_format(text)
    assert len(str(error.value)) < 300


@pytest.mark.parametrize("spec", [None, 8, b"e4m3", ["e4m3"], Float])
def test_other_types_are_not_formats(spec):
    with pytest.raises(TypeError, match="a format must be"):
        get_format(spec)


def test_a_bool_is_not_a_width():
    with pytest.raises(TypeError, match="width must be an integer"):
        Fixed(True)


def test_a_wide_format_refuses_to_list_its_values():
    with pytest.raises(ValueError, match="up to 20"):
        qref.get_format("float64").values()
