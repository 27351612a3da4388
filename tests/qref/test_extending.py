"""Families, rules and names that users add. tests/test_docs.py runs the worked examples."""

import pickle
import shutil
import sys
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast._cli import main
from qref import Codebook, ListedFormat, Scaled, ScaleRule

from ..support.both import rounded
from ..support.helpers import DTYPES, ROOT, assert_same_bits, normal, reference, run_python


def family(**members):
    defaults = {"bits": 3, "value": lambda self, code: Fraction(code, 4)}
    return dataclass(frozen=True)(type("Mine", (ListedFormat,), defaults | members, name="mine"))


def test_an_unknown_family_is_refused_by_name():
    class Strange(qref.Format):
        bits, eps = 4, 0.5

    x = np.ones(2)
    calls = [qref.quantize, qref.encode, qref.sqrt, qfast.quantize, qfast.encode, qfast.pack]
    calls += [
        lambda _, f: Scaled(f, 2),
        lambda _, f: qfast.Accumulator(f),
        lambda _, f: qfast.Cast(f),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="Strange is not a family"):
            call(x, Strange())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"bits": 17}, "from 1 to 16"),
        ({"value": lambda self, code: Fraction(code, 3)}, r"mine\(\).value\(1\).*not a float64"),
        ({"value": lambda self, code: "one"}, "not a number"),
        ({"value": lambda self, code: None}, "no finite value"),
        ({"boundary": lambda self, below, above: 9}, r"boundary\(\d, \d\) is 9.0.*not between"),
    ],
)
def test_a_faulty_family_is_refused_with_the_cause(members, message):
    fmt = family(**members)()
    for quantize in (qref.quantize, qfast.quantize):
        with pytest.raises((TypeError, ValueError), match=message):
            quantize(np.array([0.1]), fmt)


def test_a_family_whose_parameters_could_be_lost_is_refused():
    class Undecorated(ListedFormat, name="undecorated"):
        bits, value = 2, float

    @dataclass(frozen=True)
    class Nameless(qref.Takum):
        pass

    @dataclass(frozen=True)
    class Ignoring(ListedFormat, name="ignoring"):
        step: int = field(compare=False)
        bits, value = 2, float

    with pytest.raises(TypeError, match="needs the decorator"):
        Undecorated()
    with pytest.raises(TypeError, match="Nameless is not a family"):
        qfast.quantize(torch.ones(1), Nameless(8))
    with pytest.raises(TypeError, match="compare"):
        Ignoring(1)
    with pytest.raises(TypeError, match="format text cannot hold"):
        qfast.quantize(torch.ones(1), family(__annotations__={"kind": str})("Upper"))


def test_parameters_go_through_text():
    kinds = {"a": int, "b": float, "c": tuple, "d": str, "e": object, "f": bool, "g": object}
    made = family(__annotations__=kinds, f=False, g=None)
    fmt = made(-3, 1e-7, (1, (2.5, True)), "word", qref.Posit(5))
    assert str(fmt) == "mine(-3,1e-07,[1,[2.5,true]],word,posit(5,2),f=false)"
    assert qref.get_format(str(fmt)) == fmt
    x = torch.tensor([0.3], requires_grad=True)  # so that it takes the operator, by its text
    assert qfast.quantize(x, fmt).item() == 0.25


def test_a_name_works_wherever_a_format_does():
    book = Codebook([0, 1, -1, 3])
    qfast.register_format("My_Book", book)
    qref.register_format("my_book", str(book))  # the same again, as in a notebook
    assert qref.get_format("MY_BOOK") == book
    assert qfast.format_names()[-1] == "my_book"
    assert rounded([11.0, 3.0], "scaled(my_book,2)").tolist() == [12, 4]
    assert repr(qfast.Cast(book)) == "Cast('my_book')"
    assert b"my_book" not in pickle.dumps(qfast.Cast("my_book"))
    qfast.register_format("f", "float16")
    assert repr(qfast.Cast("f")) == "Cast('float16')"
    assert qfast.tensor_core("h100", "f") == qfast.tensor_core("h100", "float16")


