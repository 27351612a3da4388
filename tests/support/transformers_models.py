"""Tiny random models from `transformers`, each with a batch that gives it a loss."""

import pytest
import torch

from .helpers import normal

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(3, 50, (2, 20), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
SPECIAL = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SPECIAL | {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
WHISPER = SPECIAL | {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 40))
}

# The class, its configuration and a batch.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, TEXT),
    "gpt2": ("GPT2LMHeadModel", SPECIAL | {"n_embd": 48, "n_layer": 1, "n_head": 2}, TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        SPECIAL
        | {"d_model": 48, "d_kv": 8, "d_ff": 40, "num_layers": 1, "decoder_start_token_id": 0},
        TEXT,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER
        | {
            "d_model": 48,
            "num_mel_bins": 8,
            "max_source_positions": 6,
            "decoder_start_token_id": 1,
        },
        {"input_features": normal(2, 8, 12), "labels": TOKENS},
    ),
    "vit": (
        "ViTForImageClassification",
        {
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 8,
            "patch_size": 4,
        },
        {"pixel_values": normal(2, 3, 8, 8), "labels": torch.tensor([0, 1])},
    ),
    "mamba": (
        "MambaForCausalLM",
        SPECIAL | {"hidden_size": 24, "state_size": 4, "num_hidden_layers": 1},
        TEXT,
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}, TEXT),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
        TEXT,
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 12},
        TEXT,
    ),
}
MIXTURES = ("mixtral", "qwen3-moe", "gpt-oss")
EXPERT_FORMS = ("eager", "batched_mm", "grouped_mm")


def tiny(name, experts=None, **options):
    class_name, configuration, batch = MODELS[name]
    cls = getattr(transformers, class_name)
    options |= {"experts_implementation": experts} if experts else {}
    torch.manual_seed(0)
    return cls(cls.config_class(**configuration | options)), batch
