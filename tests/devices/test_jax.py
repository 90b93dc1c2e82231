import contextlib

import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from layerboard.devices import reduction
from layerboard.devices.jax import Meter
from tests.core.stats_support import assert_statistics, assert_units
from tests.devices.contract import BOTH_PATHS, MeterContract, assert_close, normal

jax.config.update("jax_num_cpu_devices", 4)

LAYOUTS = {"rows": P("a"), "columns": P(None, "b"), "both": P("a", "b"), "replicated": P()}


def spread(array, layout):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
    return jax.device_put(array.copy(), NamedSharding(mesh, LAYOUTS[layout]))


@pytest.fixture
def compiled():
    """The names of the programs compiled during a test."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


class TestContract(MeterContract):
    Meter = Meter

    def tensor(self, array):
        return jax.device_put(array.copy(), jax.devices("cpu")[0])

    def overwrite(self, tensor):
        tensor.delete()  # as donating it does

    @contextlib.contextmanager
    def transfers(self, monkeypatch):
        seen, value = [], ArrayImpl._value.fget
        monkeypatch.setattr(ArrayImpl, "_value", property(lambda x: seen.append(x) or value(x)))
        monkeypatch.delattr(Meter, "_host_view")
        yield seen

    @pytest.mark.parametrize("scale", [1e-300, 1e300])
    def test_float64_keeps_its_range_and_precision(self, scale):
        with jax.enable_x64():
            super().test_float64_keeps_its_range_and_precision(scale)

    def test_reductions_are_compiled_for_no_new_shape_and_nothing_for_a_new_step(self, compiled):
        def step(*sizes):
            meter = Meter(on_device=True)
            for size in sizes:
                meter.measure(self.tensor(normal(size)))
            meter.collect()

        step(101, 3001, 9001)
        compiled.clear()
        step(101, 3001, 9001)
        assert not compiled
        step(102, 103, 3002, 9002)
        assert set(compiled) == {"jit(_row)", "jit(_piece)", "jit(_pick)"}

    def test_our_padding_does_not_set_off_the_nan_debugger(self):
        tensor, meter = self.tensor(normal(9000)), Meter(on_device=True)
        with jax.debug_nans(True):
            readings = meter.measure(tensor), meter.measure(self.tensor(normal(20, 7)))
            meter.collect()
        assert_close(readings[0], normal(9000))

    @pytest.mark.gpu
    def test_on_a_gpu(self):
        if jax.default_backend() == "cpu":
            pytest.skip("needs a GPU")
        self.check_on_gpu(jax.device_put)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_spread_over_cpus_is_measured_exactly_without_gathering(layout, monkeypatch):
    array = normal(40, 14) * np.arange(14, dtype=np.float32)
    tensor = spread(array, layout)
    monkeypatch.delattr(ArrayImpl, "_value")  # which gathers
    reading = Meter().measure(tensor, -1)
    assert_close(reading, array, -1)
    assert not reading.sampled_from


@pytest.mark.parametrize("layout", ["columns", "replicated"])
def test_shards_are_reduced_on_their_own_devices(layout):
    array, meter = normal(40, 14), Meter(on_device=True)
    tensor = spread(array, layout)
    with (
        jax.set_mesh(tensor.sharding.mesh),
        jax.transfer_guard_device_to_device("disallow_explicit"),
    ):
        reading = meter.measure(tensor, -1)
        meter.collect()
    assert_statistics(reading, array, 1e-5)
    assert_units(reading, array, -1, 1e-5)


@BOTH_PATHS
@pytest.mark.parametrize(
    ("first", "then"), [("columns", "columns"), ("replicated", "rows"), (None, "both")]
)
def test_the_update_of_a_spread_weight(first, then, on_device):
    before, after = normal(40, 14).round(), normal(40, 14, seed=1).round()
    meter = Meter(on_device)
    kept = meter.keep(spread(before, first) if first else jax.numpy.asarray(before))
    reading = meter.change(spread(after, then), kept)
    meter.collect()
    assert_statistics(reading, after - before, 1e-5)
    assert (reading.dtype, reading.sampled_from) == ("float32", 0)


def test_a_full_block_is_reduced_in_bounded_memory():
    shapes = [((64, 1 << 16), "f4"), ((64, 64), "i4"), ((64, 2), "f4")]
    stage = Meter._ops.compile(reduction.reduce_whole)
    program = stage.lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 128e6


def test_large_shards_are_sampled():
    before, meter = normal(600, 512), Meter()
    reading = meter.change(spread(before + 1, "rows"), meter.keep(spread(before, "rows")))
    assert reading["count"] < reading.sampled_from == before.size
    assert reading["mean"] == pytest.approx(1)