@pytest.mark.parametrize("name", ["e4m3", "E4M3", "takum8", "binary6p3ue", "mine", "nan"])
def test_a_name_that_is_taken_is_refused(name):
    qref.register_format("mine", "int3")
    before = qref.format_names()
    with pytest.raises(ValueError, match="is taken"):
        qref.register_format(name, "int4")
    assert qref.format_names() == before


@pytest.mark.parametrize("name", ["", "a b", "4bit", "f(1)", "é", "x" * 65, 4])
def test_a_name_that_text_could_not_hold_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="name"):
        qref.register_format(name, "int4")


def test_a_family_or_rule_cannot_take_anothers_name():
    with pytest.raises(ValueError, match="family name 'posit' is taken"):
        type("Mine", (ListedFormat,), {}, name="posit")
    with pytest.raises(ValueError, match="rule name 'floor' is taken"):
        type("Mine", (ScaleRule,), {"scale": max}, name="floor")


def test_a_module_may_define_its_family_again():
    old, x = family()(), torch.tensor([0.3])
    qref.register_format("named", old)
    assert [qfast.quantize(x, fmt).item() for fmt in (old, "mine()", "named")] == [0.25] * 3
    new = family(value=lambda self, code: code / 2)()
    qref.register_format("named", new)
    assert [qfast.quantize(x, fmt).item() for fmt in (new, "mine()", "named")] == [0.5] * 3
    with pytest.raises(ValueError, match="defined again"):
        qfast.quantize(x, old)
    with pytest.raises(ValueError, match="is taken"):
        family(__module__="another")


def test_parameters_that_python_takes_for_equal_are_told_apart():
    made = family(__annotations__={"zero": float}, bits=1, value=lambda f, code: [f.zero, 1][code])
    for zero in (-0.0, 0.0):
        assert_same_bits(rounded([0.3], made(zero)), np.array([zero]))


def test_a_parameter_cannot_take_the_name_of_a_property():
    with pytest.raises(TypeError, match="its own 'max'"):
        family(__annotations__={"max": int})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_graph_holds_the_format_and_not_its_name():
    qref.register_format("book", Codebook([0, 0.25, 1]))
    graph = torch.jit.trace(lambda x: qfast.quantize(x, "scaled(Book,2)"), torch.ones(2)).graph
    assert "scaled(codebook([" in str(graph)


def first_and_last(**members):
    """A rule that sees the order of a block's values."""
    defaults = {
        "scale": lambda self, block, fmt: max(abs(block[0]), abs(block[-1]) / 2) / 4,
        "kernel": lambda self, x, fmt: torch.maximum(x[:, 0].abs(), x[:, -1].abs() / 2) / 4,
    }
    type("Ends", (ScaleRule,), {k: v for k, v in (defaults | members).items() if v}, name="ends")


@pytest.mark.parametrize("block", [1, 4, (2, 3), "axis", "channel", "tensor"])
@pytest.mark.parametrize(("element", "scale"), [("e2m1", "e4m3"), ("table([-1,2])", "hif8")])
def test_a_rule_with_a_kernel_runs_on_every_backend(block, element, scale, backend):
    first_and_last()
    fmt = Scaled(element, block, scale=scale, rule="ends")
    for dtype, axis, rounding in zip(DTYPES, (0, 1, -1, 1), qref.ROUNDING_MODES[::3], strict=True):
        x = normal(7, 5, 3, dtype=dtype).transpose(0, 2)
        x[0], x[1, 1] = 0, 0
        x[2, 4, 6] = torch.inf if block != "tensor" else 1
        expected = reference(x, fmt, rounding, axis=axis, seed=2)
        assert_same_bits(qfast.quantize(x, fmt, rounding, axis=axis, seed=2), expected)
        assert_same_bits(qfast.pack(x, fmt, rounding, axis=axis, seed=2).unpack(), expected)
    if not isinstance(block, tuple):
        assert_same_bits(qfast.quantize(torch.tensor(3.0), fmt), reference(torch.tensor(3.0), fmt))


