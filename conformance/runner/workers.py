"""Spreads tasks over processes, since qref's exact arithmetic holds the GIL."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 8
_LARGE_BLOCK = 31 << 20
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_function: Callable[[Any], Any]


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


@contextmanager
def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, forks: bool
) -> Iterator[Iterator[Result]]:
    """Yields the results in order. If a worker dies, the next one raises `BrokenProcessPool`.

    With `forks`, workers are forked on Linux. That is quick, but a forked process cannot use a GPU.
    """
    workers = min(workers, len(items))
    if workers < 2:
        yield map(function, items)
        return
    context = multiprocessing.get_context("fork" if forks and sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_start, initargs=(function,))
    try:
        with warnings.catch_warnings(), _signals_held():
            # Python warns of the parent's threads. They are torch's, which a worker never uses.
            warnings.simplefilter("ignore", DeprecationWarning)
            futures = deque(pool.submit(_call, item) for item in items)
        # Not `pool.map`: when a worker dies, it cancels the futures while the pool's own thread is
        # failing them, and in Python 3.11 that thread then prints a traceback.
        yield (futures.popleft().result() for _ in items)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Until `_start` has run, a signal would raise in a fork, which would go on as the parent."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    torch.set_num_threads(1)
    # A worker makes millions of fractions and few cycles, so it collects only between tasks.
    gc.freeze()
    gc.disable()
    # Once glibc has freed a block this large, it keeps smaller ones instead of faulting them in.
    np.empty(_LARGE_BLOCK, np.uint8)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports an interruption
    # A fork inherits the parent's handler, but the pool relies on SIGTERM to end a worker.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _call(item: Any) -> Any:
    result = _function(item)
    gc.collect(0)
    return result


def _end_with_the_parent() -> None:
    """Exits once the parent has been killed. Otherwise a worker would wait for tasks for ever."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
