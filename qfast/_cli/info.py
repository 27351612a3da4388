"""`qfast info`."""

import platform
from argparse import Namespace
from importlib import metadata
from pathlib import Path

import torch

from .._backends.choice import CPU, backends, choose, cuda_unavailable
from .._backends.loader import cuda_missing_reason, missing_reason, native
from .._version import __version__
from .terminal import checking_usage, printable

_OPTIONAL = (
    "softposit",
    "gfloat",
    "ml_dtypes",
    "en-dtypes",
    "gmpy2",
    "softfloatpy",
    "compressed-tensors",
    "torchao",
    "pytest-benchmark",
    "mmasim",
    "qtorch",
    "qtorch_plus",
)


def main(arguments: Namespace) -> int:
    facts = {
        "qfast": f"{__version__} in {Path(__file__).parent.parent}",
        "python": platform.python_version(),
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        "machine": f"{platform.system()} {platform.machine()}, {processor()}",
        "backends": ", ".join(backends()),
    }
    with checking_usage():
        backend, reason = choose(CPU)
    facts["in use"] = f"{backend}, as a fallback: {reason}" if reason else backend
    reason = cuda_unavailable()
    facts["cuda"] = f"not in use: {reason}" if reason else torch.cuda.get_device_name()
    facts["cuda kernels"] = "not installed" if cuda_missing_reason() else "installed"
    builds = [] if missing_reason else native.builds()
    if unusable := [name for name, usable in builds if not usable]:
        facts["compiled only"] = f"{', '.join(unusable)}, which this processor cannot run"
    facts |= {package: installed_version(package) or "not installed" for package in _OPTIONAL}
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        print(f"{name:{width}}{printable(value)}")
    return 0


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text("utf-8", "replace").splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or "unknown processor"
