"""No process replays a step, and so its collectives, unless all do."""

import sys
import types

import pytest

from layerboard import LayerboardWarning
from tests.jax.training import compare, parameters
from tests.jax.two_processes import PROBLEM, step
from tests.support.processes import free_addresses, python_processes


def test_two_processes_replay_together_or_not_at_all():
    (address,) = free_addresses(1)
    shared = {"JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    ranks = [shared | {"RANK": str(rank)} for rank in range(2)]
    outputs = python_processes(["-m", "tests.jax.two_processes", address], ranks)
    assert ["layerboard: logging" in each for each in outputs] == [True, False]


def test_there_is_no_replay_in_a_job_whose_ranks_cannot_be_asked(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", types.ModuleType("MPI"))
    with pytest.warns(LayerboardWarning, match="may communicate through mpi4py"):
        run = compare(step, lambda: parameters(PROBLEM), [PROBLEM.batch(0)])
    assert "hidden/weights/updates" in run.stats
    assert "hidden/weights/gradients" not in run.stats


def test_measuring_arrays_loads_nothing_that_is_for_watching_a_step():
    code = """
import sys, jax, layerboard
from layerboard.backends.jax import cotangents, graph, ranks, replay
with layerboard.Writer("run") as writer:
    writer.add_histogram("values", jax.numpy.ones(3), 0)
print(*sys.modules)
"""
    loaded = python_processes(["-c", code], [{}])[0].split()
    assert "layerboard.backends.jax.meter" in loaded
    assert not {"layerboard.backends.jax.step", "flax", "optax"} & set(loaded)
