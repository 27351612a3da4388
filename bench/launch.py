"""Runs rows in a child process, where a peer can hang or crash and take nothing else with it."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from qfast._cli.processes import stop

from .settings import Outcome, Settings

# Long enough for a peer to compile on a slow machine.
ROW_TIMEOUT_SECONDS = 300.0

_POLL_SECONDS = 0.25


def measure(
    ids: list[str], quick: bool, threads: int, progress: Callable[[str, int], None]
) -> dict[str, Outcome]:
    """Each row's figures, or why it has none. `progress` gets the running row and its index."""
    with tempfile.TemporaryDirectory(prefix="qfast-bench-") as folder:
        settings = Settings(ids, quick, threads, str(Path(folder, "rows.jsonl")))
        output = Path(folder, "output.txt")
        with output.open("wb") as sink:
            child = _start(settings, folder, sink.fileno())
            try:
                ending = _watch(child, settings, progress)
            finally:
                stop(child)
        outcomes = settings.outcomes()
        if not outcomes:
            ending += ": " + " ".join(output.read_text("utf-8", "replace").splitlines()[-3:])
        return {row: outcomes.get(row) or ending for row in ids}


def _start(settings: Settings, folder: str, sink: int) -> "subprocess.Popen[bytes]":
    # The user's own pytest settings and plugins have no say.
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
        # A peer compiles here, out of reach of any stale lock, with this environment's ninja.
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
) -> str:
    """Waits for the child, and says what became of any row that it did not finish."""
    started, deadline = 0, time.monotonic() + ROW_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if child.poll() is not None:
            return f"its process ended with status {child.returncode}"
        seen = list(settings.outcomes())
        for index in range(started, len(seen)):
            progress(seen[index], index)
            started, deadline = len(seen), time.monotonic() + ROW_TIMEOUT_SECONDS
    return f"no answer in {ROW_TIMEOUT_SECONDS:.0f} s"
