"""Child processes that run subjects and peers. Each must be started in a session of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress


def stop(child: "subprocess.Popen[bytes]") -> None:
    """Kills the child's whole process group, which includes any compiler that it started."""
    if child.poll() is None:
        if sys.platform == "win32":
            child.kill()
        else:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def how_it_ended(child: "subprocess.Popen[bytes]") -> str:
    status = child.wait()
    cause = f"a signal: {signal.strsignal(-status)}" if status < 0 else f"status {status}"
    return f"ended its process with {cause}"
