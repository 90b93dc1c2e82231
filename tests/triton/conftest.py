"""These tests run on a CUDA GPU where there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.devices.contract", "tests.core.stats_support")


@pytest.fixture(autouse=True)
def _kernel_for_the_cpu(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("LAYERBOARD_KERNEL", "triton")
