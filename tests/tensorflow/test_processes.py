"""A wrapped step is not replayed where its collectives might run on one process alone."""

import sys
import types

import keras
import pytest
import tensorflow as tf

import layerboard
from layerboard import LayerboardWarning
from layerboard.tensorflow import watch
from tests.support.problem import Problem
from tests.tensorflow.training import build, step_of


def test_there_is_no_replay_in_a_job_whose_ranks_cannot_be_asked(monkeypatch):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "horovod", types.ModuleType("horovod"))
    problem, calls = Problem(), []
    model, optimizer = build(keras, problem)

    @tf.function
    def step(x, y):
        tf.py_function(lambda: calls.append("all_reduce"), [], [])
        return step_of(model, optimizer)(x, y)

    told = pytest.warns(LayerboardWarning, match="may communicate through horovod")
    with told, watch(model, optimizer, logdir="run", strict=True) as watcher:
        wrapped = watcher.wrap(step)
        for at in range(2):
            wrapped(*problem.batch(at))
    assert len(calls) == 2
    assert layerboard.read("run").stats["hidden/weights/updates"].steps.tolist() == [0, 1]
