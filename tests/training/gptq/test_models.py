"""Whole models: each weight gets the inputs that an ordinary call gives it, a block at a time."""

import copy
import weakref
from collections import Counter, defaultdict

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Policy, Scaled
from qfast._training.gptq import stages

from . import by_hand
from .cases import CASTS, same_bits

CAST = Cast(Scaled("e2m1", 8))
POLICY = Policy(weight=CAST)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, batches, policies=POLICY, kinds=("Linear",)):
    """Compares each layer with the plain algorithm, on the inputs that hooks saw."""
    original, inputs = copy.deepcopy(model).eval(), defaultdict(list)
    layers = {name: m for name, m in original.named_modules() if type(m).__name__ in kinds}
    for layer in layers.values():
        layer.register_forward_pre_hook(
            lambda layer, args: inputs[layer.weight].append(args[0].flatten(0, -2).clone())
        )
    with torch.no_grad():
        for batch in batches:
            original(**batch) if isinstance(batch, dict) else original(batch)
    packed = qfast.gptq(model, policies, iter(batches))
    for name, p in model.named_parameters():
        old, layer = original.get_parameter(name), layers.get(name.rpartition(".")[0])
        assert same_bits(p, packed[name].unpack() if name in packed else old), name
        if name in packed and layer is not None:
            turn = torch.t if type(layer).__name__ == "Conv1D" else torch.clone
            x = torch.cat(inputs[old]) if inputs[old] else old[:0]
            assert same_bits(p, turn(by_hand.gptq(turn(old), x, CAST))), name
    return packed


class Net(nn.Module):
    def __init__(self, run, depth=5):
        super().__init__()
        self.first, self.run = nn.Linear(12, 12), run
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Dropout()) for _ in range(depth)
        )
        self.last = nn.Linear(12, 12)
        self.double()

    def forward(self, x):
        return self.last(self.run(self.blocks, self.first(x)))


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def in_place(blocks, x):
    for block in blocks:
        x = block(x).mul_(2).add_(1)
    return x


def residual(blocks, x):
    for block in blocks:
        x = x + block(x)
    return x


def hidden_skip(blocks, x):
    """NaN does not show this dependence."""
    first = blocks[0](x)
    return chain(blocks[3:], chain(blocks[1:3], first) + (first > 0))


def twice(blocks, x):
    return chain(blocks, chain(blocks, x))


def twice_for_some(blocks, x):
    return twice(blocks, x) if len(x) == 9 else chain(blocks, x)


def weight_outside_for_some(blocks, x):
    x = chain(blocks, x)
    return blocks[0][0](x) if len(x) == 9 else x


def shorter_for_some(blocks, x):
    return chain(blocks[::2] if len(x) == 8 else blocks, x)


def batches():
    return [torch.randn(n, 12, dtype=torch.float64) + 1 for n in (8, 9, 10)]


@pytest.mark.parametrize(
    "run",
    [
        chain,
        in_place,
        residual,
        hidden_skip,
        twice,
        twice_for_some,
        weight_outside_for_some,
        shorter_for_some,
    ],
)
def test_any_wiring_of_blocks(run):
    model = Net(run)
    assert len(check(model, batches())) == 7
    assert all(module.training for module in model.modules())


def test_a_tied_weight_is_rounded_once_for_all_its_inputs():
    model = Net(chain)
    model.blocks[3][0].weight = model.blocks[1][0].weight
    assert "blocks.3.0.weight" not in check(model, batches())
    assert model.blocks[3][0].weight is model.blocks[1][0].weight


def test_a_chain_costs_one_pass_and_one_blocks_statistics(monkeypatch):
    model, runs, alive, most = Net(chain), Counter(), weakref.WeakSet(), []

    class Counted(stages.Statistics):
        def __init__(self, *args):
            super().__init__(*args)
            alive.add(self)
            most.append(len(alive))

    monkeypatch.setattr(stages, "Statistics", Counted)
    for block in model.blocks:
        block[1].register_forward_hook(lambda module, *_: runs.update([module]))
    qfast.gptq(model, POLICY, batches())
    assert list(runs.values()) == [3 + 2] * 5  # and twice for the first batch, to learn the model
    assert most == [1] * 7


@pytest.mark.parametrize("run", [chain, twice])
@pytest.mark.parametrize("head", [None, POLICY])
def test_a_heads_outputs_are_not_kept(run, head, monkeypatch):
    model, widths, keep = Net(run), set(), stages._copy
    model.last = nn.Linear(12, 100).double()
    monkeypatch.setattr(stages, "_copy", lambda x: widths.add(x.shape[-1]) or keep(x))
    check(model, batches(), {"*": POLICY, "last": head})
    assert widths == {12}


@pytest.mark.parametrize("name", ["minmax", "4over6"])
def test_the_packed_weights_are_saved_unchanged(name, tmp_path):
    pytest.importorskip("safetensors")
    model, policy = Net(chain, 1).float(), Policy(weight=CASTS[name])
    packed = qfast.gptq(model, policy, [x.float() for x in batches()])
    qfast.save_model(model, policy, tmp_path, "qfast", packed=packed)
    loaded = qfast.load_weights(tmp_path)
    assert all(same_bits(loaded[key], p.unpack()) for key, p in packed.items())
    # Which finding the scales again would not give.
    assert not all(same_bits(CASTS[name](p.unpack()), p.unpack()) for p in packed.values())


def test_only_weight_casts_count():
    policy = Policy("int4", CAST, output="e2m1", accumulator=qfast.Accumulator("float16"))
    check(Net(chain, 2), batches(), {"*": policy, "last": None})


def test_an_expert_module_with_no_token_is_rounded_plainly():
    model = Net(lambda experts, x: experts[0](x) + experts[2](x), 3)
    with pytest.warns(UserWarning, match=r"no input but zeros .*: blocks\.1\.0\.weight\. More"):
        assert len(check(model, batches())) == 5


def test_attention_and_recurrent_layers_gain():
    x = torch.randn(64, 4, 16).cumsum(-1)
    policy = Policy(weight=CAST, ops=("linear", "recurrent"))
    for model in (nn.TransformerEncoderLayer(16, 2, 16).eval(), nn.GRU(16, 16)):
        plain, better = copy.deepcopy(model), copy.deepcopy(model)
        names = qfast.round_weights(plain, policy, x[:8])
        assert list(qfast.gptq(better, policy, x.split(16))) == names
        assert (better(x)[0] - model(x)[0]).norm() < (plain(x)[0] - model(x)[0]).norm()


def language_model(kind, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "vocab_size": 32}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model, [{"input_ids": torch.randint(32, (2, 12))} for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "count"), [("llama", {"intermediate_size": 24}, 21), ("gpt2", {}, 12)]
)
def test_language_models(kind, options, count, monkeypatch):
    model, inputs = language_model(kind, tie_word_embeddings=True, **options)
    with pytest.raises(ValueError, match="share a weight"):
        qfast.gptq(model, POLICY, inputs)
    monkeypatch.delattr(stages.Stages, "slowly")
    policies = {"*": POLICY, "lm_head": None}
    assert len(check(model.double(), inputs, policies, ("Linear", "Conv1D"))) == count


@pytest.mark.slow
def test_each_implementation_of_experts_gives_the_same():
    options = {"intermediate_size": 16, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model, inputs = language_model("mixtral", num_local_experts=4, **options)
    policies, results = {"*": Policy(weight="nvfp4"), "*.gate": None, "lm_head": None}, []
    for name in ("eager", "batched_mm", "grouped_mm"):
        each = copy.deepcopy(model)
        each.set_experts_implementation(name)
        results.append(qfast.gptq(each, policies, inputs)["model.layers.0.mlp.experts.down_proj"])
    assert results[0].tensor_scale.shape == (4, 1, 1)
    assert all(same_bits(each.unpack(), results[0].unpack()) for each in results)
