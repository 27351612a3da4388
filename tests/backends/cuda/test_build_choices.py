"""When the CUDA module is built, with what, and what a failure costs."""

import subprocess
import sys

import pytest

from ...support.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")


@pytest.fixture
def machine(tmp_path):
    """Runs Python where the only programs are the given stand-ins."""

    def run(arguments, programs, **variables):
        (tmp_path / "bin").mkdir(exist_ok=True)
        for name, body in programs.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n", "utf-8")
            (tmp_path / "bin" / name).chmod(0o755)
        variables |= {"PATH": str(tmp_path / "bin"), "CUDA_HOME": str(tmp_path)}
        variables["PYTHONPATH"] = str(ROOT / "build_support")
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, encoding="utf-8"
        )

    return run


BUILD = ["-m", "build_cuda", "cmake", "build", "output"]
GPUS, NVCC = {"nvidia-smi": "echo 9.0; echo 8.6; echo 9.0"}, {"nvcc": ""}
CMAKE, BROKEN_CMAKE = {"cmake": 'echo "$@"'}, {"cmake": "exit 1"}


@pytest.mark.parametrize(
    ("programs", "setting", "reason"),
    [
        (NVCC | CMAKE, "", "no NVIDIA GPU"),
        ({"nvidia-smi": "echo no driver; exit 9"} | NVCC | CMAKE, "", "no NVIDIA GPU"),
        (GPUS | CMAKE, "", "nvcc was not found"),
        (GPUS | NVCC | CMAKE, "0", "QFAST_CUDA=0"),
        (GPUS | NVCC | BROKEN_CMAKE, "", "failed"),
    ],
)
def test_the_build_goes_on_and_says_why(machine, tmp_path, programs, setting, reason):
    assert machine(BUILD, programs, QFAST_CUDA=setting).returncode == 0
    assert reason in (tmp_path / "output" / "_cuda_absent.txt").read_text("utf-8")


@pytest.mark.parametrize(
    ("programs", "setting", "cause"),
    [(CMAKE, "1", "not found"), (NVCC | BROKEN_CMAKE, "1", "failed"), ({}, "yes", "must be 1, 0")],
)
def test_a_failure_is_an_error_when_cuda_is_asked_for(machine, programs, setting, cause):
    result = machine(BUILD, programs, QFAST_CUDA=setting)
    assert result.returncode != 0
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("programs", "variables", "architectures"),
    [
        (GPUS, {}, "86;90"),
        (GPUS, {"CUDAARCHS": "100"}, "100"),
        ({}, {"QFAST_CUDA": "1"}, "80-real;90"),
    ],
)
def test_architectures(machine, programs, variables, architectures):
    printed = machine(BUILD, programs | NVCC | CMAKE, **variables).stdout
    assert f"-DCMAKE_CUDA_ARCHITECTURES={architectures} " in printed


def test_nvcc_is_fetched_only_when_asked_for_and_missing(machine):
    ask = ["-c", "import cuda_toolkit; print(*cuda_toolkit.requirements())"]
    assert machine(ask, GPUS).stdout.split() == []
    assert "nvidia-cuda-nvcc==" in machine(ask, {}, QFAST_CUDA="1").stdout
    assert machine(ask, NVCC, QFAST_CUDA="1").stdout.split() == []
