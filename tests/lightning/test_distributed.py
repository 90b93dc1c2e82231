import os
from pathlib import Path

import pytest
import torch

import layerboard
from tests.support.checks import assert_identical
from tests.support.processes import python_processes
from tests.torch.helpers import assert_solves_problem


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "fsdp2"])
def test_two_processes_write_one_true_run(strategy):
    python_processes(["-m", "tests.lightning.two_ranks", strategy])
    logdir, version, findings = Path("logdir").read_text().splitlines()
    assert (logdir, version, findings) == (
        os.path.abspath("logs/lightning_logs/version_0"),
        "0",
        "[]",
    )
    assert len(list(Path("logs").rglob("*tfevents*"))) == 1
    run = layerboard.read(logdir)
    assert_solves_problem(run, 3, skip="activations")
    assert list(run.stats["hidden/activations"].count) == [8 * 8] * 3
    assert list(run.stats["hidden/weights"].steps) == [0, 1, 2, 3]
    for rank in range(2):
        assert_identical(torch.load(f"plain_{rank}.pt"), torch.load(f"watched_{rank}.pt"))
