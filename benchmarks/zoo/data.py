"""Real data that needs no download: scikit-learn's bundled sets, and Python's own documentation."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import numpy as np
from sklearn import datasets

CHARACTERS, CONTEXT = 128, 16


@dataclass(frozen=True)
class Data:
    x: np.ndarray
    y: np.ndarray

    def batches(self, size: int, seed: int, poisoned_step: int | None = None) -> Iterator[tuple]:
        """Endless random batches. That of `poisoned_step` has a missing value."""
        random = np.random.default_rng(seed)
        for step in itertools.count():
            chosen = random.integers(len(self.x), size=size)
            x = self.x[chosen]
            if step == poisoned_step:
                x.flat[0] = np.nan
            yield x, self.y[chosen]


@cache
def load(name: str) -> Data:
    """`digits` are flat, `rows` are 8 x 8 and `images` 1 x 8 x 8. A `raw` set is not scaled."""
    if name == "text":
        return _next_character()
    if name in ("digits", "rows", "images", "raw-digits"):
        x, y = datasets.load_digits(return_X_y=True)
        shape = {"rows": (8, 8), "images": (1, 8, 8)}.get(name, (64,))
        scale = 1 if name == "raw-digits" else 16
        return Data((x / scale).astype(np.float32).reshape(-1, *shape), y)
    loader = {
        "cancer": datasets.load_breast_cancer,
        "wine": datasets.load_wine,
        "iris": datasets.load_iris,
        "diabetes": datasets.load_diabetes,
    }[name.removeprefix("raw-")]
    x, y = loader(return_X_y=True)
    if not name.startswith("raw-"):
        x = (x - x.mean(axis=0)) / x.std(axis=0)
    is_regression = name.endswith("diabetes")
    return Data(x.astype(np.float32), y.astype(np.float32)[:, None] if is_regression else y)


def passages(words: int = 12) -> tuple[list[str], np.ndarray]:
    """Passages from the four longest topics of the documentation, each with its topic's number."""
    longest = sorted(set(topics.values()), key=len, reverse=True)[:4]
    found = [
        (" ".join(split[start : start + words]), label)
        for label, split in enumerate(map(str.split, longest))
        for start in range(0, 200 * words, words)
    ]
    return [text for text, _ in found], np.array([label for _, label in found])


def _next_character() -> Data:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int64)
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)
    return Data(windows[:, :-1], windows[:, 1:])
