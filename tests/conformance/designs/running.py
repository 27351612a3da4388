"""Runs a design on a file of vectors, or as a subject."""

import numpy as np
import torch

from .layouts import LAYOUTS


class Vectors:
    """A file that `qfast vectors` wrote for a unit."""

    def __init__(self, unit, path):
        header, titles, *lines = path.read_text(encoding="utf-8").splitlines()
        self.unit, self.header, titles = unit, header.removeprefix("// "), titles.split()[1:]
        self.titles = [title for title in titles if not title.startswith("expected")]
        width = len(self.titles)
        self.outputs = [title.removeprefix("expected_") for title in titles[width:]]
        self.outputs = ["result" if title == "expected" else title for title in self.outputs]
        rows = [tuple([int(word, 16) for word in line.split()]) for line in lines]
        self.given, self.expected = [row[:width] for row in rows], [row[width:] for row in rows]

    def first_mismatch(self, answers):
        """The row's index and the answer to it, or None if every answer is right."""
        for i, (answer, expected) in enumerate(zip(answers, self.expected, strict=True)):
            if answer != expected and not same_nan(self.unit, answer, expected):
                return i, answer
        return None

    def write_answers(self, answers, path):
        lines = [f"# {self.header}", ",".join(self.titles + self.outputs)]
        pattern = ",".join(["%#x"] * (len(self.titles) + len(self.outputs)))
        lines += [pattern % (x + y) for x, y in zip(self.given, answers, strict=True)]
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return str(path)


def same_nan(unit, answer, expected):
    """Any NaN code stands for any other, and the elements of a NaN block mean nothing."""
    if unit.is_scaled:
        return answer[0] == expected[0] == unit.design.nan_scale
    both = unit.result.is_nan(answer[0]) and unit.result.is_nan(expected[0])
    return both and answer[1:] == expected[1:]


def as_subject(unit, fault=""):
    """A converter or a block quantizer of float32, as a function of tensors."""
    design, float32 = unit.design(unit, fault), LAYOUTS["float32"]

    def converted(code):
        (answer,) = design((code,))
        return np.nan if answer is None else float(unit.result.unpack(answer))

    def subject(x):
        codes = x.contiguous().numpy().view(np.uint32).reshape(-1, unit.length or 1)
        if unit.is_scaled:
            sizes = codes & float32.ones
            amax = [int(sizes[sizes <= float32.largest].max(initial=0))] * (unit.format == "nvfp4")
            values = [design.values(design(block + amax)) for block in codes.tolist()]
        else:
            values = [converted(code) for code in codes.ravel().tolist()]
        return torch.tensor(values, dtype=torch.float64).float().reshape(x.shape)

    return subject
