"""A module's name may hold control characters, and none may reach the terminal."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from qfast import Policy, observe, round_weights, simulate

from ..support.helpers import normal

NAME, SHOWN = "größe\x1b[2J\x9b\n\u202e", r"größe\x1b[2J\x9b\n\u202e"
X = normal(3, 2)


def named(layer):
    return nn.Sequential(OrderedDict([("first", nn.Linear(2, 2)), (NAME, layer)]))


def assert_spelled_out(thing):
    assert SHOWN in str(thing)
    assert str(thing).replace("\n", "").isprintable()


def test_the_table_of_an_observation():
    model = named(nn.Linear(2, 2))
    with observe(model) as stats:
        model(X)
    assert_spelled_out(stats)
    heading, *_, last = (line for line in str(stats).splitlines() if not line.startswith("-"))
    assert last.index("linear") == heading.index("Op")
    assert stats.records()[-1]["module"] == NAME


def test_the_tables_and_notes_of_a_coverage():
    model = named(nn.GRUCell(2, 2))
    with simulate(model, Policy(weight="e4m3")) as simulation:
        model(X)
        model[1](X)
    coverage = simulation.coverage()
    assert coverage.unrounded[0] == f"{NAME}.weight_ih"
    _, left_out, unrounded, note = str(coverage).split("\n\n")
    for part in (left_out, unrounded, note):
        assert_spelled_out(part)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("layer", [nn.GRUCell, lambda *sizes: torch.jit.script(nn.Linear(*sizes))])
def test_errors(layer):
    model = named(layer(2, 2))
    with (
        pytest.raises(ValueError, match="strict=True") as caught,
        simulate(model, Policy(weight="e4m3"), strict=True),
    ):
        model(X)
    assert_spelled_out(caught.value)


def test_warnings():
    with pytest.warns(UserWarning, match="left these unrounded") as caught:
        round_weights(named(nn.GRUCell(2, 2)), Policy(weight="e4m3"), X)
    assert_spelled_out(caught[0].message)

    model = named(nn.Linear(2, 2))
    model.weight = nn.Parameter(normal(2, 2))
    with (
        simulate(model, Policy(weight="e4m3"), strict=True),
        pytest.warns(UserWarning, match="called from outside") as caught,
    ):
        model[1](X)
    assert_spelled_out(caught[0].message)
