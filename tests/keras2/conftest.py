import pytest

pytest.register_assert_rewrite(
    "tests.keras.harness",
    "tests.keras.inner_values",
    "tests.keras.models",
    "tests.keras.private_names",
    "tests.keras.stock",
    "tests.keras.surroundings",
    "tests.keras.training",
)

from tests.keras.harness import split_tensorflow_cpu  # noqa: E402

split_tensorflow_cpu()
