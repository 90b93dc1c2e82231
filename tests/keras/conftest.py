import functools
import os
import tempfile

import pytest

pytest.register_assert_rewrite(
    "tests.keras.between_samples",
    "tests.keras.harness",
    "tests.keras.inner_values",
    "tests.keras.models",
    "tests.keras.private_names",
    "tests.keras.stock",
    "tests.keras.surroundings",
    "tests.keras.training",
)

# Two CPU devices, which have to be asked for before the backend starts.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
    from tests.keras.harness import split_tensorflow_cpu

    split_tensorflow_cpu()

# Most of the time under JAX would go to optimizing tiny programs, many of them more than once.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_COMPILATION_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name


@pytest.fixture(autouse=True)
def _compile_without_generating_code(monkeypatch):
    """Dynamo traces as ever, but its graph is run as it is: Inductor takes a minute a model."""
    if os.environ.get("KERAS_BACKEND") == "torch":
        import torch

        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
