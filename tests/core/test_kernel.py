"""The C kernel against the NumPy reference. These tests fail if the kernel was not built."""

import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerboard.stats import _kernel, host, plan, reference
from layerboard.stats.plan import Plan
from layerboard.stats.reading import BUCKETS, bucket_of, scale_for, stack
from layerboard.stats.sampling import update_stride
from tests.core.stats_support import (
    KERNEL_DTYPES,
    arrays,
    as_float64,
    assert_buckets,
    assert_units,
    row_of,
    seeded,
)

# A processor that lacks one of these steps down to the next.
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
RANDOM = np.random.default_rng


@pytest.fixture(autouse=True, params=INSTRUCTION_SETS)
def _instruction_set(request, monkeypatch):
    monkeypatch.setattr(plan, "kernel", _kernel)
    before = _kernel.instruction_set()
    chosen = _kernel.instruction_set(request.param)
    assert chosen in INSTRUCTION_SETS[INSTRUCTION_SETS.index(request.param) :]
    yield
    _kernel.instruction_set(before)
    plan.plan_for.cache_clear()


def plan_of(array, axis=None):
    return Plan(array.shape, array.dtype.name, axis)


def assert_same_as_reference(reading, array):
    expected = reference.measure_row(array)
    if reading is None:
        ranges = (expected["min"], expected["max"]), (expected["low"], expected["high"])
        assert any(scale_for(*each) != 1 for each in ranges), "declined without cause"
        return
    row = row_of(reading)
    for name in ("count", "zeros", "nan", "inf", "min", "max"):
        np.testing.assert_equal(row[name], expected[name], name)
    for name in ("mean", "std", "norm", "low", "high"):
        slack = 1e-11 * np.nan_to_num(expected["std"])
        np.testing.assert_allclose(row[name], expected[name], 1e-14, slack, err_msg=name)
    within = reference.measure_row(array, body=(row["low"], row["high"]))
    assert list(row["buckets"]) == list(within["buckets"])


@seeded(200)
@given(arrays(KERNEL_DTYPES, sizes=(1, 2, 3, 7, 16, 33, 41)), st.sampled_from([None, 0, 1, -1]))
def test_measure(array, axis):
    reading = plan_of(array, axis).measure(array)
    assert_same_as_reference(reading, array)
    if reading and axis is not None and array.ndim > 1:
        assert_units(reading, array, axis)


@seeded(60)
@given(arrays(KERNEL_DTYPES, sizes=(1, 5, 33, 53)))
def test_change(before):
    after, stride = np.roll(before, 1), update_stride(before.size)
    kept = plan_of(before).keep(before)
    assert kept[1] == before.ravel()[::stride].tobytes()
    with np.errstate(all="ignore"):
        moved = as_float64(after) - as_float64(before)
    sample = moved if stride == 1 else moved.ravel()[::stride]
    assert_same_as_reference(plan_of(after).change(after, kept), sample)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[2:])
def test_every_16_bit_value(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(2, -1).T.copy()
    assert_same_as_reference(plan_of(values).measure(values), values)
    for quarter in np.split(values[np.isfinite(as_float64(values))], 4):
        row = quarter[None]  # each value is a unit's peak, so is seen as it was decoded
        assert_units(plan_of(row, 1).measure(row), row, 1)


def test_every_length_around_a_block():
    values = RANDOM(0).normal(size=1100).astype(np.float32)
    for size in [*range(1, 70), *range(126, 131), *range(510, 515), *range(1022, 1027)]:
        array = values[:size].copy()
        assert_same_as_reference(plan_of(array).measure(array), array)


def test_counters_do_not_overflow_when_one_bucket_takes_all():
    array = np.zeros(300_000, np.float32)
    array[:2] = -1, 1
    assert_same_as_reference(plan_of(array).measure(array), array)


def test_values_on_the_edges_fall_as_in_the_reference():
    array = np.arange(-50, 350) / 10
    reading = plan_of(array).measure(array, (0.0, 30.0))
    assert list(reading["buckets"]) == [50, *[10] * 30, 50]
    assert_buckets(reading, array)


@pytest.mark.parametrize("scale", [1e-35, 1e-28, 1, 1e28, 1e35])
@pytest.mark.parametrize(
    "ends", [(0, 4.1), (-1.3, 1.3), (-3.7, 0.9), (0.999, 1.001), (1, 1 + 1e-6)]
)
def test_float32s_beside_the_edges_fall_as_in_the_reference(ends, scale):
    """Each is measured alone, since one value in doubt has its whole block redone in float64."""
    low, high = ends[0] * scale, ends[1] * scale
    places = np.arange(31)[:, None] + np.linspace(-2e-5, 2e-5, 21)
    values = np.append(low + places * (high - low) / 30, [0, -3e38, 3e38]).astype(np.float32)
    arrays = np.repeat(np.tile(values, 2), 130).reshape(-1, 130)
    arrays[len(values) :, 0] = -3e38  # the kernel takes note if nothing lies below the body
    fast = plan_of(arrays[0])
    found = stack([fast.measure(each, (low, high)) for each in arrays])["buckets"]
    buckets = bucket_of(as_float64(arrays), low, high)
    np.testing.assert_array_equal(found, [np.bincount(each, minlength=BUCKETS) for each in buckets])


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_an_array_is_read_in_place(dtype):
    array = np.ones(1 << 20, dtype)
    fast = plan_of(array)
    tracemalloc.start()
    reading = fast.measure(array.ctypes.data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reading["mean"] == 1
    assert peak < 10_000


def test_other_threads_run_meanwhile():
    array = np.ones(1 << 20, np.float32)
    fast, go, ran = plan_of(array), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only the kernel can let the other thread in
    try:
        other.start()
        go.set()
        assert any(fast.measure(array) and ran for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_wrong_arguments_raise():
    array = np.ones(4, np.float32)
    with pytest.raises(ValueError, match="not a plan"):
        _kernel.measure(array, b"", None)
    with pytest.raises(TypeError, match="expected 3"):
        _kernel.measure(array)
    with pytest.raises(ValueError, match="null"):
        plan_of(array).measure(0)
    with pytest.raises(AttributeError):
        plan_of(array).measure([1.0] * 4)
    assert plan_of(array).change(array, ((array.shape, array.dtype.name), b"short")) is None


def test_the_host_uses_the_kernel_and_says_so(monkeypatch):
    plan.plan_for.cache_clear()
    monkeypatch.delattr(reference, "measure_row")
    for dtype in KERNEL_DTYPES:
        assert host.measure(np.ones((3, 4), dtype).T)["count"] == 12
    assert host.kernel_name() == f"C kernel, {_kernel.instruction_set()}"


@pytest.mark.parametrize(("choice", "notices"), [("", 1), ("numpy", 0)])
def test_a_build_without_the_kernel_says_so_once(choice, notices):
    script = """
import sys
sys.modules["layerboard.stats._kernel"] = None
import layerboard
with layerboard.Writer("run") as writer:
    for size in (2, 3):
        writer.add_histogram("h", [1.0] * size)
"""
    environment = os.environ | {"LAYERBOARD_KERNEL": choice}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stderr.count(b"has no C kernel")) == (0, notices)
