"""The drop-ins against the real packages. docs/migration.md must list every difference."""

import os
import sys
import sysconfig
from importlib.util import find_spec

import pytest
import torch

from qfast.compat import _casts

from ..support.helpers import ROOT, assert_same_bits
from ..support.toolchain import run
from . import qpytorch_probe as probe

pytestmark = [pytest.mark.toolchain, pytest.mark.xdist_group("qpytorch")]

X = probe.boundaries()


@pytest.fixture(scope="module", params=["qtorch", "qtorch_plus"])
def results(request, tmp_path_factory):
    """The package's name, what it gave, and what the drop-in gave for the same script."""
    name, folder = request.param, tmp_path_factory.mktemp("probe")
    if not find_spec(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {
        "TORCH_EXTENSIONS_DIR": str(folder),
        "PATH": path,
        "CUDA_VISIBLE_DEVICES": "",
    }
    for file, launcher in (("real", []), ("ours", ["-m", "qfast.compat"])):
        run(sys.executable, *launcher, probe.__file__, name, file, cwd=folder, env=environment)
    real, ours = (torch.load(folder / file) for file in ("real", "ours"))
    assert ("compat" in real["file"], "compat" in ours["file"]) == (False, True)
    return name, real, ours


def rounded_twice(name, key):
    """Where the package's first rounding lands on or past a tie of its second."""
    if key[0] == "fixed":  # it adds 1/2 in float32, and takes it away again
        steps = X.double() * 2.0 ** key[2]
        return (steps + 0.5).float().double() != steps + 0.5
    if key[0] != "float" or key[1] == 8:
        return False
    smallest = _casts.floating(*key[1:], "nearest", name == "qtorch_plus").fmt.smallest_normal
    if name == "qtorch":  # it adds the smallest normal to a subnormal
        return (X.abs() < smallest) & ((X.abs() + smallest).double() != X.abs().double() + smallest)
    return (X.abs() >= smallest / 2) & (X.abs() <= smallest / 2 * (1 + 2.0 ** -(key[2] + 1)))


def block_maximum_differs(key):
    dims = [d for d in range(3) if d != key[2]]
    x = probe.blocks()
    exponents = [top.log2().floor() for top in (x.abs().amax(dims, True), x.amax(dims, True).abs())]
    return (exponents[0] != exponents[1]).expand_as(x)


def table_is_far(key):
    """The package compares distances in float32, and gives 0 if none is below 100,000."""
    return (X * (4 if key[1] == "act" else 1)).abs() >= 1e5


# The heading of each row of the page's table, and where that row applies.
LISTED = {
    "Rounds twice": rounded_twice,
    "NaN becomes a number": lambda name, key: key[0] != "block" and X.isnan(),
    "23 mantissa bits": lambda name, key: key == ("float", 8, 23),
    "A block's maximum": lambda name, key: (
        key[0] == "block" and name == "qtorch_plus" and key[2] >= 0 and block_maximum_differs(key)
    ),
    "Infinity in a posit": lambda name, key: (
        (key[0] == "posit" and (X * (*key, 1)[3]).isinf())
        if key[0] != "activation"
        else (2 * X).isinf()
    ),
    "Far from a table": lambda name, key: key[0] == "table" and table_is_far(key),
}


def test_roundings_differ_only_as_listed(results):
    name, real, ours = results
    used = set()
    for key, theirs in real["roundings"].items():
        mine = ours["roundings"][key]
        differs = (mine != theirs) & ~(mine.isnan() & theirs.isnan())  # a zero's sign may differ
        for reason, applies in LISTED.items():
            if (differs & applies(name, key)).any():
                used.add(reason)
                differs &= ~torch.as_tensor(applies(name, key))
        inputs = probe.blocks() if key[0] == "block" else X
        assert not differs.any(), (key, inputs[differs][:4], theirs[differs][:4], mine[differs][:4])
    assert used == set(list(LISTED)[: 3 if name == "qtorch" else None])
    page = (ROOT / "docs/migration.md").read_text("utf-8")
    assert all(f"| {reason} |" in page for reason in used)


def test_training_and_checkpoints_are_the_same(results):
    _, real, ours = results
    assert real["training"].keys() == ours["training"].keys()
    for case, tensors in real["training"].items():
        assert list(ours["training"][case]) == list(tensors)
        for key, tensor in tensors.items():
            assert_same_bits(ours["training"][case][key] + 0, tensor + 0)


def test_every_public_name_has_its_parameters_and_defaults(results):
    _, real, ours = results
    assert {name: ours["interface"].get(name) for name in real["interface"]} == real["interface"]
    assert ours["layers"] == real["layers"]
