"""Images and labels for the examples. Nothing is downloaded."""

import gzip
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Where Debian's and Ubuntu's package dataset-fashion-mnist puts it.
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

HELP = "'digits', 'fashion-mnist' (Debian's package), or a folder of Fashion-MNIST or CIFAR-10"


class Data(NamedTuple):
    """Images are (count, channels, side, side), with zero mean and unit variance."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load(source: str) -> Data:
    folder = DEBIAN_FOLDER if source == "fashion-mnist" else Path(source).expanduser()
    try:
        if source == "digits":
            parts = _digits()
        elif found := sorted(folder.glob("train-images?idx3-ubyte*")):
            parts = _idx_files(found[0].parent)
        elif found := [*folder.glob("data_batch_1*"), *folder.glob("cifar-10*/data_batch_1*")]:
            parts = _cifar_files(found[0].parent, found[0].suffix)
        else:
            raise SystemExit(
                f"{folder} has neither train-images-idx3-ubyte nor data_batch_1. Give {HELP}"
            )
    except (OSError, EOFError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise SystemExit(f"cannot read the data in {folder}: {error}") from None
    train, train_labels, test, test_labels = (torch.tensor(part) for part in parts)
    if (len(train), len(test)) != (len(train_labels), len(test_labels)):
        raise SystemExit(f"the images and the labels in {folder} differ in number")
    train, test = train.float(), test.float()
    deviation, mean = torch.std_mean(train[:5000], (0, 2, 3), keepdim=True)
    train, test = (images.sub_(mean).div_(deviation) for images in (train, test))
    return Data(train, train_labels.long(), test, test_labels.long())


def _digits() -> list[NDArray[Any]]:
    """scikit-learn's 1,797 images of 8 x 8. Every fifth is for testing."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit("the digits come with scikit-learn: pip install '.[examples]'") from None
    digits = load_digits()
    images, test = digits.images[:, None], np.arange(len(digits.target)) % 5 == 0
    return [images[~test], digits.target[~test], images[test], digits.target[test]]


def _idx_files(folder: Path) -> list[NDArray[Any]]:
    def read(pattern: str, rank: int) -> NDArray[Any]:
        path = min(folder.glob(f"{pattern}?idx{rank}-ubyte*"), default=folder / pattern)
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(f"{path.name} is not an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", rank, 4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)

    return [
        part
        for split in ("train", "t10k")
        for part in (read(f"{split}-images", 3)[:, None], read(f"{split}-labels", 1))
    ]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10's Python files are pickles, and a pickle could otherwise run anything."""

    def find_class(self, module: str, name: str) -> Any:
        wanted = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if (module.startswith("numpy") and name in wanted) or (module, name) == (
            "_codecs",
            "encode",
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"a batch refers to {module}.{name}")


def _cifar_files(folder: Path, suffix: str) -> list[NDArray[Any]]:
    def read(name: str) -> NDArray[Any]:
        """Rows of a label and 3,072 bytes."""
        with (folder / f"{name}{suffix}").open("rb") as file:
            if suffix == ".bin":
                return np.frombuffer(file.read(), np.uint8).reshape(-1, 3073)
            batch = _ArraysOnly(file, encoding="latin1").load()
        return np.column_stack([np.uint8(batch["labels"]), batch["data"]])

    splits = np.concatenate([read(f"data_batch_{i}") for i in range(1, 6)]), read("test_batch")
    return [part for rows in splits for part in (rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0])]
