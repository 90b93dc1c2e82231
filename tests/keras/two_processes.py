"""Data-parallel training in two processes on loopback, each of which runs `train`."""

import contextlib
import json
import os

import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from layerboard.keras_common.sampler import Sampler
from layerboard.session import voting
from tests.keras.harness import batches, board, fit, network, python, state_of
from tests.support.checks import assert_histogram, assert_identical, assert_logged
from tests.support.problem import BATCH, Problem
from tests.support.processes import free_addresses

PLAIN, STEPS = Problem(), 2


def run_two_processes(framework):
    addresses = free_addresses(2)
    script = "from tests.keras.two_processes import train; train({!r}, {}, {})"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "JAX_NUM_CPU_DEVICES": "1"}
    ranks = [python(script.format(framework, rank, addresses), **environment) for rank in (0, 1)]
    try:
        said = [each.communicate(timeout=300)[1] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0], "\n".join(said)
    assert ["layerboard: logging" in each for each in said] == [True, False]

    assert len(os.listdir("run")) == 1
    run, expected = layerboard.read("run"), PLAIN.expected(STEPS)[1]
    for tag in expected.keys() - {"loss"}:
        if "activations" in tag:  # of the first process's half of the batch
            assert_histogram(run.histograms[tag].buckets[1], expected[tag][: BATCH // 2], 1e-4)
        else:
            assert_logged(run, tag, 1, expected[tag], 1e-4)


def train(framework, rank, addresses):
    join = {"torch": _torch, "jax": _jax, "keras_2": _keras_2}[framework]
    with join(rank, addresses) as (keras, feed):

        def fit_with(*callbacks, problem=PLAIN):
            model = network(keras, problem)
            return state_of(model, fit(model, feed(problem), callbacks=callbacks))

        unwatched = fit_with()
        assert_identical(unwatched, fit_with(board()))
        _check_that_on_finding_stops_both(rank, fit_with)
        _check_that_both_take_a_burst(rank, keras, feed)
        if framework != "torch":  # whose step is not compiled
            _check_that_a_replay_may_fail_in_one(rank, fit_with, unwatched)
        if framework == "jax":
            _check_that_missing_shards_are_reported(rank, keras)
        if framework != "torch":
            _check_that_the_first_does_not_replay_alone(rank, fit_with, unwatched)


def _check_that_on_finding_stops_both(rank, fit_with):
    def stop(finding):
        raise LookupError(finding.rule)

    kind, text = [(LookupError, "non-finite"), (RuntimeError, "stopped the run on rank 0")][rank]
    with pytest.raises(kind, match=text):
        fit_with(board(logdir="stopped", on_finding=stop), problem=Problem(poisoned_step=0))


def _check_that_both_take_a_burst(rank, keras, feed):
    watching = board(logdir="burst", every=None, budget=None)

    def log_a_norm(epoch, logs):
        for step in (STEPS * epoch, STEPS * epoch + 1):
            watching.log(grad_norm=50 if step == 41 and rank == 0 else 1, step=step)

    model, logging = network(keras, PLAIN), keras.callbacks.LambdaCallback(on_epoch_end=log_a_norm)
    for epoch in range(26):
        fit(model, feed(PLAIN), None, [watching, logging], initial_epoch=epoch, epochs=epoch + 1)
    if rank == 0:
        steps = layerboard.read("burst").stats["hidden/weights/gradients"].steps
        assert steps[steps > 32].tolist() == [50, 51]


def _check_that_a_replay_may_fail_in_one(rank, fit_with, unwatched):
    def out_of_memory(*_, **__):
        raise MemoryError

    text = ["failed in another process", "could not replay"][rank]
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(Sampler, "measured", out_of_memory)
        with pytest.warns(LayerboardWarning, match=text):
            assert_identical(unwatched, fit_with(board(logdir="failed", strict=False)))
    if rank == 0:
        assert list(layerboard.read("failed").stats["hidden/weights/updates"].steps) == [0, 1]


def _check_that_the_first_does_not_replay_alone(rank, fit_with, unwatched):
    warned = pytest.warns(LayerboardWarning, match="or that one is not watched")
    with pytest.MonkeyPatch.context() as patch, contextlib.nullcontext() if rank else warned:
        patch.setattr(voting, "PATIENCE_SECONDS", 0.5)
        boards = [] if rank else [board(logdir="alone", on_finding=print)]
        assert_identical(unwatched, fit_with(*boards))
    if rank == 0:
        assert list(layerboard.read("alone").stats["hidden/weights/updates"].steps) == [0, 1]


def _check_that_missing_shards_are_reported(rank, keras):
    distribution = keras.distribution
    layouts = distribution.LayoutMap(distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layouts[".*hidden/kernel"] = (None, "model")
    sharding = distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)
    warned = pytest.warns(LayerboardWarning, match="hidden is sharded across processes")
    with sharding.scope(), contextlib.nullcontext() if rank else warned:
        fit(network(keras, PLAIN), *batches(PLAIN, 1), [board(logdir="sharded")])
    if rank == 0:
        stats = layerboard.read("sharded").stats["hidden/weights"]
        own, _ = np.split(PLAIN.initial_weights()["hidden/weights"], 2, axis=1)
        assert stats.sampled.all()
        assert stats.mean[0] == pytest.approx(own.mean())


def _halves(rank):
    def feed(problem):
        for step in range(STEPS):
            yield tuple(np.split(each, 2)[rank] for each in problem.batch(step))

    return feed


@contextlib.contextmanager
def _torch(rank, addresses):
    import keras
    import torch.distributed

    store = "file://" + os.path.abspath("store")
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    yield keras, _halves(rank)
    torch.distributed.destroy_process_group()


@contextlib.contextmanager
def _jax(rank, addresses):
    import jax
    import keras

    jax.distributed.initialize(
        addresses[0],
        2,
        rank,
        coordinator_bind_address=addresses[0],
        cluster_detection_method="deactivate",
    )
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        yield keras, _halves(rank)


@contextlib.contextmanager
def _keras_2(rank, addresses):
    import tensorflow as tf
    import tf_keras

    def feed(problem):
        return tf.data.Dataset.from_tensor_slices(batches(problem, STEPS)).batch(BATCH)

    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        yield tf_keras, feed
