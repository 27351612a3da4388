"""Each example, shortened."""

import copy
import gzip
import os
import pickle

import compare_recipes
import images
import numpy as np
import perplexity
import pytest
import sum_error
import torch
import train_fp8

import qfast

from .support.helpers import ROOT, assert_same_bits

MODEL = "distilbert/distilgpt2"
pytestmark = pytest.mark.xdist_group("examples")


@pytest.fixture(autouse=True)
def _keep_the_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_fp8_learns_the_digits(tmp_path, capsys):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    runs = train_fp8.main(["--steps", "100", "--plot", str(tmp_path / "plot.png")])
    assert runs["fp8"].accuracy > 90
    assert runs["fp8"].losses != runs["float32"].losses
    assert "e5m2 (in use)" in capsys.readouterr().out
    assert (tmp_path / "plot.png").exists()


@pytest.mark.slow
def test_fp8_learns_fashion_mnist():
    if not images.DEBIAN_FOLDER.exists() and not os.environ.get("CI"):
        pytest.skip("needs the package dataset-fashion-mnist")
    assert train_fp8.main(["--data", "fashion-mnist", "--steps", "60"])["fp8"].accuracy > 65


@pytest.mark.slow
def test_each_recipe_learns_but_nearest_fixed_point(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    results = compare_recipes.main(["--steps", "60", "--seeds", "1", "--output", str(tmp_path)])
    accuracies = {name: run.accuracy for name, (run,) in results.items()}
    assert accuracies.pop("fixed16-nearest") < 30
    assert accuracies.pop("wage") > 40
    assert min(accuracies.values()) > 70, accuracies
    assert len({run.losses[-1] for (run,) in results.values()}) == len(results)
    assert (tmp_path / "recipes.md").read_text("utf-8").count("%") == len(results)
    assert (tmp_path / "recipes.png").exists()


def test_long_sums_need_chunks_or_chance(tmp_path):
    pytest.importorskip("matplotlib")
    longest = sum_error.main(["--trials", "4", "--output", str(tmp_path / "plot.png")])[1 << 16]
    assert longest["float16"] > 0.5 > 0.1 > longest["float16, stochastic"]
    assert longest["float16, chunks of 64"] < 0.1 < longest["H100 FP8"] * 10


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.parametrize("kind", ["idx", "idx.gz", "cifar", "cifar.bin"])
def test_a_folder_of_data(tmp_path, kind):
    pixels, labels = (
        np.random.default_rng(0).integers(0, 256, (4, 3072), np.uint8),
        np.uint8([3, 1, 4, 1]),
    )
    if kind.startswith("idx"):
        pack = gzip.compress if kind.endswith("gz") else bytes
        for split in ("train", "t10k"):
            (tmp_path / f"{split}-images-idx3-ubyte{kind[3:]}").write_bytes(
                pack(idx(pixels[:, :64].reshape(4, 8, 8)))
            )
            (tmp_path / f"{split}-labels-idx1-ubyte{kind[3:]}").write_bytes(pack(idx(labels)))
    else:
        content = pickle.dumps({"data": pixels, "labels": labels.tolist()}, protocol=2)
        content = np.column_stack([labels, pixels]).tobytes() if kind.endswith("bin") else content
        for name in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"):
            (tmp_path / f"{name}{kind[5:]}").write_bytes(content)
    data = images.load(str(tmp_path))
    assert data.test_labels.tolist() == [3, 1, 4, 1]
    assert data.test_images.shape[1:] == ((1, 8, 8) if kind.startswith("idx") else (3, 32, 32))
    assert np.array_equal(
        data.test_images[0, 0, 0].argsort(stable=True),
        pixels[0, : data.test_images.shape[-1]].argsort(stable=True),
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", b"", "has neither"),
        ("train-images-idx3-ubyte", b"<html>", "not an IDX file"),
        ("data_batch_1", pickle.dumps(print), "refers to builtins.print"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        images.load(str(tmp_path))


@pytest.fixture(scope="module")
def language_model():
    transformers = pytest.importorskip("transformers")
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    except OSError as error:
        pytest.skip(f"{MODEL} could not be downloaded: {error}")


@pytest.mark.slow
def test_perplexity_rises_as_bits_fall(language_model):
    results = perplexity.main([str(ROOT / "LICENSE"), "--tokens", "96"])
    plain = results.pop(("float32", ""))
    assert len({plain, *results.values()}) == 10
    assert results["mxfp8", "weights"] < 1.2 * plain < results["mxfp4", "+ attention"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*attention")
def test_a_recipe_that_reaches_nothing_gets_no_figure(language_model, tmp_path, capsys):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.BloomConfig(
        vocab_size=len(tokenizer), hidden_size=16, n_layer=1, n_head=2
    )
    for part in (tokenizer, transformers.BloomForCausalLM(config)):  # its attention is written out
        part.save_pretrained(tmp_path)
    options = ["--recipes", "--model", str(tmp_path), "--tokens", "32", "--calibration", "16"]
    results = {name for name, _ in perplexity.main([str(ROOT / "LICENSE"), *options])}
    assert set(perplexity.recipes()) - results == {"FP8 KV cache", "4-bit KV cache"}
    assert capsys.readouterr().out.count("not simulated") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fmt", "element"), [("mxfp8", "float8_e4m3fn"), ("mxfp4", "float4_e2m1fn_x2")]
)
@torch.no_grad()
def test_weights_only_mx_equals_torchao_by_hand(language_model, fmt, element):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").MXTensor
    by_hand, once = copy.deepcopy(language_model), copy.deepcopy(language_model)
    tokens = torch.arange(1000, 1020)[None]
    for layer in by_hand.modules():
        if type(layer).__name__ == "Conv1D":
            rows = mx.to_mx(layer.weight.T.contiguous(), getattr(torch, element), 32)
            layer.weight.copy_(rows.dequantize(torch.float32).T)
    policies = perplexity.except_head(language_model, qfast.Policy(weight=fmt))
    with qfast.simulate(language_model, policies) as simulation:
        assert_same_bits(language_model(tokens).logits, by_hand(tokens).logits)
    assert len({entry.module for entry in simulation.coverage().covered}) == 24
    assert len(qfast.round_weights(once, policies, tokens)) == 24
    assert all(map(torch.equal, once.parameters(), by_hand.parameters()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait\r".encode(encoding))
    assert perplexity.read_text(tmp_path / "text") == "café\nau lait\n"
    (tmp_path / "text").write_bytes("café!".encode("cp1252"))
    with pytest.raises(SystemExit, match="not UTF-8, at byte 3"):
        perplexity.read_text(tmp_path / "text")
