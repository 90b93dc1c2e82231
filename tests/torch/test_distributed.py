"""Two real processes, which train every set-up of two_ranks.py."""

import pickle

import pytest

import layerboard
from tests.support.checks import assert_buckets_are_exact, assert_identical, assert_logged
from tests.support.problem import Problem, gradient_norm
from tests.support.processes import python_processes
from tests.torch.helpers import assert_solves_problem

EXPECTED = Problem().expected(3)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        ranks = [{"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
        outputs = python_processes(["-m", "tests.torch.two_ranks"], ranks)
    results = [pickle.loads((folder / f"results_{rank}").read_bytes()) for rank in range(2)]
    return folder, results, outputs


@pytest.mark.parametrize("name", ["ddp", "ddp_alone", "compiled_ddp", "fsdp", "tensor_parallel"])
def test_statistics_are_those_of_the_whole_tensors(job, name):
    run = layerboard.read(job[0] / name)
    assert len(list((job[0] / name).iterdir())) == 1
    assert_solves_problem(run, 3, skip="activations")
    assert_logged(run, "output/biases", 3, EXPECTED[3]["output/biases"])
    for tag in ("hidden/weights", "output/weights/gradients", "hidden/weights/updates"):
        assert_buckets_are_exact(run.histograms[tag].buckets[1], EXPECTED[1][tag], 1e-4)
    norms = run.scalars["layerboard/gradient_norm"].values
    assert list(norms) == pytest.approx([gradient_norm(each) for each in EXPECTED[:3]], rel=1e-4)
    hidden = EXPECTED[2]["hidden/activations"]
    first_ranks_part = hidden[:, :4] if name == "tensor_parallel" else hidden[:8]
    assert_logged(run, "hidden/activations", 2, first_ranks_part, 1e-4)


@pytest.mark.parametrize(
    "name", ["ddp", "compiled_ddp", "fsdp", "tensor_parallel", "noisy_ddp", "noisy_fsdp"]
)
def test_training_is_unchanged_on_both_ranks(job, name):
    for results in job[1]:
        assert_identical(*results[name])


@pytest.mark.parametrize("name", ["clipped_ddp", "clipped_fsdp"])
def test_the_norm_is_averaged_over_ranks_and_not_yet_clipped(job, name):
    norm = layerboard.read(job[0] / name).scalars["layerboard/gradient_norm"].values[0]
    assert norm == pytest.approx(gradient_norm(EXPECTED[0]), rel=1e-4)


@pytest.mark.parametrize("name", ["unsampled_ddp", "unsampled_fsdp"])
def test_the_norm_that_clipping_computes_is_followed_between_samples(job, name):
    norms = layerboard.read(job[0] / name).scalars["layerboard/gradient_norm"].values
    assert norms == pytest.approx([gradient_norm(each) for each in EXPECTED[:3]], rel=1e-4)


@pytest.mark.parametrize("name", ["noisy_ddp", "noisy_fsdp"])
def test_the_optimizers_state_is_that_of_the_whole_tensor(job, name):
    stats = layerboard.read(job[0] / name).stats
    gradient, moment = stats["output/weights/gradients"], stats["output/weights/exp_avg"]
    assert moment.count[0] == EXPECTED[0]["output/weights"].size
    assert moment.norm[0] == pytest.approx(0.1 * gradient.norm[0], rel=1e-5)
    assert list(stats["hidden/activations/gradients"].steps) == [0, 1, 2]


def test_a_sharded_layers_own_attention_is_logged(job):
    logits = layerboard.read(job[0] / "fsdp_attention").stats["0/attention_logits"]
    assert logits.count.tolist() == [8 * 8] * 3


def test_collectives_are_four_a_step_at_any_depth(job):
    assert job[1][0]["collectives"] == (3 * 4 + 2, 3 * 4 + 2)


def test_a_failure_on_one_rank_costs_one_warning_and_one_tensor(job):
    first, second = (results["one_rank_fails"] for results in job[1])
    assert (first, len(second)) == ([], 1)
    assert "planted" in second[0]
    run = layerboard.read(job[0] / "one_rank_fails")
    assert "hidden/weights" not in run.stats
    assert_logged(run, "output/weights/gradients", 2, EXPECTED[2]["output/weights/gradients"], 1e-4)


def test_a_sharded_model_watched_on_one_rank_does_not_hang(job):
    (warning,) = job[1][0]["fsdp_alone"]
    assert "Call watch() on every rank" in warning
    tags = set(layerboard.read(job[0] / "fsdp_alone").stats)
    assert tags == {"0/activations", "(data)/inputs", "(data)/targets"}


def test_closing_after_the_group_is_gone_costs_only_the_final_weights(job):
    (warning,), others = (results["closed_late"] for results in job[1])
    assert "the final weights of sharded parameters" in warning
    assert others == []
    assert layerboard.read(job[0] / "closed_late").stats["1/weights"].steps.tolist() == [0, 1, 2]


def test_what_on_finding_raises_stops_both_ranks(job):
    first, second = (results["stopped"] for results in job[1])
    assert first == "LookupError('non-finite')"
    assert "on_finding stopped the run on rank 0 (LookupError: non-finite)" in second


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_suspicion_is_followed_up(job, name):
    sampled = layerboard.read(job[0] / f"follow_up_{name}").stats["0/weights/gradients"].steps
    assert sampled[sampled > 64].tolist() == [100, 125, 150]


@pytest.mark.parametrize(("name", "first"), [("ddp", 75), ("fsdp", 80), ("on_finding", 80)])
def test_a_spike_on_one_rank_gives_a_burst_and_hangs_nothing(job, name, first):
    sampled = layerboard.read(job[0] / f"spike_{name}").stats["0/weights/gradients"].steps
    assert sampled[sampled > 64].tolist() == [first + each for each in (0, 1, 2, 4, 16)]
    assert [results["spikes"] for results in job[1]] == [[], []]


def test_only_the_first_rank_speaks(job):
    assert "layerboard: logging to" in job[2][0]
    assert "layerboard:" not in job[2][1]
