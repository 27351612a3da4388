"""What qfast keeps on a module while that is simulated or observed."""

import threading
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from qfast._torch import CALL

from ..policies.rules import Assignment
from .listener import Listener

_VERSION = 2  # of a pickled module. modules/scope.py reads version 1, from qfast 0.1.0


class Attachment:
    """A module's simulation and listener. It does not refer to the module, so that DataParallel's
    replicas can share it."""

    def __init__(self) -> None:
        self.assignment: Assignment | None = None
        self.listener: Listener | None = None
        self.listener_name = ""  # the module's name in the model that is listened to
        # By thread id: the earlier assignment under which that thread is recomputing a checkpoint.
        self.replays: dict[int, Assignment | None] = {}
        self.users = 0  # how many threads are changing it, and need it to stay on the module
        self.attributes: tuple[str, ...] = ()  # the module's attributes that are plain tensors
        self.replicated: tuple[str, ...] = ()  # those of them that are parameters in the original

    def current(self) -> Assignment | None:
        if self.replays:
            return self.replays.get(threading.get_ident(), self.assignment)
        return self.assignment

    def is_in_use(self) -> bool:
        return self.assignment is not None or self.listener is not None or bool(self.replays)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _VERSION, "assignment": self.assignment, "attributes": self.attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise ValueError(
                f"this simulated module has version {state['version']!r}, and this qfast reads up "
                f"to version {_VERSION}. Upgrade qfast"
            )
        Attachment.__init__(self)
        self.assignment, self.attributes = state["assignment"], state["attributes"]


def attachment_of(module: Module) -> Attachment | None:
    call = getattr(module, CALL)  # if attached, a partial of (module, attachment): see scope.py
    return call.args[1] if isinstance(call, partial) else None


def assignment_of(module: Module) -> Assignment | None:
    attachment = attachment_of(module)
    return None if attachment is None else attachment.current()


def can_attach(module: Module) -> bool:
    """TorchScript runs no Python, and what `torch.compile` returns only wraps a module."""
    wraps = type(module).__name__ == "OptimizedModule"
    return not (wraps or isinstance(module, torch.jit.ScriptModule))
