import json
import os
import sys

import numpy as np
import pytest
import torch

import qfast
from tests.support.helpers import ROOT, normal

from .test_save import assert_same_state, mlp, safetensors

E4M3 = torch.float8_e4m3fn
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]


def write_json(path, document):
    path.write_text(json.dumps(document), "utf-8")


def checkpoint(folder, tensors, scheme=None):
    safetensors.save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", {"torch_dtype": "bfloat16", "quantization_config": scheme})
    return folder


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0)).byte()


def shard(folder):
    """Every other tensor, so that a weight's codes and scales part."""
    tensors = sorted(safetensors.load_file(folder / "model.safetensors").items())
    for i, name in enumerate(SHARDS):
        safetensors.save_file(dict(tensors[i::2]), folder / name)
    places = {name: SHARDS[i % 2] for i, (name, _) in enumerate(tensors)}
    write_json(folder / INDEX, {"weight_map": places})
    (folder / "model.safetensors").unlink()


@pytest.fixture(params=["qfast", "compressed-tensors"])
def saved(request, tmp_path):
    folder = tmp_path / "model"
    qfast.save_model(mlp(torch.bfloat16), qfast.Policy(weight="mxfp4"), folder, request.param)
    return folder


def test_shards(saved):
    whole = qfast.load_weights(saved)
    shard(saved)
    assert_same_state(qfast.load_weights(saved), whole)
    (saved / SHARDS[1]).rename(saved / "away")
    with pytest.raises(FileNotFoundError, match=f"{SHARDS[1]}, which {INDEX} names, is missing"):
        qfast.load_weights(saved)
    safetensors.save_file({}, saved / SHARDS[1])
    with pytest.raises(ValueError, match=f"{SHARDS[1]} lacks 0.weight"):
        qfast.load_weights(saved)


@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_truncated_file_is_named(saved, size):
    path = saved / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        qfast.load_weights(saved)


def test_missing_parts_are_named(saved):
    tensors = safetensors.load_file(saved / "model.safetensors")
    kept = {
        name: x.clone() for name, x in tensors.items() if not ("2." in name and "scale" in name)
    }
    safetensors.save_file(kept, saved / "model.safetensors")
    with pytest.raises(ValueError, match=r"2\.weight.scales? is missing"):
        qfast.load_weights(saved)
    for name in ("qfast.json", "config.json"):
        (saved / name).unlink(missing_ok=True)
    with pytest.raises(ValueError, match=r"no config\.json has a scheme for 0\.weight"):
        qfast.load_weights(saved)


def test_a_newer_version_is_refused(saved):
    write_json(
        saved / "qfast.json", json.loads((saved / "qfast.json").read_bytes()) | {"version": 2}
    )
    with pytest.raises(ValueError, match=r"qfast\.json: it has version 2"):
        qfast.load_weights(saved)


def test_the_tensors_do_not_change_with_the_file(tmp_path):
    path = checkpoint(tmp_path, {"w": torch.ones(4)}) / "model.safetensors"
    weights = qfast.load_weights(path)
    with path.open("rb+") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert weights["w"].tolist() == [1] * 4


def test_nothing_outside_the_folder_is_read(tmp_path):
    folder, outside = tmp_path / "model", checkpoint(tmp_path, {"w": X}) / "model.safetensors"
    folder.mkdir()
    for name in ("../model.safetensors", str(outside), "a\\..\\..\\b"):
        write_json(folder / INDEX, {"weight_map": {"w": name}})
        with pytest.raises(ValueError, match="is outside"):
            qfast.load_weights(folder)
    (folder / INDEX).unlink()
    (folder / "model.safetensors").symlink_to(outside)
    with pytest.raises(ValueError, match="outside the folder"):
        qfast.load_weights(folder)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab", "models--c--d/blobs"])
def test_a_snapshot_in_the_hubs_cache_may_link_to_its_blobs(store, tmp_path):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/0123", tmp_path / store
    for folder in (snapshot, blobs):
        folder.mkdir(parents=True)
    safetensors.save_file({"w": X}, blobs / "4567")
    (snapshot / "model.safetensors").symlink_to(f"../../../{store}/4567")
    if "c--d" in store:
        with pytest.raises(ValueError, match="outside the folder"):
            qfast.load_weights(snapshot)
    else:
        assert_same_state(qfast.load_weights(snapshot), {"w": X})


def test_a_count_is_not_taken_for_codes(tmp_path):
    tensors = {"num_blocks": torch.tensor(3)}
    assert_same_state(qfast.load_weights(checkpoint(tmp_path, tensors)), tensors)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({"w": X}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a pickle"):
        qfast.load_weights(tmp_path)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="the `safetensors` extra"):
        qfast.load_weights(ROOT / "tests/stored/model-qfast-1")


