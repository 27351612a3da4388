"""import-linter holds the layers. This holds the size of each folder."""

from collections import Counter

from .support.helpers import ROOT

FOLDERS = ("qref", "qfast", "conformance", "bench", "examples", "build_support", "tests")


def test_no_folder_has_over_12_python_files():
    counts = Counter(file.parent for name in FOLDERS for file in (ROOT / name).rglob("*.py"))
    assert counts[ROOT / "qfast"] > 0
    assert {folder: count for folder, count in counts.items() if count > 12} == {}
