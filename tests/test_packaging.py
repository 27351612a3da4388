"""The package as users get it: from an sdist, its wheel or a git URL, away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from .helpers import ROOT

pytestmark = pytest.mark.toolchain


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_install(source, folder):
    """Installs into a new environment that borrows only its dependencies from this one."""
    venv.create(folder, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    scripts = Path(paths["scripts"])
    run(sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--no-deps", source)
    dependencies = Path(torch.__file__).parent.parent
    Path(paths["purelib"], "dependencies.pth").write_text(str(dependencies), "utf-8")

    def qfast(*arguments):
        bare = {"PATH": "", "LC_ALL": "C", "PYTHONWARNDEFAULTENCODING": "1"}
        return run(scripts / "qfast", *arguments, cwd=folder, env=bare)

    assert paths["purelib"] in qfast("info")
    assert "PASSED" in qfast("conformance", "--format", "e4m3", "--format", "posit(9,2)")


def test_a_wheel_built_from_the_sdist(tmp_path):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("qfast_sim-*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in files if "dist-info" not in name} == {"qfast", "qref"}
    assert {"qfast/py.typed", "qref/py.typed", "qfast/bench/suite.py"} <= set(files)
    assert any(name.endswith("LICENSE") for name in files)
    check_install(wheel, tmp_path / "environment")


def test_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    check_install(f"git+{ROOT.as_uri()}", tmp_path)
