"""The Triton kernels against the NumPy reference, and against exact arithmetic."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from layerboard.backends.torch.fused import batches, jobs
from layerboard.backends.torch.meter import Meter
from layerboard.stats import host
from layerboard.stats.reading import merge
from layerboard.stats.sampling import update_stride
from layerboard.stats.units import summarize
from tests.core.stats_support import (
    DISTRIBUTIONS,
    KERNEL_DTYPES,
    arrays,
    assert_buckets,
    assert_statistics,
    assert_units,
    seeded,
    sparse,
)
from tests.devices.contract import RANDOM, assert_close, assert_same_body, normal
from tests.triton.helpers import DEVICE, measured, tensor_of

FLOAT8S = [getattr(ml_dtypes, f"float8_{each}") for each in ("e4m3fn", "e5m2", "e4m3fnuz")]


@pytest.fixture(autouse=True)
def _a_program_for_each_tile(monkeypatch):
    """Small tensors then need several programs, as large ones do."""
    monkeypatch.setattr(jobs, "FEWEST_TILES", 1)
    jobs.layout_of.cache_clear()
    yield
    jobs.layout_of.cache_clear()


def check(drawn, axes=None):
    axes = axes or [None] * len(drawn)
    readings = measured(list(map(tensor_of, drawn)), axes)
    for reading, array, axis in zip(readings, drawn, axes, strict=True):
        assert reading.dtype == array.dtype.name
        assert_close(reading, array, axis)
        assert_same_body(reading, array)


def test_any_tensors_match_the_reference():
    @seeded(15)
    @given(st.lists(arrays([*KERNEL_DTYPES, *FLOAT8S]), min_size=2, max_size=4), st.integers(0, 2))
    def check_drawn(drawn, axis):
        check(drawn, [axis % each.ndim if each.ndim > 1 else None for each in drawn])

    check_drawn()


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1000, 3e38])
def test_every_distribution_at_every_magnitude(scale):
    drawn = [narrow(draw(RANDOM(0), 3000) * scale) for draw in DISTRIBUTIONS.values()]
    for reading, array in zip(measured(list(map(tensor_of, drawn))), drawn, strict=True):
        assert_statistics(reading, array, 1e-4)
        assert_buckets(reading, array, 1e-5)
        if scale > 1e-38:  # a subnormal end of the body has few digits
            assert_same_body(reading, array)


def narrow(values):
    return values.clip(-3.4e38, 3.4e38).astype(np.float32)


def test_among_many_zeros_the_buckets_span_all_but_the_outliers():
    outliers = [[1e4], [-3e38], [1e4, -1e9], [1e6, np.nan, -np.inf]]
    drawn = [sparse(5000, 0.03, each) for each in outliers]
    for reading, array in zip(measured(list(map(tensor_of, drawn))), drawn, strict=True):
        ordinary = array[abs(array) < 100]
        assert (reading["low"], reading["high"]) == (ordinary.min(), ordinary.max())
        assert_close(reading, array)


def test_values_that_the_probe_does_not_foresee():
    far, huge, spoiled = normal(3, 4096)
    far[:2048], far[2048:] = 0, 1 + 1e-6 * far[2048:]
    huge[1] = 1e30
    spoiled = 1e20 + 1e15 * spoiled
    spoiled[RANDOM(0).random(4096) < 0.998] = np.nan
    check([far, huge, spoiled])


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_keeps_its_range_and_precision(scale):
    array = RANDOM(0).normal(1, 1e-12, 3000) * scale
    (reading,) = measured([tensor_of(array)])
    assert_statistics(reading, array)
    assert_buckets(reading, array)


@pytest.mark.parametrize("dtype", [*FLOAT8S, np.int8, np.uint8])
def test_every_value_of_a_byte(dtype):
    check([np.arange(256, dtype=np.uint8).view(dtype)])


def test_odd_tensors():
    check([np.array(2.5, np.float32), np.full(20, np.nan, np.float32), np.arange(9) % 3 == 0])
    check([np.arange(-9, 3000), np.zeros((0, 3), np.float32)])


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.permute(3, 1, 0, 2),
    "sliced": lambda x: x[:, 1:, ::2, 3:-1:3],
    "in vectors": lambda x: x[:, :, 1:, 8:],
    "expanded": lambda x: x[:1, :, :1].expand(2, -1, 3, -1),
    "one unit": lambda x: x[:, :1, :, :1],
}


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_with_units_along_any_axis(arrange):
    tensor = arrange(tensor_of(normal(2, 18, 3, 136).clip(-1).astype(np.float16)))
    array, axes = tensor.cpu().numpy(), [None, 1, 3]
    for reading, axis in zip(measured([tensor] * 3, axes), axes, strict=True):
        assert_close(reading, array, axis)
        assert_same_body(reading, array)


def test_units_over_many_programs_stay_identical():
    array = np.tile(normal(16 * 34, 1), 3)
    array[:, 2] = 0
    (reading,) = measured([tensor_of(array)], [1])
    assert_units(reading, array, 1, 1e-5)
    (units,) = summarize([reading.units])
    assert (units["distinct_units"], units["silent_units"]) == (2, 1)


def test_offsets_beyond_32_bits():
    # Pages that are never touched take no memory.
    room = torch.empty(2**32 + 2**20, dtype=torch.uint8, device=DEVICE)
    array = RANDOM(0).integers(1, 200, (2, 17, 8)).astype(np.uint8)
    views = [room.as_strided(array.shape, (2**31 + 8, 2**27, 1))]
    views.append(room.as_strided(array.shape, (8, 2**28, 1), 1024))
    views.append(room.as_strided(array.shape[::-1], (2**29 + 2**26, 2, 1), 4096).permute(2, 1, 0))
    for each in views:
        each.copy_(tensor_of(array))
    for reading, axis in zip(measured(views, [1, None, 2]), [1, None, 2], strict=True):
        assert_close(reading, array, axis)


@pytest.mark.parametrize(("shape", "axis"), [((2**33 + 5,), None), ((2**21, 16384), 1)])
def test_the_programs_of_a_huge_tensor_cover_it(shape, axis):
    strides = torch.empty(shape, device="meta").stride()
    tiling = jobs.layout_of(shape, strides, axis).tiling
    assert tiling.programs <= jobs.MOST_PROGRAMS
    assert tiling.rows * tiling.columns * tiling.planes - tiling.short == np.prod(shape)
    assert tiling.programs * tiling.share * jobs.TILE_ROWS * jobs.TILE_COLUMNS >= np.prod(shape)


@pytest.mark.parametrize("most_copied", [0, 1 << 16])
def test_a_tensor_is_captured_as_it_is_when_measured(most_copied, monkeypatch):
    monkeypatch.setattr(batches, "MOST_COPIED", most_copied)
    meter, readings = Meter(), []
    for seed in range(2):  # the second is described by the first's table
        readings.append(meter.measure(tensor := tensor_of(normal(20, 7, seed=seed)), -1))
        tensor.zero_()
    meter.collect()
    for seed, reading in enumerate(readings):
        assert_close(reading, normal(20, 7, seed=seed), -1)


def test_shards_count_into_common_buckets():
    array, meter = normal(3000), Meter()
    parts = [meter.count(each, -1.5, 1.5) for each in tensor_of(array).split([2000, 999, 1, 0])]
    meter.collect()
    whole = merge(parts)
    assert (whole["low"], whole["high"]) == (-1.5, 1.5)
    assert_close(whole, array)


def test_a_sparse_gradient():
    array, meter = np.zeros((100, 50), np.float32), Meter()
    array[:30] = 5 + normal(30, 50)
    reading = meter.measure(tensor_of(array).to_sparse(1))
    meter.collect()
    assert_close(reading, array)


@pytest.mark.parametrize("shape", [(20, 7), (300, 256)])
def test_updates(shape):
    before, after, meter = normal(*shape), normal(*shape, seed=1), Meter()
    reading = meter.change(tensor_of(after), meter.keep(tensor_of(before)))
    meter.collect()
    expected = host.measure((after - before).ravel()[:: update_stride(before.size)])
    for name in ("count", "min", "max", "mean", "std", "norm"):
        assert reading[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-7), name
