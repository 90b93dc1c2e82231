"""Real processes, which run uneven_ranks.py. A collective on one rank alone would hang them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import layerboard
from tests.support.checks import assert_identical, assert_logged
from tests.support.processes import python_processes

COLLECTIVES = [
    *("gather", "reduce", "caught", "objects", "exchange", "coalesced", "barrier"),
    *("custom_operator", "functional", "new_group", "dtensor"),
]


def run_job(size):
    ranks = [{"RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size)]
    python_processes(["-m", "tests.torch.uneven_ranks"], ranks)
    return [pickle.loads(Path(f"results_{rank}").read_bytes()) for rank in range(size)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven_ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, run_job(2)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_replay_stops_before_it_communicates(job, name):
    folder, results = job
    (warning,), () = (each[name][0] for each in results)
    assert "its replay on rank 0 stops there" in warning
    for each in results:
        assert_identical(*each[name][1])
    tags = layerboard.read(folder / name).stats
    assert {"before/activations", "after/weights/gradients"} <= set(tags)
    assert "after/activations" not in tags


def test_a_custom_operator_that_does_not_communicate_is_replayed(job):
    assert job[1][0]["silent"][0] == []
    assert "after/activations" in layerboard.read(job[0] / "silent").stats


def test_there_is_no_replay_beside_a_library_that_could_not_be_stopped(job):
    (warning,) = job[1][0]["horovod"]
    assert "may communicate through horovod" in warning
    assert "before/activations" not in layerboard.read(job[0] / "horovod").stats


def test_a_gradient_that_is_a_partial_sum_is_added_up(job):
    assert job[1][0]["partial"] == []
    assert_logged(layerboard.read(job[0] / "partial"), "(root)/gain/gradients", 0, np.r_[1, 3, 5])


@pytest.mark.parametrize("name", ["partial_on_0", "partial_on_1"])
def test_a_partial_sum_that_one_rank_lacks_is_left_out(job, name):
    (warning,) = job[1][0][name]
    assert "missing on others" in warning
    tags = layerboard.read(job[0] / name).stats
    assert "(root)/gain" in tags
    assert "(root)/gain/gradients" not in tags


def test_a_pipelines_first_stage_does_not_wait_for_the_others():
    assert run_job(4) == [[]] * 4
    torch.manual_seed(0)
    weights = torch.nn.Linear(4, 4).weight.detach().numpy()
    assert_logged(layerboard.read("pipeline"), "stage_0/weights", 0, weights)
