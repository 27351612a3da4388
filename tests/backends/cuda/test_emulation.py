"""The CUDA kernels' own source, run on the host under ASan and UBSan. This is emulation."""

import os
import sys

import pytest

from ...support.helpers import ROOT
from ...support.toolchain import cmake_build, require, run, under_asan
from . import emulation

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.xdist_group("emulation"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools"),
]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """Runs a Python module in a process where the backend "cuda" is the emulation."""
    folder, compiler = tmp_path_factory.mktemp("emulator"), require("g++")
    nanobind = pytest.importorskip("nanobind").cmake_dir()
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}"]
    cmake_build(
        "tests/backends/cuda/emulator", folder, f"-DCMAKE_CXX_COMPILER={compiler}", *options
    )
    (module,) = folder.glob("_cuda_native*.so")
    runtimes = (
        run(compiler, f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
    )
    environment = os.environ | {
        emulation.VARIABLE: str(module),
        "LD_PRELOAD": " ".join(map(str.strip, runtimes)),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
    return lambda *module: run(
        *under_asan(sys.executable, "-m", *module), cwd=ROOT, env=environment
    )


def test_level_1(emulated):
    report = emulated("tests.backends.cuda.emulation")
    print(report)
    assert "cuda (emulation) against qref" in report
    assert "PASSED" in report


def test_layouts_streams_and_graphs(emulated):
    files = ("tests/backends/test_agreement.py", "tests/backends/cuda/test_queue.py")
    summary = emulated("pytest", "-q", "-k", "cuda and not portable", *files).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary
