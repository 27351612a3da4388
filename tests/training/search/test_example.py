"""examples/compress.py, on a tiny random model."""

import compress
import pytest
import torch

import qfast

from ...support.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(tmp_path):
    for name in compress.NEEDS:
        pytest.importorskip(name)
    import transformers

    tokenizer, sizes = transformers.ByT5Tokenizer(), {"hidden_size": 32, "intermediate_size": 64}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    config.tie_word_embeddings, config.initializer_range = True, 0.3
    torch.manual_seed(0)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "model")
    options = ["--tokens", "64", "--calibration", "128", "--bits", "5", "--output", str(tmp_path)]
    return [str(tmp_path / "model"), str(ROOT / "LICENSE"), *options]


def test_it_searches_rounds_saves_reloads_and_plots(arguments, tmp_path):
    exact, (low, mixed, high) = compress.main(arguments)
    assert (low.bits, high.bits) == (4.25, 6.25)
    assert 4.5 < mixed.bits <= 5
    assert len({exact, *low[2:], *mixed[2:], *high[2:]}) == 7
    assert (tmp_path / "perplexity.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "5-bits" / "tokenizer_config.json").exists()


def test_a_weight_that_loads_otherwise_stops_it(arguments, monkeypatch):
    def save_and_change(model, *args, save=qfast.save_model, **kwargs):
        save(model, *args, **kwargs)
        model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1

    monkeypatch.setattr(qfast, "save_model", save_and_change)
    with pytest.raises(SystemExit, match=r"another model\.layers\.0\.mlp\.up_proj\.weight"):
        compress.main(arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--bits", "4"], r"can meet is 4\.25"), (["--tokens", "9999"], "longer")],
)
def test_bad_input_is_named(arguments, options, cause):
    with pytest.raises(SystemExit, match=cause):
        compress.main([*arguments, *options])
