"""The package as users get it: from an sdist, its wheel or a git URL, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from .support.helpers import ROOT
from .support.toolchain import run

pytestmark = [pytest.mark.toolchain, pytest.mark.xdist_group("packaging")]

NO_COMPILER = {"CC": "/nonexistent/cc", "CXX": "/nonexistent/c++"}

# CUDAARCHS="80-real;90-real;100" tests more. NVIDIA has no compiler for macOS.
ARCHITECTURES = os.environ.get("CUDAARCHS") or "90"
needs_nvcc = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built on Linux")


class Environment:
    """A new one, which borrows only its dependencies from this one."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
        self.pip = [sys.executable, "-m", "pip", "--python", Path(self.paths["scripts"], "python")]

    def install(self, source, **variables):
        run(*self.pip, "install", "--no-deps", "--no-cache-dir", source, env=os.environ | variables)
        dependencies = Path(torch.__file__).parent.parent
        Path(self.paths["purelib"], "dependencies.pth").write_text(str(dependencies), "utf-8")

    def run(self, program, *arguments):
        bare = {"PATH": "", "LC_ALL": "C", "PYTHONWARNDEFAULTENCODING": "1"}
        return run(Path(self.paths["scripts"], program), *arguments, cwd=self.folder, env=bare)

    def check_conformance(self):
        formats = ("--format", "e2m1", "--format", "posit(5,1)", "--rounding", "nearest")
        assert "PASSED" in self.run("qfast", "conformance", *formats)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel from the sdist, the build's log, and the PTX. nvcc comes from PyPI, if need be."""
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("dist")
    cuda = {
        "QFAST_CUDA": str(int(sys.platform == "linux")),
        "CUDAARCHS": ARCHITECTURES,
        "CMAKE_ARGS": "-DQFAST_SKIP_BUILDS=avx512;avx2;neon",  # every other test has those
        "CUDAFLAGS": f"--resource-usage --keep --keep-dir {folder}",
    }
    log = run(
        sys.executable, "-m", "build", "--outdir", folder, ROOT, env=os.environ | cuda, both=True
    )
    (wheel,) = folder.glob("qfast_sim-*.whl")
    return wheel, log, {path.name: path.read_text("utf-8") for path in folder.glob("*.ptx")}


def test_a_wheel_built_from_the_sdist(built, tmp_path):
    files = zipfile.ZipFile(built[0]).namelist()
    assert {name.split("/")[0] for name in files if "dist-info" not in name} == {"qfast", "qref"}
    assert {"qfast/py.typed", "qref/py.typed", "qfast/bench/suite.py"} <= set(files)
    assert any(name.endswith("LICENSE") for name in files)
    environment = Environment(tmp_path)
    environment.install(built[0])
    info = environment.run("qfast", "info")
    assert environment.paths["purelib"] in info
    assert "scalar, portable" in info
    environment.check_conformance()


@needs_nvcc
def test_the_cuda_module_loads_on_first_use_and_needs_no_library(built, tmp_path):
    environment = Environment(tmp_path)
    environment.install(built[0])
    code = """if True:
        import sys, torch, qfast
        from qfast._backends.loader import cuda_module
        qfast.quantize(torch.ones(3), "e4m3")
        print("qfast._cuda_native" in sys.modules, bool(cuda_module().unusable_reason()))
        print(cuda_module().__file__)
    """
    loaded, unusable, module = environment.run("python", "-c", code).split()
    assert loaded == "False"
    assert unusable == "True" or torch.cuda.device_count() or Path("/dev/nvidiactl").exists()
    assert "cuda" not in run("ldd", module).lower()


@needs_nvcc
def test_no_kernel_spills_registers(built):
    kernels = re.findall(r"Compiling entry function '(\w+)'", built[1])
    rounding = ("lean", "dense", "general", "amax", "maxima", "choice", "survey")
    for name in (*rounding, "arithmetic", "matmul", "unit", "tensor_core", "regroup", "parcel"):
        assert any(f"{name}_kernel" in kernel for kernel in kernels)
    spills = re.findall(r"(\d+) bytes spill stores", built[1])
    assert len(spills) >= len(kernels)
    assert set(spills) == {"0"}


@needs_nvcc
@pytest.mark.parametrize("file", ["lean", "dense", "general", "maxima"])
def test_each_kernel_has_128_bit_accesses(built, file):
    listings = [text for name, text in built[2].items() if name.startswith(file)]
    kernels = [entry for text in listings for entry in text.split(".entry ")[1:]]
    kernels = [entry for entry in kernels if f"{file}_kernel" in entry.partition("(")[0]]
    assert kernels
    wide = r"\.global[.\w]*\.(v4\.[ubf]32|v2\.[ubf]64)"
    for kernel in kernels:
        assert re.search(f"ld{wide}", kernel)
        assert re.search(f"st{wide}", kernel) or file == "maxima"


def test_a_git_url_with_no_compiler(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    environment = Environment(tmp_path)
    environment.install(f"git+{ROOT.as_uri()}", QFAST_CUDA="", **NO_COMPILER)
    assert re.search("portable, as a fallback: .* compiler", environment.run("qfast", "info"))
    code = """if True:
        import warnings, torch, qfast
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print([qfast.quantize(torch.tensor(2.6), fmt).item() for fmt in ("e2m1", "int8")])
        print([warning.category for warning in caught], caught[0].message)
    """
    values, warned = environment.run("python", "-c", code).splitlines()
    assert values == "[3.0, 3.0]"
    assert re.match(r"\[<class 'qfast.FallbackWarning'>\] .* Install a C\+\+17 compiler", warned)
    environment.check_conformance()


def test_asking_for_cuda_rules_out_the_fallback(tmp_path):
    variables = os.environ | NO_COMPILER | {"QFAST_CUDA": "1", "CUDACXX": "/nonexistent/nvcc"}
    command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        ROOT,
    ]
    result = subprocess.run(command, env=variables, capture_output=True, encoding="utf-8")
    assert result.returncode != 0
    assert "/nonexistent/c++" in result.stdout + result.stderr


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    assert run("actionlint", ROOT / ".github/workflows/ci.yml") == ""
