"""What the tests that build things share."""

import os
import shutil
import subprocess
import sysconfig

import pytest

from .helpers import ROOT


def require(tool):
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    path = shutil.which(tool, path=search)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")
    return path


def run(*command, both=False, **options):
    """Returns stdout, or with `both` stderr too."""
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr * both


def cmake_build(source, folder, *options):
    cmake, ninja = require("cmake"), f"-DCMAKE_MAKE_PROGRAM={require('ninja')}"
    run(cmake, "-S", ROOT / source, "-B", folder, "-GNinja", ninja, *options)
    run(cmake, "--build", folder)


def under_asan(*command):
    # Some kernels randomize addresses more widely than ASan's shadow memory allows for.
    return [require("setarch"), os.uname().machine, "-R", *command]
