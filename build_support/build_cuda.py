"""Builds the CUDA module if it is wanted. A failure is an error only under QFAST_CUDA=1.

Usage: build_cuda.py CMAKE BUILD_FOLDER OUTPUT_FOLDER [CMAKE_OPTION]...
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cuda_toolkit

_SOURCE = Path(__file__).resolve().parent.parent / "csrc" / "cuda"


def build(cmake: str, folder: str, output: str, *options: str) -> str | None:
    """Returns why there is no module."""
    setting = cuda_toolkit.setting()
    if setting is False:
        return "QFAST_CUDA=0 was set"
    if not (setting or cuda_toolkit.gpus()):
        return "no NVIDIA GPU was found"
    nvcc = cuda_toolkit.system_nvcc() or cuda_toolkit.packaged_nvcc()
    if nvcc is None:
        return "nvcc was not found"
    definitions = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": cuda_toolkit.architectures(),
        "Python_EXECUTABLE": sys.executable,
    }
    environment = dict(os.environ)
    if nvcc == cuda_toolkit.packaged_nvcc():
        # nvcc looks for its libraries in lib64, and NVIDIA's Python packages have them in lib.
        # A CMake flag would not do, since the user's CUDAFLAGS replace those of its first test.
        folders = [str(Path(nvcc).resolve().parent.parent / "lib"), os.environ.get("LIBRARY_PATH")]
        environment["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    configure = ["-S", str(_SOURCE), "-B", folder, *options]
    configure += [f"-D{name}={value}" for name, value in definitions.items()]
    compile_all = ["--build", folder, "--config", "Release"]
    for step in (configure, compile_all, ["--install", folder, "--prefix", output]):
        if subprocess.run([cmake, *step], env=environment, check=False).returncode:
            return f"their build with {nvcc} failed"
    return None


def main(cmake: str, folder: str, output: str, *options: str) -> None:
    shutil.rmtree(output, ignore_errors=True)
    Path(output).mkdir(parents=True)
    reason = build(cmake, folder, output, *options)
    if reason and cuda_toolkit.setting():
        raise SystemExit(f"QFAST_CUDA=1 asks for the CUDA kernels, but {reason}")
    if reason:
        print(f"qfast is built without its CUDA kernels: {reason}")
        Path(output, "_cuda_absent.txt").write_text(reason, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
