"""Checks a simulation's coverage against the products that reach aten, forward and backward.

It uses nothing of qfast but the coverage that it is given, and the values of the formats there. It
knows unscaled formats, and blocks under the MX rule.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MULTIPLIES = re.compile(r"mm($|_)|mv$|dot$|addr$|linear$|conv|attention|rnn|lstm|gru")
PLAIN = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
OPERANDS = ("input", "weight", "grad_output", "Q", "K", "P", "V")
WITH_WEIGHTS = ("linear", "conv", "recurrent")


class Seen(NamedTuple):
    module: str
    kernel: str
    node: int  # the number of the autograd node that it belongs to
    operands: list  # each with the summed dimension last. None if the kernel is a fused one
    weights: list  # whether each operand was made from parameters


def holds(cast, x):
    """Whether `x` has only values of the cast's format, in blocks along its last dimension."""
    if cast is None or not x.numel():
        return True
    fmt, x = cast.fmt, x.double().numpy()
    if not hasattr(fmt, "block"):
        return np.isin(x, fmt.values()).all()
    assert fmt.rule == "floor"
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % fmt.block)]).reshape(-1, fmt.block)
    exponents = np.frexp(np.abs(x).max(1, keepdims=True))[1] - np.frexp(fmt.max)[1]
    return np.isin(np.ldexp(x, -exponents.clip(-127, 127)), fmt.values()).all()


def by_channel(x, dim, groups):
    return x.unflatten(dim, (groups, -1)).movedim(dim + 1, -1)


def summed_last(kernel, args):
    """For each product that a kernel makes, its two operands and how to lay each out."""
    if kernel in PLAIN:
        a, b = args[PLAIN[kernel] :][:2]
        return [[(a, a), (b, b.mT if b.ndim > 1 else b)]]
    if kernel == "convolution" and not args[6]:
        x, w = args[:2]
        return [[(x, by_channel(x, 1, args[8])), (w, w.movedim(1, -1))]]
    if kernel == "convolution_backward" and not args[7]:
        (g, x, w), groups, wanted = args[:3], args[9], args[10]
        of_input = [(g, by_channel(g, 1, groups)), (w, by_channel(w, 0, groups))]
        of_weight = [(t, t.transpose(0, 1).flatten(1)) for t in (g, x)]
        return [pair for pair, made in zip((of_input, of_weight), wanted, strict=False) if made]
    return None


class Auditor(TorchDispatchMode):
    """Run the model and its backward pass inside it, and then ask for `faults`."""

    def __init__(self, model):
        super().__init__()
        self.model, self.running, self.forward, self.backward = model, [], [], []
        self.weights = {self.memory(p) for p in model.parameters()}

    def __enter__(self):
        self.hooks = []
        for name, module in self.model.named_modules():
            self.hooks += [
                module.register_forward_pre_hook(lambda *_, name=name: self.running.append(name)),
                module.register_forward_hook(lambda *_: self.running.__delitem__(-1)),
            ]
        return super().__enter__()

    def __exit__(self, *exception):
        for hook in self.hooks:
            hook.remove()
        return super().__exit__(*exception)

    @staticmethod
    def memory(x):
        return StorageWeakRef(x.untyped_storage())

    def is_weight(self, x):
        return self.memory(x) in self.weights

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kernel, node = func.__name__.partition(".")[0], torch._C._current_autograd_node()
        floats = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.is_floating_point()]
        if MULTIPLIES.search(kernel) and (node is not None or self.running):
            number = torch.autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr()
            where = (self.running[-1] if node is None else None, kernel, number)
            pairs, found = (
                summed_last(kernel, args),
                self.forward if node is None else self.backward,
            )
            if pairs is None:
                found.append(Seen(*where, None, [self.is_weight(x) for x in floats]))
            for pair in pairs or ():
                laid_out = [x.detach().clone() for _, x in pair]
                found.append(Seen(*where, laid_out, [self.is_weight(x) for x, _ in pair]))
        result = func(*args, **(kwargs or {}))
        made_of_weights = floats and all(map(self.is_weight, floats))
        if made_of_weights and not re.search("embedding|^new_|_like$", kernel):
            self.weights |= {self.memory(x) for x in tree_leaves(result) if torch.is_tensor(x)}
        return result

    def faults(self, coverage):
        """Each way in which the coverage is not what ran."""
        claims = defaultdict(lambda: defaultdict(list))
        for entry in coverage.covered:
            if entry.operand in OPERANDS and entry.product != "backward":
                claims[entry.module, entry.op, entry.function][entry.product].append(entry)
        faults, witnessed, by_node = [], set(), defaultdict(list)
        for seen in self.forward:
            matching = [
                key
                for key, passes in claims.items()
                if key[0] == seen.module and agrees(seen, passes["forward"], True)
            ]
            listed = any(
                entry.module == seen.module
                and entry.op
                and (entry.op in WITH_WEIGHTS) == any(seen.weights)
                for entry in coverage.left_out
            )
            witnessed.update(matching)
            by_node[seen.node].append(matching)
            if not (matching or listed):
                faults.append(
                    f"{seen.kernel} in {seen.module!r} is neither as covered nor left out"
                )
        for seen in self.backward:
            if seen.node not in by_node:
                faults.append(f"{seen.kernel} in the backward pass belongs to no forward product")
            keys = [key for matching in by_node.get(seen.node, []) for key in matching]
            passes = [e for key in keys for name, e in claims[key].items() if name != "forward"]
            if keys and not any(agrees(seen, entries, False) for entries in passes):
                faults.append(f"a gradient's {seen.kernel} in {keys[0][0]!r} is not as covered")
        return faults + [f"{key} is covered, but did not run" for key in claims.keys() - witnessed]


def agrees(seen, entries, knows_weights):
    """Whether the operands are those of two of the entries, or twice the same one."""

    def fits(entry, i):
        is_weight = entry.operand == "weight"
        return (not knows_weights or is_weight == seen.weights[i]) and holds(
            entry.cast, seen.operands[i]
        )

    if seen.operands is None:
        return False
    names = {entry.operand for entry in entries}
    return any(
        fits(first, 0) and fits(second, 1)
        for first in entries
        for second in entries
        if first.operand != second.operand or len(names) == 1
    )
