import contextlib

import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from layerboard.backends.device import reduction
from layerboard.backends.jax.meter import Meter
from layerboard.backends.jax.ops import PAGE, JaxOps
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

    def test_a_new_shape_compiles_its_copy_and_nothing_else(self, compiled):
        def compiled_by(weights, outputs, put=self.tensor):
            weights, outputs = (
                [put(normal(*each)) for each in all_] for all_ in (weights, outputs)
            )
            meter = Meter(on_device=True)
            compiled.clear()
            for weight in weights:
                meter.measure(weight)
                meter.change(weight, meter.keep(weight))
            for output in outputs:
                meter.measure(output, -1)
            meter.collect()
            return sorted(compiled)

        weights, outputs = [(101,), (3, 1001)], [(5, 11), (901, 11)]
        compiled_by(weights, outputs)
        assert not compiled_by(weights, outputs)
        assert not compiled_by(weights * 9, outputs[::-1] * 2)
        assert not compiled_by(weights, outputs, put=jax.device_put)  # not committed to a device
        assert compiled_by([(102,), (3, 1002)], [(6, 12)]) == ["jit(_copy)"] * 3
        assert compiled_by([], [(1902, 12)]) == ["jit(_glance)", "jit(_piece)"]

    def test_results_run_on_from_page_to_page(self):
        arrays = [normal(1, 7001, seed=seed) for seed in range(5)]
        meter = Meter(on_device=True)
        readings = [meter.measure(self.tensor(each), 1) for each in arrays]
        meter.collect()
        for reading, array in zip(readings, arrays, strict=True):
            assert np.frombuffer(reading.units).tolist() == array[0].tolist() * 2
            assert reading["max"] == array.max()

    def test_a_tensor_beyond_32_bit_indices_can_be_traced(self):
        huge = jax.ShapeDtypeStruct((16, 4096, 50_257), jax.numpy.bfloat16)
        program = jax.make_jaxpr(lambda x: Meter._ops.pick(x, np.array([[huge.size - 1]])))(huge)
        assert {15, 4095, 50_256} <= {each.item() for each in program.consts}

    def test_the_checks_that_a_user_has_turned_on_pass_us_by(self):
        tensors, meter = [self.tensor(normal(9000)), self.tensor(normal(20, 7))], Meter(True)
        with (
            jax.debug_nans(True),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
            jax.transfer_guard("disallow"),
        ):
            readings = [meter.measure(each, -1) for each in tensors]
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


@pytest.mark.parametrize(
    ("layout", "rows"), [("columns", 40), ("replicated", 40), ("columns", 1200)]
)
def test_shards_are_counted_exactly_on_their_own_devices(layout, rows, monkeypatch):
    array, meter = normal(rows, 14) * np.arange(14, dtype=np.float32), Meter(on_device=True)
    tensor, moved, move = spread(array, layout), [], JaxOps.move
    monkeypatch.setattr(JaxOps, "move", lambda *args: moved.append(args[1]) or move(*args))
    with jax.set_mesh(tensor.sharding.mesh), TestContract().transfers(monkeypatch) as transfers:
        reading = meter.measure(tensor, -1)
        assert not transfers
        meter.collect()
    assert len(transfers) == 1
    assert_close(reading, array, -1)
    # Only bodies and pages of results pass between devices.
    between = [each for each in jax.tree.leaves(moved) if isinstance(each, jax.Array)]
    assert all(each.shape == (PAGE,) or each.shape[1:] == (1,) for each in between)


def test_a_shard_of_nan_or_zeros_has_its_place_in_the_common_buckets():
    for blank in (np.nan, 0):
        array, meter = normal(40, 14) + 9, Meter(on_device=True)
        array[:, :7] = blank
        reading = meter.measure(spread(array, "columns"))
        meter.collect()
        assert_close(reading, array)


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
    assert_close(reading, after - before)
    assert (reading.dtype, reading.sampled_from) == ("float32", 0)


def test_a_full_block_is_reduced_in_bounded_memory():
    shapes = [((64, 1 << 16), "f4"), ((64, 64), "i4"), ((64, 3), "f4")]
    ops = Meter._ops

    def reduce(block, *rest):
        frame, sums, body = reduction.survey(ops, block, *rest)
        return reduction.find_result(ops, block, frame, sums, body)

    program = jax.jit(reduce).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 128e6


def test_large_shards_are_sampled():
    before, meter = normal(600, 512), Meter()
    reading = meter.change(spread(before + 1, "rows"), meter.keep(spread(before, "rows")))
    assert reading["count"] < reading.sampled_from == before.size
    assert reading["mean"] == pytest.approx(1)


def test_a_traced_array_gets_a_clear_error():
    with pytest.raises(TypeError, match="has no values yet"):
        jax.jit(Meter().measure)(np.ones(3))


@pytest.mark.parametrize("on_device", [False, True])
def test_a_spread_weight_of_another_shape_is_refused(on_device):
    meter = Meter(on_device)
    kept = meter.keep(spread(normal(8, 16), "rows"))
    with pytest.raises(ValueError, match=r"from float32\[8, 16\] to float32\[128\]"):
        meter.change(jax.numpy.asarray(normal(128)), kept)
