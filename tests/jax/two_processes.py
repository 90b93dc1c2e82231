"""Two processes on loopback run this. Their step sums its gradients in a collective."""

import contextlib
import os
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import layerboard
from layerboard import LayerboardWarning
from layerboard.backends.jax.step.replay import Replay
from layerboard.jax import watch
from layerboard.session import voting
from tests.jax.training import forward, linen_state, linen_step, parameters, squared_error
from tests.support.checks import assert_identical, assert_logged
from tests.support.problem import LEARNING_RATE, Problem

PROBLEM, STEPS = Problem(), 3


@jax.jit
def step(params, x, y):
    loss, gradients = jax.value_and_grad(lambda each: squared_error(forward(each, x), y))(params)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


def spread(mesh, array, *axes):
    array, sharding = np.asarray(array), NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def train(logdir=None, **options):
    mesh = Mesh(np.array(jax.devices()), "batch")
    params = jax.tree.map(lambda each: spread(mesh, each), parameters(PROBLEM))
    watcher = logdir and watch(step, logdir=logdir, every=1, **{"strict": True} | options)
    with watcher or contextlib.nullcontext():
        for at in range(STEPS):
            batch = (spread(mesh, each, "batch") for each in PROBLEM.batch(at))
            params, _ = (watcher or step)(params, *batch)
    return [np.asarray(each) for each in jax.tree.leaves(params)]


def train_linen():
    """A Flax model has inputs and targets to describe, of which each process holds a half."""
    mesh, state = Mesh(np.array(jax.devices()), "batch"), linen_state(PROBLEM)
    state = jax.tree.map(lambda each: spread(mesh, each), state.replace(key=jax.random.PRNGKey(0)))
    with watch(jax.jit(linen_step), logdir="linen", strict=True) as watcher:
        watcher(state, *(spread(mesh, each, "batch") for each in PROBLEM.batch(0)))
    if jax.process_index() == 0:
        run, tag = layerboard.read("linen"), "hidden/weights/gradients"
        assert_logged(run, tag, 0, PROBLEM.expected(1)[0][tag], 1e-4)
        for name, values in zip(("inputs", "targets"), PROBLEM.batch(0), strict=True):
            assert_logged(run, f"(data)/{name}", 0, np.split(values, 2)[0])


def out_of_memory_after_the_replay(replay):
    def failing(*arguments):
        replay(*arguments)
        raise MemoryError

    return failing


def main(rank, address):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    unwatched = train()
    assert_identical(unwatched, train("both"))
    train_linen()

    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr(Replay, "__call__", out_of_memory_after_the_replay(Replay.__call__))
        with pytest.warns(LayerboardWarning, match=["in another process", "not replay"][rank]):
            assert_identical(unwatched, train("failed", strict=False))

    voting.PATIENCE_SECONDS = 0.5
    with contextlib.nullcontext() if rank else pytest.warns(LayerboardWarning, match="not watched"):
        assert_identical(unwatched, train(None if rank else "alone"))

    for name, steps in () if rank else {"both": [0, 1, 2], "failed": [0], "alone": []}.items():
        run, tag = layerboard.read(name), "hidden/weights/gradients"
        assert run.stats["hidden/weights/updates"].steps.tolist() == [0, 1, 2]
        assert (run.stats[tag].steps.tolist() if tag in run.stats else []) == steps
        for at in steps:
            assert_logged(run, tag, at, PROBLEM.expected(STEPS)[at][tag], 1e-4)


if __name__ == "__main__":
    main(int(os.environ["RANK"]), sys.argv[1])
