import os
import sys
import types

import pytest

# Set before any framework loads. Cloud clients must never look for a metadata server.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "True"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# TensorBoard's own switch for not loading TensorFlow, which would take ten seconds.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
