import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.jax.training")

# Two CPU devices, which have to be asked for before the backend starts.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# Most of the time would go to optimizing tiny programs, many of them more than once.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_COMPILATION_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name
