import contextlib
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from layerboard.backends.device import batches
from layerboard.backends.torch.meter import Meter, to_numpy
from layerboard.stats import plan
from layerboard.stats.reading import merge
from layerboard.stats.sampling import MOST_KEPT, update_stride
from tests.core.stats_support import assert_statistics
from tests.devices.contract import BOTH_PATHS, MeterContract, assert_close, normal

REAL_BLOCK = batches.BLOCK
_READS = {"numpy", "item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__array__"}
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Reads(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _READS:
            self.seen.append(function)
        return function(*args, **kwargs or {})


class Launches(TorchDispatchMode):
    """The operations that would run a kernel on a GPU, and the most values that one made."""

    def __init__(self):
        self.seen, self.largest = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view and isinstance(result, torch.Tensor) and not result.is_sparse:
            self.seen.append(operation)
            self.largest = max(self.largest, result.numel())
        assert not _WAITS & set(operation.tags), f"{operation} would wait for the device"
        return result


@pytest.fixture(autouse=True)
def _deterministic():
    # The public switch also loads the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


def measured(tensor, on_device, axis=None):
    meter = Meter(on_device)
    reading = meter.measure(tensor, axis)
    meter.collect()
    return reading


class TestContract(MeterContract):
    Meter = Meter

    def tensor(self, array):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
        return bits.view(getattr(torch, array.dtype.name))

    def overwrite(self, tensor):
        tensor.zero_()

    @contextlib.contextmanager
    def transfers(self, monkeypatch):
        with Reads() as reads, Launches():
            yield reads.seen

    @pytest.mark.gpu
    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_on_a_gpu(self):
        self.check_on_gpu(lambda array: self.tensor(array).cuda())

    @pytest.mark.gpu
    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_a_gpu_is_not_waited_for(self):
        tensors = [torch.randn(shape, device="cuda") for shape in [(9, 9)] * 200 + [(5000, 1000)]]
        meter = Meter()
        for each in tensors[-2:]:  # the kernels' self-check waits, once
            measured(each, False, -1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            readings = [meter.measure(each, -1) for each in tensors]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        meter.collect()
        assert readings[-1]["max"] == tensors[-1].max().item()


@pytest.mark.parametrize(("sizes", "blocks"), [((64, 4096) * 400, 2), ((768 * 768,) * 7, 1)])
def test_tensors_share_their_launches(sizes, blocks, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK", REAL_BLOCK)
    meter, tensors = Meter(on_device=True), [torch.ones(size) for size in sizes]
    with Launches() as launches:
        readings = [meter.measure(each) for each in tensors]
        meter.collect()
    assert len(launches.seen) <= len(tensors) + 190 * blocks
    assert [each["norm"] for each in readings] == list(np.sqrt(sizes))


def test_device_memory_is_bounded_whatever_the_layout():
    array = normal(32, 16, 16, 16)
    weight = torch.from_numpy(array).to(memory_format=torch.channels_last)
    meter = Meter(on_device=True)
    with Launches() as launches:
        reading = meter.measure(weight, 1)
    assert launches.largest <= batches.BLOCK
    with Launches() as launches:
        meter.change(weight, meter.keep(weight))
    assert launches.largest <= MOST_KEPT
    meter.collect()
    assert_close(reading, array, 1)


@BOTH_PATHS
def test_channels_last_weights_keep_the_same_bounded_sample(on_device):
    before, after = normal(256, 64, 8, 8), normal(256, 64, 8, 8, seed=1)
    weight = torch.from_numpy(before).to(memory_format=torch.channels_last)
    meter = Meter(on_device)
    tracemalloc.start()
    with Launches() as launches:
        reading = meter.change(torch.from_numpy(after), meter.keep(weight))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    meter.collect()
    assert launches.largest <= MOST_KEPT
    assert peak < before.nbytes
    moved = (after - before).ravel()[:: update_stride(before.size)]
    assert reading["mean"] == pytest.approx(moved.mean(), abs=1e-6)


def test_an_ordinary_cpu_tensor_costs_no_torch_operation():
    assert plan.kernel
    meter, weight = Meter(), torch.nn.Parameter(torch.ones(8, 8, dtype=torch.bfloat16))
    with Reads() as reads, Launches() as launches:
        readings = meter.measure(weight[4:], 1), meter.change(weight, meter.keep(weight))
    assert not reads.seen + launches.seen
    assert (readings[0]["count"], readings[1]["zeros"]) == (32, 64)


@BOTH_PATHS
def test_shards_count_into_common_buckets(on_device):
    array, meter = normal(9000), Meter(on_device)
    shards = torch.from_numpy(array).split([8000, 999, 1, 0])
    parts = [meter.count(shard, -1.5, 1.5) for shard in shards]
    meter.collect()
    whole = merge(parts)
    assert (whole["low"], whole["high"]) == (-1.5, 1.5)
    assert_close(whole, array)


@BOTH_PATHS
@pytest.mark.parametrize(("rows", "lookups"), [(10**9, [7] * 4), (3, [2, 0, 1, 1, 2]), (5, [])])
def test_a_sparse_gradient_is_summed_without_waiting_or_densifying(rows, lookups, on_device):
    indices = torch.tensor([lookups], dtype=torch.long)
    gradient = torch.sparse_coo_tensor(
        indices, torch.ones(len(lookups), 2), (rows, 2), check_invariants=True
    )
    meter = Meter(on_device)
    with Launches() as launches:
        reading = meter.measure(gradient)
    meter.collect()
    sums = np.unique(lookups, return_counts=True)[1].repeat(2)
    assert launches.largest <= 10
    assert not gradient.is_coalesced() or not lookups
    assert (reading["count"], reading["zeros"]) == (2 * rows, 2 * rows - len(sums))
    assert (reading["min"], reading["max"]) == (rows == 3, sums.max(initial=0))
    assert reading["norm"] == pytest.approx(np.linalg.norm(sums))


@BOTH_PATHS
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_buckets_of_a_sparse_gradient_are_exact(sign, on_device):
    array = np.zeros((100, 50), np.float32)
    array[:30] = sign * (5 + normal(30, 50))
    assert_close(measured(torch.from_numpy(array).to_sparse(1), on_device), array)


KINDS = {
    "in a graph": lambda x: x.requires_grad_() * 1,
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "bsr": lambda x: x.to_sparse_bsr((1, 2)),
    "mkldnn": lambda x: x.to_mkldnn(),
    "complex": lambda x: torch.view_as_complex(x.view(3, 2, 2)),
    "conjugate": lambda x: torch.view_as_complex(x.view(6, 2) * torch.tensor([1, -1])).conj(),
    "negated": lambda x: torch._neg_view(-x),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
    "nested": lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
    "unaligned": lambda x: torch.frombuffer(
        bytearray(b"-" + x.numpy().tobytes()), dtype=x.dtype, offset=1
    ),
}


@BOTH_PATHS
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_other_kinds_of_tensor_are_measured_by_their_values(make, on_device):
    array = np.arange(-3, 9, dtype=np.float32).reshape(3, 4).clip(0)
    assert_statistics(measured(make(torch.tensor(array)), on_device, -1), array, 1e-5)


def test_tensors_without_values_get_a_clear_error():
    freed = torch.ones(100)[10:]
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = torch.ones(3)
    meter = Meter()
    for use in (meter.measure, meter.keep):
        for tensor, cause in [
            (torch.ones(3, device="meta"), "meta device has no values"),
            (freed, "has been freed"),
            (fake, "cannot read the values of a FakeTensor"),
        ]:
            with pytest.raises(TypeError, match=cause):
                use(tensor)
        with pytest.raises(TypeError, match="cannot read the values"):
            torch.vmap(use)(torch.ones(2, 3))


def test_flushing_subnormals_to_zero_breaks_nothing():
    tiny = [torch.linspace(-1, 1, 999, dtype=torch.float64) * scale for scale in (1e-310, 1e-307)]
    tiny += [torch.linspace(-1e-39, 2e-38, 999), torch.linspace(0, 1e-6, 999).half()]
    torch.set_flush_denormal(True)
    try:
        with warnings.catch_warnings(), np.errstate(all="raise"):
            warnings.simplefilter("error")
            readings = [measured(each, path) for path in (False, True) for each in tiny]
            readings.append(merge(readings[:3]))
    finally:
        torch.set_flush_denormal(False)
    for reading in readings:
        assert reading["buckets"].sum() == reading["count"]
        assert np.isfinite(np.frombuffer(reading.row)).all()
    assert readings[3]["max"] == tiny[3].max().item() > 0


def test_to_numpy_widens_what_numpy_lacks():
    tensor = torch.tensor([0, 2e5], requires_grad=True).bfloat16()
    assert to_numpy(tensor).tolist() == to_numpy(tensor.to_sparse()).tolist() == [0, 199_680]


def test_work_stays_on_the_stream_that_made_the_tensor(monkeypatch):
    """A CPU has streams in name only, which is enough to see where each operation would run."""
    made_on, waits = {}, []

    class SameStream(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            stream, result = torch.cpu.current_stream(), operation(*args, **kwargs or {})
            for each in tree_leaves(args):
                maker = made_on.get(id(each), (stream,))[0]
                assert maker is stream or (stream, maker) in waits, operation
            made_on.update({id(e): (stream, e) for e in tree_leaves(result) if torch.is_tensor(e)})
            return result

    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda *pair: waits.append(pair))
    meter, side, last = Meter(on_device=True), torch.cpu.Stream(), torch.cpu.Stream()
    with SameStream():
        with torch.cpu.stream(side):
            readings = [meter.measure(torch.ones(9, 9), 1)]
            kept = meter.keep(torch.ones(9))
        readings.append(meter.measure(torch.full((9, 9), 2.0), 1))
        with torch.cpu.stream(last):
            readings.append(meter.change(torch.full((9,), 4.0), kept))
        meter.collect()
    assert waits == [(last, side)]
    assert [each["mean"] for each in readings] == [1, 2, 3]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("size", [100, 1 << 20])
def test_a_tensor_from_a_busy_stream_is_read_when_it_is_ready(size):
    meter = Meter()
    measured(torch.ones(size, device="cuda"), False)  # the self-check would wait
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        kept = meter.keep(tensor := torch.full((size,), 3.0, device="cuda"))
        reading = meter.measure(tensor)
    update = meter.change(torch.full((size,), 4.0, device="cuda"), kept)
    meter.collect()
    assert (reading["min"], reading["max"], update["min"], update["max"]) == (3, 3, 1, 1)
