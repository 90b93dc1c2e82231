import pytest

pytest.register_assert_rewrite("tests.keras.harness", "tests.tensorflow.training")

from tests.keras.harness import split_tensorflow_cpu  # noqa: E402

split_tensorflow_cpu()
