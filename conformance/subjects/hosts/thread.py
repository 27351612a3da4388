"""A subject that is already loaded. It runs on a thread, which can be left behind if it hangs."""

import contextvars
import queue
import threading

from torch import Tensor

from ..subject import SubjectError
from ..terms import Terms
from .calling import Function, Reply, invoke


class SubjectThread:
    def __init__(self, function: Function, terms: Terms, device: str, timeout: float) -> None:
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._function, self._device, self._timeout, self._ending = function, device, timeout, ""
        self._terms = terms
        self._requests: queue.SimpleQueue[tuple[Tensor, Tensor | None] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply | SubjectError] = queue.SimpleQueue()
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._serve,), daemon=True)
        self._is_busy = False
        self._thread.start()

    def _serve(self) -> None:
        for x, noise in iter(self._requests.get, None):
            try:
                copies = x.clone(), None if noise is None else noise.clone()
                self._replies.put(invoke(self._function, *copies, self._terms, self._device))
            except SubjectError as error:
                self._replies.put(error)

    def __call__(self, x: Tensor, noise: Tensor | None) -> Reply:
        if self._ending:
            raise SubjectError(self._ending)
        self._is_busy = True
        self._requests.put((x, noise))
        try:
            reply = self._replies.get(timeout=self._timeout)
        except queue.Empty:
            self._ending = f"gave no answer in {self._timeout:g} s."
            raise SubjectError(self._ending) from None
        self._is_busy = False
        if isinstance(reply, SubjectError):
            raise reply
        return reply

    def close(self) -> None:
        self._requests.put(None)
        if not self._is_busy:
            self._thread.join()  # Python aborts if it exits while the thread frees its tensors
