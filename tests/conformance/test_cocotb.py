"""The cocotb example passes its design, and fails faulty copies."""

import os
import subprocess
import sys

import pytest

from ..support.helpers import ROOT
from ..support.toolchain import require

pytestmark = pytest.mark.toolchain

FOLDER = ROOT / "examples/mx_cocotb"

# The right text, the wrong text, and what the testbench says.
FAULTS = {
    "a tie goes up": ("q > 1280", "q >= 1280", "has code"),
    "amax skips a lane": ("if (block[", "if (i != 21 && block[", "scale "),
    "subnormals are flushed": (
        "{is_normal, x[6:0],",
        "{is_normal, x[6:0] & {7{is_normal}},",
        "has code",
    ),
    "it never answers": ("out_valid <= valid", "out_valid <= 0 && valid", "got no answer"),
}


@pytest.fixture
def simulate(tmp_path):
    require("iverilog")
    require("cocotb-config")
    # qfast imports torch, so the example can import neither.
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')", "utf-8")
    # Under pytest, cocotb's runner would exit on a failure instead of returning.
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}

    def simulate(*edit):
        command = [sys.executable, FOLDER / "simulate_mx.py"]
        if edit:
            design = (FOLDER / "mxfp4_quantizer.v").read_text("utf-8")
            assert design.count(edit[0]) == 1
            (tmp_path / "faulty.v").write_text(design.replace(*edit), "utf-8")
            command.append("faulty.v")
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment | {"PYTHONPATH": str(tmp_path)},
            capture_output=True,
            encoding="utf-8",
            timeout=300,
        )
        return result.returncode, result.stdout + result.stderr

    return simulate


def test_the_quantizer_passes(simulate):
    status, output = simulate()
    assert status == 0, output
    assert "275 blocks equal qref's" in output


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_copy_fails(fault, simulate):
    right, wrong, cause = FAULTS[fault]
    status, output = simulate(right, wrong)
    assert status == 1, output
    (error,) = (line for line in output.splitlines() if "AssertionError: " in line)
    assert cause in error


def test_a_design_that_does_not_compile_has_no_verdict(simulate):
    status, output = simulate("endmodule", "")
    assert (status, "PASSED" in output) == (2, False), output
