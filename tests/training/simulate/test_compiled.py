"""A simulation under torch.compile."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qfast import Cast, Policy, observe, simulate

from ...support.helpers import assert_same_bits, normal
from ...support.models import LanguageModel, output_and_gradients
from .products.test_passes import passes
from .test_simulate import POLICY, assert_all_same
from .test_weight_origins import Does

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def graphs():
    """A backend, and the graphs that it was given."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph)
            return graph

    torch.compiler.reset()
    return Graphs()


class Block(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.layer, self.w = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))
        self.checkpointed = checkpointed

    def body(self, x):
        return torch.tanh(self.layer(x) @ self.w.T)

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)


@pytest.mark.parametrize(
    ("order", "checkpointed"),
    [
        pytest.param("simulate first", True, marks=pytest.mark.slow),
        pytest.param("compile first", False, marks=pytest.mark.slow),
        pytest.param("each alone", False, marks=pytest.mark.slow),
    ],
)
def test_like_blocks_share_a_graph_and_each_has_its_own_coverage(order, checkpointed, graphs):
    model, x = nn.Sequential(*(Block(checkpointed) for _ in range(12))), normal(4, 8)
    with simulate(model, POLICY, strict=True) as eager:
        expected = passes(model, x)
    targets = {"simulate first": [model], "compile first": [], "each alone": model}[order]
    simulations = [simulate(target, POLICY, strict=True) for target in targets]
    for block in model:
        block.compile(fullgraph=True, backend=graphs.backend)
    simulations = simulations or [simulate(model, POLICY, strict=True)]
    for _ in range(2):
        assert_all_same(passes(model, x), expected)
    assert len(graphs) == 1
    assert sum(len(each.coverage().covered) for each in simulations) == len(
        eager.coverage().covered
    )
    assert order == "each alone" or simulations[0].coverage() == eager.coverage()


@pytest.mark.slow
def test_a_compiled_hook_has_its_modules_policy(graphs):
    model, x = nn.Sequential(Block()), normal(4, 8)
    model[0].register_forward_hook(lambda block, _, y: y @ block.w)
    with simulate(model, {"0": POLICY}, strict=True), torch.no_grad():
        assert_same_bits(torch.compile(model, fullgraph=True, backend=graphs.backend)(x), model(x))


@pytest.mark.slow
def test_a_block_that_did_not_run_is_not_covered(graphs):
    model = Does(lambda m, x: m.blocks[0](x), blocks=nn.ModuleList([Block(), Block()]))
    with simulate(model, POLICY) as simulation:
        for block in model.blocks:
            block.compile(fullgraph=True, backend=graphs.backend)
        model(normal(4, 8))
    assert {entry.module for entry in simulation.coverage().covered} == {
        "blocks.0",
        "blocks.0.layer",
    }


@pytest.mark.slow
def test_a_whole_model_is_compiled_once(graphs):
    layer, x = nn.Linear(8, 8), normal(4, 8)
    compiled = torch.compile(layer, fullgraph=True, backend=graphs.backend)
    with simulate(layer, Policy("mxfp4", Cast("int4", scale=0.1), "e4m3", "mxfp8", hadamard=4)):
        for _ in range(2):
            assert_all_same(passes(compiled, x), passes(layer, x))
    assert len(graphs) == 1


class Broken(LanguageModel):
    def body(self, x):
        first, second = (self.mixer * 1).T, self.mixer.clone()
        x = x @ first
        torch._dynamo.graph_break()
        return self.mlp(self.block(x @ second.T))


@pytest.mark.slowest
def test_a_graph_break_changes_nothing(graphs):
    model = Broken()
    with simulate(model, POLICY) as eager:
        expected = output_and_gradients(model)
    with simulate(model, POLICY) as simulation:
        compiled, counts = torch.compile(model, backend=graphs.backend), []
        for _ in range(3):
            assert_all_same(output_and_gradients(model, compiled), expected)
            counts.append(len(graphs))
    assert 1 < counts[0] == counts[-1]
    assert simulation.coverage() == eager.coverage()


@pytest.mark.slow
def test_observations_may_end_in_any_order(graphs):
    first, second = observe(nn.Linear(2, 2)), observe(nn.Linear(2, 2))
    compiled = torch.compile(lambda x: x + 1, backend=graphs.backend)
    for observation in (first, second):
        compiled(normal(2))
        assert not graphs
        observation.remove()
    assert_same_bits(compiled(normal(2)), normal(2) + 1)
    assert graphs
