"""The oracle is transformers with compressed-tensors, which shares no code with qfast."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import qfast
from qfast import Accumulator, Cast, Policy, Scaled, Static
from tests.support.helpers import normal
from tests.support.transformers_models import TOKENS, tiny, transformers

from .test_save import after_rounding, assert_same_state, mlp, safetensors

pytest.importorskip("compressed_tensors")
pytest.importorskip("accelerate")


def scaled(element, block, rule, scale="bfloat16"):
    return Scaled(element, block, scale=scale, rule=rule)


FORMATS = [
    "nvfp4",
    "mxfp4",
    scaled("int4", 32, "symmetric"),
    scaled("uint4", 16, "minmax"),
    scaled("e4m3", "channel", "absmax"),
    "nvfp4_4over6",
    "mxfp6_e2m3",
    "mxfp8",
    "mxint8",
    scaled("int4", "channel", "minmax"),
    scaled("int3", 32, "minmax"),
    scaled("uint5", "tensor", "minmax"),
    scaled("int8", "tensor", "symmetric"),
    scaled("e4m3", "tensor", "absmax"),
    scaled("e4m3", (16, 32), "absmax"),
    scaled("e4m3", 32, "absmax"),
    scaled("int4", (24, 16), "minmax"),
    "e4m3",
    Cast("uint8", scale=2**-10, zero_point=100),
    Cast("int4", scale=torch.tensor([2**-7, 2**-6]), block=32),
]


def llama(layers=1, **options):
    model, _ = tiny(
        "llama", hidden_size=64, intermediate_size=64, num_hidden_layers=layers, **options
    )
    return model.bfloat16().eval()


def reloaded(model, folder, dequantize=False, batch=None):
    options = {}
    if dequantize:
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    with warnings.catch_warnings(action="ignore"):
        loaded, info = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    loaded(**batch or {"input_ids": TOKENS})  # the first call decompresses the weights
    return loaded


def assert_loads(model, policies, folder, dequantize=False):
    expected, loaded = after_rounding(model, policies, TOKENS), reloaded(model, folder, dequantize)
    assert_same_state({name: loaded.state_dict()[name] for name in expected}, expected)
    assert_same_state(qfast.load_weights(folder), expected)
    return loaded


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mix_of_every_scheme_with_a_tied_head(tmp_path):
    model = llama(3, tie_word_embeddings=True)
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    policies = {name: Policy(weight=fmt) for name, fmt in zip(names, FORMATS, strict=False)}
    qfast.save_model(model, policies, tmp_path)
    loaded = assert_loads(model, policies, tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    stored = safetensors.load_file(tmp_path / "model.safetensors")
    assert sum(name.endswith("weight_scale") for name in stored) == len(FORMATS)
    assert "lm_head.weight" not in stored
    with pytest.raises(ValueError, match="loaded quantized"):
        qfast.save_model(loaded, {"*": None}, tmp_path / "again", "qfast")
    model.model.rotary_emb = loaded.model.rotary_emb  # bfloat16() has rounded its frequencies
    with qfast.simulate(model, policies):
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", FORMATS[:5], ids=str)
def test_one_scheme_with_its_head_loads_either_way(fmt, tmp_path):
    model, policy = llama(), Policy(weight=fmt)
    qfast.save_model(model, policy, tmp_path)
    for dequantize in (False, True):
        assert_loads(model, policy, tmp_path, dequantize)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fmt",
    [scaled("uint4", 32, "minmax", "float16"), scaled("e4m3", "channel", "absmax", "float32")],
    ids=str,
)
def test_scales_that_bfloat16_does_not_hold(fmt, tmp_path):
    model, policy = llama(), Policy(weight=fmt)
    with pytest.raises(ValueError, match="Give the format scale='bfloat16'"):
        qfast.save_model(model, {"*": policy, "*.mlp": Policy(weight="mxfp4")}, tmp_path)
    with pytest.warns(UserWarning, match="dequantize=True"):
        qfast.save_model(model, policy, tmp_path)
    assert_loads(model, policy, tmp_path, dequantize=True)
    with pytest.raises(AssertionError, match="expected"):  # so the warning is needed
        assert_loads(model, policy, tmp_path)


@pytest.mark.slow
def test_nvfp4_is_exact_whatever_the_amax(tmp_path):
    """With these, dividing by the nearest global scale moves values that lie at ties."""
    model, policy = llama(), {"*.mlp": Policy(weight="nvfp4"), "*.up_proj": Policy(weight="nvfp4")}
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data[0, 0], mlp.down_proj.weight.data[0, 0] = 203 / 2048, 245 / 2048
    with pytest.warns(UserWarning, match=r"^model\.layers\.0\.mlp\.up_proj: saved rounded but"):
        qfast.save_model(model, policy, tmp_path)
    assert_loads(model, policy, tmp_path)
    whole = safetensors.load_file(tmp_path / "model.safetensors")
    t = qfast.pack(mlp.down_proj.weight, "nvfp4").tensor_scale
    assert whole["model.layers.0.mlp.down_proj.weight_global_scale"] != 1 / t


@pytest.mark.slow
def test_inputs_are_rounded_with_the_calibrated_scales(tmp_path):
    model, fp8 = llama(), scaled("e4m3", "channel", "absmax")
    policies = {
        "*.q_proj": Policy(Cast("nvfp4", tensor_scale=Static()), "nvfp4"),
        "*.k_proj": Policy(Cast("e4m3", scale=Static()), fp8),
        "*.v_proj": Policy(fp8, fp8),
        "*.o_proj": Policy(Scaled("e2m1", 32, rule="even"), "mxfp4"),
        "*.up_proj": Policy(Cast("int4", scale=Static(), zero_point=-2)),
        "*.down_proj": Policy(scaled("int4", 32, "minmax"), scaled("int8", 32, "symmetric")),
    }
    with qfast.simulate(model, policies) as sim:
        sim.calibrate([TOKENS])
        qfast.save_model(model, policies, tmp_path)
        loaded, state = reloaded(model, tmp_path), sim.state_dict()
        attention = loaded.model.layers[0].self_attn
        scale = state["model.layers.0.self_attn.k_proj/weight/input/e4m3/scale"]
        assert attention.k_proj.input_scale == scale.bfloat16()
        scale = state["model.layers.0.self_attn.q_proj/weight/input/nvfp4/scale"]
        assert attention.q_proj.input_global_scale == (1 / scale).float()
        # The library rounds each step to bfloat16, so its inputs are only close to qfast's.
        x = normal(64, 64).bfloat16()
        for name, layer in model.named_modules():
            if name.endswith("_proj") and "gate" not in name:
                theirs = loaded.get_submodule(name)
                ours, unrounded = layer(x), nn.functional.linear(x, theirs.weight)
                assert (theirs(x) - ours).norm() < 0.8 * (unrounded - ours).norm(), name
    assert sorted(qfast.load_weights(tmp_path)) == sorted(model.state_dict())


def test_inputs_whose_rule_the_layout_does_not_record(tmp_path):
    with pytest.warns(UserWarning, match="inputs in mxfp4 .* the rule 'even'"):
        qfast.save_model(mlp(torch.bfloat16), Policy("mxfp4", "mxfp4"), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes_come_back_exactly_from_load_weights(dtype, tmp_path):
    model = mlp(dtype)
    policies = {
        "0": Policy(weight="nvfp4"),
        "2": Policy(weight=scaled("uint4", 16, "minmax", "float16")),
    }
    with pytest.warns(UserWarning, match="decodes nvfp4-pack-quantized to bfloat16"):
        qfast.save_model(model, policies, tmp_path)
    expected = after_rounding(model, policies, normal(1, 64, dtype=dtype))
    assert_same_state(qfast.load_weights(tmp_path), expected)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(weight="posit8"), "no scheme for posit8"),
        (Policy(weight="mxfp6_e3m2"), "no scheme for mxfp6_e3m2"),
        (Policy(weight=Scaled("e2m1", 16)), "no scheme for"),
        (Policy(weight=Scaled("e2m1", (16, 16), scale="e4m3", rule="two_level")), "is not NVFP4"),
        (Policy(weight=scaled("int4", 24, "symmetric")), "groups of 24 do not divide"),
        (Policy(weight=Cast("int4", scale=torch.arange(1.0, 65))), "each input feature"),
        (Policy(weight="mxfp4", output="e4m3", key="e4m3"), "would drop output, key"),
        (Policy(weight="mxfp4", grad_output="e5m2"), "would drop grad_output"),
        (Policy(weight="mxfp4", accumulator=Accumulator("float16")), "would drop accumulator"),
        (Policy("e4m3", rotation=32), "would drop rotation"),
        (Policy("e4m3", ops=("linear", "attention")), "ops has 'attention'"),
        (Policy("nvfp4", "nvfp4"), "needs a fixed tensor scale"),
        (Policy("e5m2", "mxfp4"), "no scheme for inputs in e5m2"),
        (Policy(Cast("e4m3", "stochastic"), "mxfp4"), "nearest even"),
        (Policy(Cast("e4m3", scale=torch.ones(64)), "mxfp4"), "one number"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused_before_anything_is_written(
    policy, message, tmp_path
):
    with pytest.raises(ValueError, match=rf"cannot hold 0 \(Linear\): .*{message}"):
        qfast.save_model(mlp(torch.bfloat16), {"0": policy}, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "layer", [nn.Conv1d(32, 4, 1), nn.MultiheadAttention(32, 2), qfast.nn.Quantizer("e4m3")]
)
def test_only_linear_layers_are_held(layer, tmp_path):
    with pytest.raises(ValueError, match=rf"cannot hold 1 \({type(layer).__name__}\)"):
        qfast.save_model(nn.Sequential(nn.Linear(32, 32), layer), Policy("e4m3"), tmp_path)


def test_a_layer_that_a_reader_would_get_wrong_is_refused(tmp_path):
    model, policy = mlp(torch.bfloat16), Policy(weight="mxint8")
    model[2].float()
    with pytest.raises(ValueError, match=r"hold 2 \(Linear\): it is float32, .* model's bfloat16"):
        qfast.save_model(model, policy, tmp_path)
    model.bfloat16()[0].register_buffer("input_scale", torch.ones(1))
    with pytest.raises(ValueError, match=r"hold 0 \(Linear\): .* its own input_scale"):
        qfast.save_model(model, policy, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_head_that_would_be_tied_again_is_refused(tmp_path):
    model = llama(tie_word_embeddings=True)
    with pytest.raises(ValueError, match="share a weight"):
        qfast.save_model(model, Policy(weight="mxfp4"), tmp_path)
    model.lm_head.weight = copy.deepcopy(model.lm_head.weight)
    with pytest.raises(ValueError, match="tie_word_embeddings = False"):
        qfast.save_model(model, Policy(weight="mxfp4"), tmp_path)
    model.config.tie_word_embeddings = False
    model.config.save_pretrained(tmp_path)  # its own configuration may be there already
    qfast.save_model(model, Policy(weight="mxfp4"), tmp_path)
    assert_loads(model, Policy(weight="mxfp4"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "W4A16_ASYM", "FP8_BLOCK", "W8A8"])
def test_load_weights_reads_what_the_library_writes(preset, tmp_path):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 4)).bfloat16()
    config = quantization.QuantizationConfig(config_groups={preset: ["re:0"]})
    quantization.apply_quantization_config(model, config)
    layer, arguments = model[0], config.config_groups[preset].weights
    layer.weight.data = normal(256, 256).bfloat16()
    rows, columns = layer.weight_scale.shape
    blocks = layer.weight.data.view(rows, 256 // rows, columns, -1)
    whole = getattr(layer, "weight_global_scale", torch.ones(1)).data.fill_(300)
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(*ends, arguments, whole if "NV" in preset else None)
    layer.weight_scale.data, layer.weight_zero_point.data = scale.bfloat16(), zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16"}), "utf-8")
    compressor.update_config(str(tmp_path))
    compressor.decompress_model(model)
    expected = {
        name: model.state_dict()[name] for name in ("0.weight", "0.bias", "1.weight", "1.bias")
    }
    assert (expected["0.weight"] - normal(256, 256)).norm() < 0.2 * 256
    assert_same_state(qfast.load_weights(tmp_path), expected)
