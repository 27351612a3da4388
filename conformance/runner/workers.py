"""Spreads tasks over processes, since qref's exact arithmetic holds Python's lock."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 8

_function: Callable[[Any], Any]


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


@contextmanager
def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, forks: bool
) -> Iterator[Iterator[Result]]:
    """A fork starts at once, but is safe only on Linux and cannot use a GPU."""
    workers = min(workers, len(items))
    if workers < 2:
        yield map(function, items)
        return
    context = multiprocessing.get_context("fork" if forks and sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_start, initargs=(function,))
    try:
        with warnings.catch_warnings():
            # Python warns of the parent's threads. They are torch's, which a worker never uses.
            warnings.simplefilter("ignore", DeprecationWarning)
            results = pool.map(_call, items)
        yield results
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    torch.set_num_threads(1)
    # A worker makes millions of fractions and few cycles, so it collects only between tasks.
    gc.freeze()
    gc.disable()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports an interruption


def _call(item: Any) -> Any:
    result = _function(item)
    gc.collect(0)
    return result


def _end_with_the_parent() -> None:
    """If that is killed, nothing else would tell this process to stop waiting for tasks."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
