import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config, op_callbacks, ops

from layerboard.backends.device import reduction
from layerboard.backends.tensorflow import ops as tensorflow_ops
from layerboard.backends.tensorflow.meter import Meter, to_numpy
from tests.core.stats_support import assert_statistics
from tests.devices.contract import BOTH_PATHS, MeterContract, assert_close, normal

VIEWS = ("Reshape", "StopGradient")


@pytest.fixture(autouse=True)
def _deterministic():
    config.enable_op_determinism()
    yield
    config.disable_op_determinism()


def measured(tensor, on_device):
    meter = Meter(on_device)
    reading = meter.measure(tensor)
    meter.collect()
    return reading


class TestContract(MeterContract):
    Meter = Meter

    def tensor(self, array):
        with tf.device("CPU"):
            return tf.Variable(array) if array.size > 100 else tf.constant(array)

    def overwrite(self, tensor):
        tensor.assign_sub(tensor)

    @contextlib.contextmanager
    def transfers(self, monkeypatch):
        seen, read = [], ops._EagerTensorBase._numpy
        monkeypatch.setattr(ops._EagerTensorBase, "_numpy", lambda x: seen.append(x) or read(x))
        monkeypatch.delattr(Meter, "_host_view")
        yield seen

    def test_a_device_without_xla_gets_plain_graphs(self, monkeypatch):
        # XLA cannot compile this operation, and fails as it does for a device that it lacks.
        def sort(self, block):
            return tf.ensure_shape(tf.numpy_function(np.sort, [block], block.dtype), block.shape)

        monkeypatch.setattr(Meter, "_ops", type("Ops", (type(Meter._ops),), {"sort": sort})())
        monkeypatch.setattr(tensorflow_ops, "_without_xla", failed := set())
        for size in (3000, 9000):
            self.test_every_distribution_at_every_magnitude(size)
        assert len(failed) == 1

    def test_nothing_is_compiled_for_a_new_shape(self):
        def traces_after(*sizes):
            for size in sizes:
                self.measured(normal(size))
            names = [name for name in vars(reduction) if name.startswith(("find_", "survey"))]
            stages = [
                tensorflow_ops._graph(getattr(reduction, name), Meter._ops, True) for name in names
            ]
            return [stage.experimental_get_tracing_count() for stage in stages]

        first = traces_after(101, 3001, 9001)
        assert all(first)
        assert traces_after(7, 102, 3002, 20_002) == first

    def test_a_small_tensor_takes_one_launch(self):
        def launches(count):
            seen, meter, tensor = [], Meter(on_device=True), tf.constant(normal(20, 7))
            op_callbacks.add_op_callback(lambda name, *_, **__: seen.append(name))
            try:
                for _ in range(count):
                    meter.measure(tensor)
                meter.collect()
            finally:
                op_callbacks.clear_op_callbacks()
            return sum(tf.compat.as_str(name) not in VIEWS for name in seen)

        launches(1)  # traces
        assert launches(8) - launches(1) == 7

    @pytest.mark.gpu
    @pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
    def test_on_a_gpu(self):
        with tf.device("GPU"):
            self.check_on_gpu(tf.identity)


@BOTH_PATHS
@pytest.mark.parametrize(("rows", "lookups"), [(10**9, [7] * 4), (3, [2, 0, 1, 1, 2]), (5, [])])
def test_a_sparse_gradient_is_summed_without_densifying(rows, lookups, on_device):
    indices, shape = tf.constant(lookups, tf.int32), tf.constant([rows, 2])
    reading = measured(tf.IndexedSlices(tf.ones((len(lookups), 2)), indices, shape), on_device)
    sums = np.unique(lookups, return_counts=True)[1].repeat(2)
    assert (reading["count"], reading["zeros"]) == (2 * rows, 2 * rows - len(sums))
    assert (reading["min"], reading["max"]) == (rows == 3, sums.max(initial=0))
    assert reading["norm"] == pytest.approx(np.linalg.norm(sums))


@BOTH_PATHS
@pytest.mark.parametrize("make", [tf.sparse.from_dense, tf.RaggedTensor.from_tensor, np.asarray])
def test_other_kinds_of_tensor_are_measured_by_their_values(make, on_device):
    array = normal(6, 5).clip(0)
    assert_statistics(measured(make(tf.constant(array)), on_device), array, 1e-5)


@BOTH_PATHS
def test_nothing_kept_shares_the_buffer_of_a_reference_variable(on_device):
    room = np.zeros(1024 + 16, np.float32)
    buffer = room[-room.ctypes.data % 64 // 4 :][:1024]  # TensorFlow borrows only aligned memory
    tensor, meter = tf.experimental.dlpack.from_dlpack(buffer.__dlpack__()), Meter(on_device)
    before, kept = meter.measure(tensor), meter.keep(tensor)
    buffer += 1
    update = meter.change(tensor, kept)
    meter.collect()
    assert (before["max"], update["min"]) == (0, 1)


def test_measuring_under_a_tape_leaves_it_alone():
    weight, meter = tf.Variable(normal(20, 7)), Meter(on_device=True)
    with tf.GradientTape() as tape:
        output = weight * 2
        reading = meter.measure(output, -1)
        meter.collect()
    assert_close(reading, normal(20, 7) * 2, -1)
    assert (tape.gradient(output, weight).numpy() == 2).all()


def test_tensors_without_numbers_get_a_clear_error():
    with tf.Graph().as_default(), pytest.raises(TypeError, match="has no values yet"):
        Meter().measure(tf.ones(3))
    with pytest.raises(TypeError, match="real numbers"):
        Meter().measure(tf.constant(["text"]))
    with pytest.raises(ValueError, match="no dense_shape"):
        Meter().measure(tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0])))


def test_to_numpy_makes_a_dense_array():
    slices = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]), tf.constant([2, 1]))
    assert to_numpy(slices).tolist() == to_numpy(tf.sparse.from_dense([[0], [2]])).tolist()
