"""A subject in a process of its own, where it can hang or crash and take nothing else with it.

Requests and replies are lines of JSON, and tensors pass through a mapped file. The child process
runs this module as its main one.
"""

import json
import math
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfast._cli.files import naming_temporary_folder
from qfast._cli.processes import how_it_ended, stop

from ..stamps import stamps
from ..subject import MOST_ELEMENTS, SubjectError
from ..terms import Terms
from .calling import Function, Reply, invoke, load, split_spec

_LOADING_ALLOWANCE = 4  # times the limit on a call, since an import may compile

# Each part of the file has room for MOST_ELEMENTS elements of 8 bytes.
_INPUT, _NOISE, _RESULT, _SCALES, _THIRD = _PARTS = range(5)
_PART_BYTES = 8 * MOST_ELEMENTS


class _Memory:
    def __init__(self, path: str) -> None:
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r+", shape=(len(_PARTS), _PART_BYTES)))

    def read(self, part: int, dtype: str, shape: list[int]) -> NDArray[Any]:
        return self._bytes[part].view(dtype)[: math.prod(shape)].reshape(shape)

    def write(self, part: int, array: NDArray[Any] | None) -> tuple[str, list[int]] | None:
        """Gives what `read` needs to find it."""
        if array is None:
            return None
        layout = array.dtype.name, list(array.shape)
        # NumPy copies, since torch's threads would go on spinning and take the subject's cores.
        self.read(part, *layout)[...] = array
        return layout


class SubjectProcess:
    def __init__(
        self,
        spec: str,
        terms: Terms,
        device: str,
        timeout: float,
        loader: Callable[[str], Function] = load,
    ) -> None:
        """The child calls `loader`, which it finds by its name, to get the function."""
        split_spec(spec)
        self.name, self._timeout, self._ending = spec, timeout, ""
        self._folder = tempfile.TemporaryDirectory(prefix="qfast-", ignore_cleanup_errors=True)
        path = str(Path(self._folder.name, "tensors"))
        with naming_temporary_folder():
            # Real zeros reserve the room. With a sparse file, a full disk would kill with SIGBUS.
            Path(path).write_bytes(bytes(len(_PARTS) * _PART_BYTES))
        self._memory = _Memory(path)
        words = [spec, json.dumps(asdict(terms)), device, path]
        words.append(f"{loader.__module__}:{loader.__name__}")
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        try:
            self.stamp: str = self._exchange(None, max(timeout * _LOADING_ALLOWANCE, 60))["stamp"]
        except BaseException as error:
            self.close()
            if isinstance(error, SubjectError):
                raise ValueError(f"the subject {spec} did not load: {error}") from None
            raise

    def __call__(self, x: Tensor, noise: Tensor | None) -> Reply:
        """The arrays are views of the shared file, which the next call overwrites."""
        memory = self._memory
        request = {
            "x": memory.write(_INPUT, x.view(torch.uint8).numpy()),  # NumPy has no bfloat16
            "noise": memory.write(_NOISE, None if noise is None else noise.numpy()),
        }
        reply = self._exchange(request, self._timeout)
        scales = memory.read(_SCALES, *reply["scales"]) if reply["scales"] else None
        third = memory.read(_THIRD, *reply["third"]) if reply["third"] else None
        return Reply(memory.read(_RESULT, *reply["result"]), reply["dtype"], scales, third)

    def _exchange(self, request: Any, timeout: float) -> Any:
        if self._ending:
            raise SubjectError(self._ending)
        child, late = self._child, threading.Event()
        assert child.stdin
        assert child.stdout

        def give_up() -> None:
            late.set()
            stop(child)

        timer = threading.Timer(timeout, give_up)
        timer.start()
        try:
            if request is not None:
                os.write(child.stdin.fileno(), json.dumps(request).encode() + b"\n")
            line = child.stdout.readline()
            if not line:
                child.wait()
        except BrokenPipeError:
            line = b""
            child.wait()
        finally:
            timer.cancel()
        if not line or late.is_set():
            hung = f"gave no answer in {timeout:g} s, and was stopped."
            self._ending = hung if late.is_set() else f"{how_it_ended(child)}."
            raise SubjectError(self._ending)
        reply = json.loads(line)
        if "error" in reply:
            raise SubjectError(reply["error"])
        return reply

    def close(self) -> None:
        with self._child:
            stop(self._child)
        self._folder.cleanup()


def _serve(spec: str, terms: Terms, device: str, path: str, loader: str) -> None:
    # The pipes move off stdin and stdout, so that a subject which reads or prints cannot disturb
    # them. What it prints goes to stderr.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.argv, memory = sys.argv[:1], _Memory(path)

    def reply(**fields: object) -> None:
        sys.stdout.flush()
        os.write(replies, json.dumps(fields).encode() + b"\n")

    try:
        function = pkgutil.resolve_name(loader)(spec)
    except SubjectError as error:
        return reply(error=str(error))
    files = [
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if hasattr(module, "__dict__")
    ]
    reply(
        stamp=stamps(
            [Path(file) for file in (*files, split_spec(spec)[0]) if isinstance(file, str)]
        )
    )
    for request in map(json.loads, requests):
        x = torch.from_numpy(memory.read(_INPUT, *request["x"])).view(terms.dtype)
        noise = request["noise"] and torch.from_numpy(memory.read(_NOISE, *request["noise"]))
        try:
            found = invoke(function, x, noise, terms, device)
        except SubjectError as error:
            reply(error=str(error))
            continue
        reply(
            result=memory.write(_RESULT, found.result),
            dtype=found.dtype,
            scales=memory.write(_SCALES, found.scales),
            third=memory.write(_THIRD, found.third),
        )
    return None


if __name__ == "__main__":
    _serve(sys.argv[1], Terms(**json.loads(sys.argv[2])), *sys.argv[3:])