def compressed(name="pack-quantized", weights=None, **more):
    groups = {"g": {"targets": ["Linear"], "weights": weights or {"num_bits": 4}}}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": groups} | more


X = normal(4, 32)
UNKNOWN = {
    "unknown quant_method 'awq'": {"quant_method": "awq"},
    "unknown quant_algo 'W4A8_AWQ'": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "unknown format 'marlin-24'": compressed("marlin-24"),
    "unknown type 'codebook'": compressed(weights={"type": "codebook"}),
    "transform_config": compressed(transform_config={"config_groups": {"R1": {}}}),
    "sparsity format 'sparse-bitmask'": compressed(sparsity_config={"format": "sparse-bitmask"}),
    "quantization_status is 'frozen'": compressed(quantization_status="frozen"),
    "config.json: unknown quantization_status 'done'": compressed(quantization_status="done"),
    "does not explain fc.weight, which is float8_e4m3fn": compressed(),
    "fc.weight_scale_inv is missing": {"quant_method": "fp8"},
}


@pytest.mark.parametrize("message", UNKNOWN)
def test_an_unknown_scheme_is_named(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        qfast.load_weights(checkpoint(tmp_path, {"fc.weight": X.to(E4M3)}, UNKNOWN[message]))


def test_columns_that_were_reordered_by_activations(tmp_path):
    tensors = {
        "weight_packed": torch.tensor([[0x76543210]], dtype=torch.int32),
        "weight_shape": torch.tensor([1, 8]),
        "weight_scale": torch.tensor([[1.0, 10.0]]),
        "weight_g_idx": torch.tensor([1, 0] * 4, dtype=torch.int32),
    }
    folder = checkpoint(tmp_path, tensors, compressed(weights={"num_bits": 4, "group_size": 4}))
    assert qfast.load_weights(folder)["weight"].tolist() == [[-80, -7, -60, -5, -40, -3, -20, -1]]
    del tensors["weight_g_idx"]
    scheme = compressed(weights={"num_bits": 4, "group_size": 4, "actorder": "group"})
    with pytest.raises(ValueError, match="weight_g_idx is missing"):
        qfast.load_weights(checkpoint(tmp_path, tensors, scheme))


@pytest.mark.slow
def test_gpt_oss_as_transformers_reads_it(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = random_bytes(2, 5, 3, 16), random_bytes(2, 5, 3, low=110, high=130)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales, "norm": X}
    expected = {"experts.down_proj": mxfp4.convert_moe_packed_tensors(blocks, scales), "norm": X}
    folder = checkpoint(tmp_path, tensors, {"quant_method": "mxfp4"})
    assert_same_state(qfast.load_weights(folder), expected)


def test_deepseek_with_blocks_that_are_cut_short(tmp_path):
    q, scales = normal(130, 300).to(E4M3), normal(2, 3).abs()
    tensors = {"fc.weight": q, "fc.weight_scale_inv": scales}
    folder = checkpoint(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    expected = q.float() * torch.kron(scales, torch.ones(128, 128))[:130, :300]
    assert_same_state(qfast.load_weights(folder), {"fc.weight": expected.bfloat16()})


def test_modelopt_nvfp4(tmp_path):
    data, scales, t = random_bytes(3, 16), normal(3, 2).abs().to(E4M3), torch.tensor(0.0123)
    tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": t, "input_scale": t + 1}
    checkpoint(tmp_path, {f"fc.{name}": x for name, x in tensors.items()})
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    q = torch.cat([table, -table])[torch.stack([data % 16, data // 16], -1).long()].view(3, 2, 16)
    expected = (q * (scales.float() * t)[..., None]).view(3, 32).bfloat16()
    assert_same_state(qfast.load_weights(tmp_path), {"fc.weight": expected})


@pytest.mark.parametrize("per_shard", [0, 3])
def test_gguf_as_its_package_writes_it(per_shard, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=per_shard)
    expected = {"half": X.half(), "ids": torch.arange(3, dtype=torch.int32)}
    for name, x in expected.items():
        writer.add_tensor(name, x.numpy())
    for name in ("Q4_0", "MXFP4", "BF16"):
        kind = gguf.GGMLQuantizationType[name]
        data = gguf.quants.quantize(X.numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        expected[name] = torch.from_numpy(np.array(gguf.quants.dequantize(data, kind)))
        assert (expected[name] - X).norm() < 0.2 * X.norm()
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    files = sorted(tmp_path.iterdir())
    for path in (tmp_path, files[0]):
        assert_same_state(qfast.load_weights(path), expected)
    data = files[-1].read_bytes()
    for size in (0, 30, 100, len(data) - 40):
        files[-1].write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"{files[-1].name} is truncated"):
            qfast.load_weights(tmp_path)
    if per_shard:
        files[-1].unlink()
        with pytest.raises(FileNotFoundError, match=f"{files[-1].name} is missing"):
            qfast.load_weights(tmp_path)
