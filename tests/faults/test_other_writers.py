"""Files from the frameworks' own writers, and the frameworks' tensors in ours."""

import numpy as np
import pytest

import layerboard
from tests.faults import processes
from tests.support.checks import assert_buckets_are_exact, assert_logged
from tests.support.tensorboard_readers import python_reader

VALUES = np.random.default_rng(0).normal(size=1000).astype(np.float32)
# Exact in every float width.
SMALL = [[-2.0, 0.0], [0.5, 3.0]]


def assert_reads_as_tensorboard_does(folder, histogram="h"):
    run, theirs = layerboard.read(folder), python_reader(folder)
    assert (run.skipped, run.layers, run.stats, run.findings) == ([], [], {}, [])
    assert set(run.scalars) == set(theirs.scalars)
    for tag, series in run.scalars.items():
        np.testing.assert_allclose(np.c_[series.steps, series.values], theirs.scalars[tag], 1e-7)
    series = run.histograms[histogram]
    assert list(series.steps) == theirs.steps(histogram)
    for ours, (_, expected) in zip(series.buckets, theirs.histograms[histogram], strict=True):
        np.testing.assert_allclose(ours, expected, 1e-6)
        assert_buckets_are_exact(ours, VALUES)
    return run


def assert_took_tensors(folder, names):
    run = layerboard.read(folder)
    assert set(run.histograms) == set(names)
    for name in names:
        assert_logged(run, name, 2, SMALL)
        series = run.scalars[f"{name}/one"]
        assert (list(series.steps), list(series.values)) == ([2], [3])


def test_files_from_summary_writer():
    from torch.utils.tensorboard import SummaryWriter

    for start, stop in [(None, 5), (3, 6)]:
        with SummaryWriter("run", purge_step=start, filename_suffix=f".{stop}") as writer:
            for step in range(start or 0, stop):
                writer.add_scalar("old", stop, step)
                writer.add_scalar("new", step / 3, step, new_style=True, double_precision=True)
                writer.add_histogram("h", VALUES, step)
                writer.add_text("text", "x", step)
                writer.add_image("image", np.zeros((3, 2, 2)), step)
        if start is None:
            assert_reads_as_tensorboard_does("run")
    run = layerboard.read("run")
    assert list(run.scalars["old"].values) == [5, 5, 5, 6, 6, 6]
    assert list(run.scalars["new"].values) == [step / 3 for step in range(6)]


def test_torch_tensors():
    import torch

    plain = torch.tensor(SMALL)
    forms = {
        "graph": plain.clone().requires_grad_() * 1,
        "parameter": torch.nn.Parameter(plain),
        "bfloat16": plain.bfloat16(),
        "float8": plain.to(torch.float8_e4m3fn),
        "sparse": plain.to_sparse(),
        "lists": [[-2.0, 0], list(plain.clone().requires_grad_()[1])],
    }
    with layerboard.Writer("run", strict=True) as writer:
        for name, tensor in forms.items():
            writer.add_histogram(name, tensor, torch.tensor(2))
            writer.add_scalar(f"{name}/one", tensor[1][1], torch.tensor(2.0))
            writer.add_image(f"{name}/image", tensor, 2)
        writer.add_hparams({"lr": torch.tensor(0.5, requires_grad=True)})
        with pytest.raises(TypeError, match="'z' needs real numbers"):
            writer.add_scalar("z", torch.tensor(1j))
    assert_took_tensors("run", forms)
    assert layerboard.read("run").hparams == {"lr": 0.5}


def test_tensorflow_jax_and_keras():
    """One process does for all three, as loading them is most of the cost."""
    np.save("values.npy", VALUES)
    code = f"""
        import jax.numpy as jnp, keras, numpy as np, tensorflow as tf
        values, small = np.load("values.npy"), {SMALL}
        with tf.summary.create_file_writer("tf2").as_default():
            for step in range(3):
                tf.summary.scalar("s", step / 3, step)
                tf.summary.histogram("h", values, step)
                tf.summary.text("text", "x", step)

        v1 = tf.compat.v1
        with tf.Graph().as_default() as graph, v1.summary.FileWriter("tf1", graph) as theirs:
            v1.summary.scalar("s", 0.25), v1.summary.histogram("h", values)
            summary = v1.Session().run(v1.summary.merge_all())
            theirs.add_summary(summary, 7)
        Writer("passed on", strict=True).add_summary(tf.constant(summary), 7)

        forms = {{
            "tf": tf.constant(small),
            "tf variable": tf.Variable(small),
            "tf bfloat16": tf.constant(small, tf.bfloat16),
            "jax": jnp.array(small),
            "jax float8": jnp.array(small, jnp.float8_e4m3fn),
            "keras": keras.Variable(np.array(small)),
        }}
        with Writer("tensors", strict=True) as writer:
            for name, tensor in forms.items():
                writer.add_histogram(name, tensor, tf.Variable(2, dtype=tf.int64))
                writer.add_scalar(name + "/one", tensor[1, 1], keras.Variable(2, dtype="int32"))
                writer.add_image(name + "/image", tensor, jnp.array(2))
            writer.add_hparams(dict(a=tf.constant(0.5), b=jnp.array(2), c=keras.Variable(1.0)))
        print(*forms, sep=",", end="")
    """
    names, warnings = processes.run(code, KERAS_BACKEND="tensorflow", JAX_PLATFORMS="cpu")
    assert warnings == []
    assert_took_tensors("tensors", names.split(","))
    assert layerboard.read("tensors").hparams == {"a": 0.5, "b": 2, "c": 1}
    assert list(assert_reads_as_tensorboard_does("tf2").scalars["s"].steps) == [0, 1, 2]
    for folder in ("tf1", "passed on"):
        assert list(assert_reads_as_tensorboard_does(folder).scalars["s"].values) == [0.25]
