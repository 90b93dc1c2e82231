import os
from pathlib import Path

import pytest
import torch

import layerboard
from tests.support.checks import assert_identical, assert_logged
from tests.support.problem import Problem
from tests.support.processes import python_processes
from tests.torch.helpers import assert_solves_problem


# Starting the processes is most of the cost, so set-ups that start them alike share them.
@pytest.mark.parametrize(
    "setups", [("ddp", "fsdp2", "tensor_parallel"), ("ddp_spawn",)], ids=" ".join
)
def test_two_processes_write_one_true_run(setups):
    python_processes(["-m", "tests.lightning.two_ranks", *setups])
    for setup in setups:
        logdir, version, findings = Path(f"{setup}.txt").read_text().splitlines()
        folder = os.path.abspath(f"{setup}/lightning_logs/version_0")
        assert (logdir, version, findings) == (folder, "0", "[]")
        assert len(list(Path(setup).rglob("*tfevents*"))) == 1
        run = layerboard.read(logdir)
        assert_solves_problem(run, 3, skip="activations")
        for step, expected in enumerate(Problem().expected(3)[:3]):
            hidden = expected["hidden/activations"]
            first_ranks_part = hidden[:, :4] if setup == "tensor_parallel" else hidden[:8]
            assert_logged(run, "hidden/activations", step, first_ranks_part, 1e-4)
        assert list(run.stats["hidden/weights"].steps) == [0, 1, 2, 3]
        for rank in range(2):
            runs = (torch.load(f"{setup}_{each}_{rank}.pt") for each in ("plain", "watched"))
            assert_identical(*runs)
