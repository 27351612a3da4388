"""Which policy each module has, and the check that each pattern has an effect."""

import uuid
import warnings
import weakref
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch.compiler import is_dynamo_compiling
from torch.jit import ScriptModule
from torch.nn import Module

from qfast._torch import evaluated_while_tracing, with_side_effects
from qfast._training.casts.state.store import Store, Table
from qfast._training.text_table import printable

from ..operands.cache import WeightCache
from .policy import WRITTEN_OUT, Policies, Policy
from .record import Record


class Rule:
    """A pattern and its policy."""

    # If attention's operands have roles: whether they have been used, and whether any were missed.
    attended = written_out = False

    def __init__(self, pattern: str, policy: Policy | None) -> None:
        self.pattern, self.policy = pattern, policy
        self.has_casts = policy is not None and bool(policy._casts() or policy.accumulator)
        self.ran = self.rounded = self.reported = False

    def is_idle(self) -> bool:
        """Whether its modules have run, yet its casts have rounded nothing, or missed attention."""
        return self.has_casts and self.ran and (not self.rounded or self._misses_attention())

    def _misses_attention(self) -> bool:
        asks = self.policy is not None and self.policy._attention is not None
        return asks and (self.written_out or not self.attended)

    def complaint(self) -> str:
        if self._misses_attention():
            return _missed(self.pattern, self.written_out)
        return _idle(self.pattern, self.policy.ops if self.policy else ())


@evaluated_while_tracing
def _idle(pattern: str, ops: tuple[str, ...]) -> str:
    return (
        f"the pattern {pattern!r} has rounded nothing: its modules ran no operator that is in "
        f"ops={ops} and has a role with a cast. coverage() shows what they ran. Change its ops or "
        "roles, or give it None. The ops 'elementwise' and 'reduction' reach what is written out "
        "in arithmetic"
    )


@evaluated_while_tracing
def _missed(pattern: str, written_out: bool) -> str:
    ran = "no attention that qfast can take apart"
    ran = (
        "attention that is written out, whose operands cannot be told apart" if written_out else ran
    )
    return f"the modules of the pattern {pattern!r} ran {ran}: {WRITTEN_OUT}"


@evaluated_while_tracing
def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)


class Rules:
    """All that the modules of one simulation share."""

    # Enrols a module that was added after `simulate`. modules/membership.py sets it.
    adopt: "ClassVar[Callable[[Module, Assignment, str], None]]"
    cache: WeightCache | None = None  # only with `cache_weights`
    scales: Store | None = None  # only if a scale has state

    def __init__(self, rules: list[Rule], strict: bool) -> None:
        self.rules, self.strict = rules, strict
        self.judged = False  # whether the whole model has been called, or a product refused
        self.warned = False  # whether a strict run has looked for unrounded weights
        self.token = uuid.uuid4().hex  # the same in a copy
        self.members: list[tuple[weakref.ref[Module], Assignment]] = []
        self.removed: list[weakref.ref[Module]] = []  # taken out alone, and to stay out

    def __getstate__(self) -> dict[str, Any]:
        """A copy of one module must not take the whole model with it."""
        return vars(self) | {"members": [], "removed": []}

    def for_newcomer(self, name: str, inherited: Rule | None) -> Rule | None:
        """The rule of a module that was added under one whose rule is `inherited`."""
        matching = (r for r in self.rules[::-1] if r is inherited or fnmatchcase(name, r.pattern))
        return next(matching, inherited)

    def check(self) -> None:
        """Reports each pattern that is idle: once in a warning, or each time if strict."""
        for rule in self.rules:
            if not rule.is_idle():
                continue
            if self.strict:
                raise ValueError(f"strict=True, but {rule.complaint()}")
            # A compiled graph that read the flag would be compiled again once it was set.
            if is_dynamo_compiling() or not rule.reported:
                with_side_effects(setattr, rule, "reported", True)
                warn(rule.complaint())


class Assignment:
    """One module's place in a simulation. It has no rule if no pattern matches the module."""

    scales: Table | None = None  # if its simulation has any

    def __init__(self, rules: Rules, rule: Rule | None, name: str) -> None:
        self.rules, self.rule, self.name = rules, rule, name
        self.policy = None if rule is None or rule.policy is None else rule.policy._in(name)
        self.is_root = False  # of the model that was given to `simulate`
        self.is_removed = False  # taken out alone, from a model that is still simulated
        self.record = Record()
        # Functions that take no weight and are already recorded as left out, to skip next time.
        self.passed_over: set[str] = set()
        self.repeats: dict[Any, Any] = {}  # see operators/repeats.py
        self.has_run = False  # eagerly. It stays false for the root, whose every call is checked

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"repeats": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"repeats": {}, "has_run": False} | state)  # older pickles lack these


def is_opaque(module: Module, rule: Rule | None) -> bool:
    """Whether it is TorchScript, and has not been left out on purpose."""
    return isinstance(module, ScriptModule) and (rule is None or rule.policy is not None)


def label(name: str, module: Module) -> str:
    return printable(f"{name or 'the model'} ({type(module).__name__})")


def warn_of_overridden(model: Module, rules: list[Rule], matched: dict[Module, Rule]) -> None:
    """A None that comes before a wider pattern leaves nothing out, though it was meant to."""
    in_force = set(matched.values())
    for rule in rules:
        if rule.policy is not None or rule in in_force:
            continue
        named = model.named_modules(remove_duplicate=False)
        if rule.pattern != "*" and all(
            matched[m].policy is not None for name, m in named if fnmatchcase(name, rule.pattern)
        ):
            warnings.warn(
                f"the pattern {rule.pattern!r} has no effect, since later ones match all of its "
                "modules, and later patterns win. To leave those modules out, put it last",
                stacklevel=3,
            )


def match(model: Module, policies: Policies) -> tuple[list[Rule], dict[Module, Rule]]:
    """The rules, and that of each module which a pattern matches by its name or an ancestor's."""
    if not isinstance(model, Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    given = {"*": policies} if isinstance(policies, Policy) else policies
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f"give a Policy, or a dict from patterns to policies, not {policies!r}")
    named = list(model.named_modules(remove_duplicate=False))
    rules: list[Rule] = []
    matched: dict[Module, Rule] = {}
    for pattern, policy in given.items():
        if not isinstance(pattern, str) or not isinstance(policy, Policy | None):
            raise TypeError(
                f"a rule maps a string to a Policy or None, got {pattern!r}: {policy!r}"
            )
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            names = [name for name, _ in named if name]
            near = get_close_matches(pattern, names, 5, cutoff=0.3) or names[:5]
            raise ValueError(
                f"the pattern {pattern!r} matches no module. Patterns match the names in "
                f"named_modules(), such as: {', '.join(map(repr, ['*', *near]))}"
            )
        rules.append(Rule(pattern, policy))
        matched |= {inner: rules[-1] for module in matches for inner in module.modules()}
    return rules, matched
