"""Whether the CUDA module is wanted, which nvcc builds it, and for which GPUs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# One release throughout, or ptxas may not read what the compiler's front end wrote.
_PACKAGES = ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
_RELEASE = "13.0.*"

_USUAL_HOME = "/usr/local/cuda"

# With no GPU to ask. The PTX of the last serves every later one.
_DEFAULT_ARCHITECTURES = "80-real;90"


def setting() -> bool | None:
    """QFAST_CUDA. None leaves it to the machine."""
    text = os.environ.get("QFAST_CUDA", "")
    if text not in ("", "0", "1"):
        raise SystemExit(f"QFAST_CUDA must be 1, 0 or unset, got {text!r}")
    return text == "1" if text else None


def system_nvcc() -> str | None:
    if chosen := os.environ.get("CUDACXX"):
        return chosen
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    in_home = shutil.which("nvcc", path=Path(home or _USUAL_HOME, "bin"))
    return in_home if home else shutil.which("nvcc") or in_home


def packaged_nvcc() -> str | None:
    folders = (str(Path(entry, "nvidia", "cu13", "bin")) for entry in sys.path)
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def requirements() -> list[str]:
    if not setting() or system_nvcc():
        return []
    return [f"nvidia-{name}=={_RELEASE}" for name in _PACKAGES]


def gpus() -> list[str]:
    """The architectures of this machine's GPUs."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(command, encoding="utf-8", errors="replace", timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(filter(str.isdigit, set(listing.replace(".", "").split())))


def architectures() -> str:
    return os.environ.get("CUDAARCHS") or ";".join(gpus()) or _DEFAULT_ARCHITECTURES
