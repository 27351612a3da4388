"""Runs rows in a child process, where a peer can hang or crash and take nothing else with it."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from qfast._cli.files import naming_temporary_folder
from qfast._cli.processes import how_it_ended, stop

from .settings import Outcome, Settings

# Long enough for a peer to compile on a slow machine.
ROW_TIMEOUT_SECONDS = 300.0

_POLL_SECONDS = 0.25


class Lost(str):
    """Why a row has no result, where its process ended before finishing it."""


def measure(
    ids: list[str],
    quick: bool,
    threads: int,
    formats: list[str],
    progress: Callable[[str, int], None],
) -> dict[str, Outcome]:
    """Each row's figures, or why it has none. `progress` gets the running row and its index."""
    with tempfile.TemporaryDirectory(prefix="qfast-bench-") as folder:
        settings = Settings(ids, quick, threads, formats, str(Path(folder, "rows.jsonl")))
        output = Path(folder, "output.txt")
        with naming_temporary_folder(), output.open("wb") as sink:
            child = _start(settings, folder, sink.fileno())
        try:
            ended = _watch(child, settings, progress)
        finally:
            stop(child)
        ending = (
            f"the worker {how_it_ended(child)}"
            if ended
            else f"no answer in {ROW_TIMEOUT_SECONDS:.0f} s"
        )
        outcomes = settings.outcomes()
        if not outcomes:
            ending += ": " + " ".join(output.read_text("utf-8", "replace").splitlines()[-3:])
        return {row: outcomes.get(row) or (Lost(ending) if ended else ending) for row in ids}


def _start(settings: Settings, folder: str, sink: int) -> "subprocess.Popen[bytes]":
    # An empty pytest.ini and no autoloading keep out the user's pytest settings and plugins.
    Path(folder, "pytest.ini").write_text("[pytest]\n", "utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "-c", "pytest.ini", "--noconftest"]
    command += [
        "-p",
        "pytest_benchmark.plugin",
        "-p",
        "no:cacheprovider",
        "--import-mode=importlib",
    ]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment |= settings.as_environment()
    environment |= {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool would start up while rows are being timed
        # A peer compiles in this fresh folder, where no earlier build has left a lock file, and
        # with the ninja that is installed beside this Python.
        "TORCH_EXTENSIONS_DIR": folder,
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }
    Path(folder, "test_rows.py").write_text(f"from {__package__}.suite import test_row\n", "utf-8")
    return subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=sink,
        stderr=sink,
        start_new_session=True,
    )


def _watch(
    child: "subprocess.Popen[bytes]", settings: Settings, progress: Callable[[str, int], None]
) -> bool:
    """Waits for the child. True if it ended, and False if one row passed the time limit."""
    started, deadline = 0, time.monotonic() + ROW_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if child.poll() is not None:
            return True
        seen = list(settings.outcomes())
        for index in range(started, len(seen)):
            progress(seen[index], index)
            started, deadline = len(seen), time.monotonic() + ROW_TIMEOUT_SECONDS
    return False