def test_a_rule_with_no_kernel_is_refused_by_name(capsys):
    first_and_last(kernel=None)
    fmt = Scaled("int4", 2, scale="float32", rule="ends")
    assert qref.quantize([2.0, 0.7], fmt).tolist() == [2, 0.5]
    for call in (qfast.quantize, qfast.pack, lambda _, fmt: qfast.Cast(fmt)):
        with pytest.raises(ValueError, match="no kernel for the rule 'ends'"):
            call(torch.ones(2), fmt)
    for command in ("conformance", "bench"):
        assert main([command, "--format", str(fmt)]) == 2
        assert "no kernel for the rule" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("members", "status"),
    [
        ({}, 0),
        ({"kernel": lambda s, x, f: x.abs().amax(1) / 4}, 1),
        # Wrong only in a short block.
        (
            {
                "scale": lambda s, block, f: max(map(abs, block)) / len(block),
                "kernel": lambda s, x, f: x.abs().amax(1) / f.block,
            },
            1,
        ),
    ],
)
def test_conformance_holds_a_rules_kernel_against_its_definition(members, status):
    first_and_last(**members)
    flags = ["--format", "scaled(e2m1,8,scale=e4m3,rule=ends)", "--rounding", "nearest"]
    assert main(["conformance", *flags, "--backend", "portable"]) == status


def test_what_is_not_a_scale_is_never_used_as_one():
    first_and_last(scale=lambda s, block, f: block[0], kernel=lambda s, x, f: x[:2, 0])
    fmt = Scaled("int4", 1, scale="float32", rule="ends")
    with pytest.raises(ValueError, match="not a scale"):
        qref.quantize([-1.0], fmt)
    assert_same_bits(qfast.quantize(torch.tensor([-1.0, 1]), fmt), [np.nan, 1])
    with pytest.raises(ValueError, match="one scale for each of 3 blocks"):
        qfast.quantize(torch.ones(3), fmt)


def test_the_kernels_run_none_of_the_references_arithmetic():
    seen = set()

    def note(frame, event, argument):
        seen.add(frame.f_globals.get("__name__", ""))

    a = normal(4, 8)
    sys.setprofile(note)
    try:
        qfast.pack(a, "scaled(takum(7),4,scale=takum(12))").unpack()
        qfast.quantize(a, "scaled(hif8,3,scale=hif8,rule=two_level)", "stochastic")
        qfast.matmul(a, a.T, qfast.Accumulator("takum(9)"))
    finally:
        sys.setprofile(None)
    assert "qref._families.takum" in seen
    arithmetic = ("qref._rounding", "qref._operations", "qref._matrix", "qref._scale_rules")
    assert [name for name in seen if name.startswith(arithmetic)] == []


@pytest.mark.slow
def test_a_file_in_the_folder_is_enough(tmp_path):
    shutil.copytree(ROOT / "qref", tmp_path / "qref")
    for name, folder in (("lns.py", "_families"), ("second_largest.py", "_scale_rules")):
        shutil.copy(ROOT / "examples/formats" / name, tmp_path / "qref" / folder)
    code = f"""
        import importlib.util as util, sys
        spec = util.spec_from_file_location("qref", "qref/__init__.py")
        sys.meta_path = [f for f in sys.meta_path if "skbc" not in type(f).__module__]
        sys.modules["qref"] = qref = util.module_from_spec(spec)
        spec.loader.exec_module(qref)
        assert qref.__file__.startswith({str(tmp_path)!r})
        print(qref.quantize([8.0, 1.9], "scaled(lns(4,0),2,scale=float32,rule=second_largest)"))
        print("lns8" in qref.format_names())
    """
    assert run_python(code, tmp_path).split()[-1] == "True"
