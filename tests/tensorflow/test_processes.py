"""Jobs of several processes, none of which may be left waiting for another."""

import json
import sys
import types
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import layerboard
from layerboard import LayerboardWarning
from layerboard.tensorflow import watch
from tests.support.problem import Problem
from tests.support.processes import free_addresses, python_processes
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


def test_a_spike_on_one_of_two_workers_holds_up_neither():
    cluster = {"worker": free_addresses(2)}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": at}} for at in range(2)]
    script = Path(__file__).with_name("two_workers.py")
    outputs = python_processes([script], [{"TF_CONFIG": json.dumps(each)} for each in tasks])
    assert all("trained" in each for each in outputs)
    run = layerboard.read("run")
    assert run.scalars["layerboard/loss"].steps.tolist() == list(range(120))
    assert 100 in run.stats["output/activations"].steps
