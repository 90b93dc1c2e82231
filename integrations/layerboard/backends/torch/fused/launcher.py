"""Running the kernels on tensors of one device and dtype. Triton is loaded on the first use."""

import contextlib
import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerboard.backends.device.reduction import Given
from layerboard.backends.torch import streams
from layerboard.backends.torch.fused import jobs
from layerboard.backends.torch.fused.jobs import ROW_WIDTH, Layout, Place
from layerboard.backends.torch.ops import wide
from layerboard.model.arrays import Array
from layerboard.stats.reading import ROW, Reading, finite_count, quietly


class Variant(NamedTuple):
    """All that the kernels are compiled anew for."""

    dtype: torch.dtype
    has_vectors: bool


class Job(NamedTuple):
    tensor: Tensor
    axis: int | None
    given: Given
    layout: Layout
    reading: Reading

    @property
    def variant(self) -> Variant:
        is_aligned = self.tensor.data_ptr() % 16 == 0
        return Variant(self.tensor.dtype, self.layout.has_vectors and is_aligned)


class Launch(NamedTuple):
    """The results on their device, and each reading with the number of its units."""

    results: Tensor
    readings: list[tuple[Reading, int]]


def job_for(tensor: Tensor, axis: int | None, given: Given, dtype: str) -> Job | None:
    """None for what the kernels cannot read: they trust an address, and a wrong one is fatal."""
    try:
        if type(tensor) is not Tensor or not tensor.numel() or not tensor.data_ptr():
            return None
    except RuntimeError:  # inside a function transform
        return None
    if tensor.data_ptr() % tensor.element_size():
        return None
    layout = jobs.layout_of(tuple(tensor.shape), tensor.stride(), axis)
    return layout and Job(tensor, axis, given, layout, Reading(dtype))


def launch(group: Sequence[Job], variant: Variant) -> Launch:
    """On the current stream, in three launches. Nothing waits for the device."""
    address, device = group[0].tensor.data_ptr(), group[0].tensor.device
    table = np.empty((len(group), jobs.WIDTH), np.int64)
    programs = sum(job.layout.tiling.programs for job in group)
    program, result, note = 0, 0, jobs.NOTES * programs
    for row, job in zip(table, group, strict=True):
        tiling = job.layout.tiling
        row[: jobs.GIVEN] = Place(job.tensor.data_ptr() - address, program, result, note)
        row[jobs.GIVEN : jobs.TILING].view(np.float64)[:] = job.given
        row[jobs.TILING :] = job.layout.numbers
        program += tiling.programs
        result += ROW_WIDTH + 2 * tiling.units
        note += 2 * tiling.units * tiling.splits
    stream = streams.current(device)
    # A lone job does not hold its address, so serves every tensor of its layout.
    is_alone = len(group) == 1
    uploaded = _kept(table.tobytes(), device, stream) if is_alone else streams.upload(table, device)
    notes, results = (torch.empty(n, dtype=torch.float64, device=device) for n in (note, result))
    arguments = address, uploaded, len(group), _codes(variant.dtype, device, stream), notes, results
    run_kernels(programs, arguments, variant, device)
    return Launch(results, [(job.reading, job.layout.tiling.units) for job in group])


@quietly  # for the interpreter, which computes in NumPy
def run_kernels(programs: int, arguments: Any, variant: Variant, device: torch.device) -> None:
    kernels = importlib.import_module("layerboard.backends.torch.fused.kernels")
    if (device.type == "cpu") != kernels.IS_INTERPRETED:
        raise RuntimeError("TRITON_INTERPRET=1 must be set for CPU tensors, and only for them")
    # Triton launches on the current device, whichever holds the tensors.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for kernel in (kernels.survey, kernels.settle, kernels.count):
            kernel[(programs,)](*arguments, *constants(kernels, variant), num_warps=kernels.WARPS)


def constants(kernels: Any, variant: Variant) -> tuple[Any, bool]:
    name = "uint8" if variant.dtype.itemsize == 1 else str(variant.dtype).removeprefix("torch.")
    return getattr(kernels.tl, name), variant.has_vectors


def fill(launches: Sequence[Launch]) -> None:
    """Complete the readings, with one transfer."""
    numbers, start = streams.download(torch.cat([each.results for each in launches])), 0
    for reading, units in (pair for each in launches for pair in each.readings):
        middle, end = start + ROW_WIDTH, start + ROW_WIDTH + 2 * units
        _fill(reading, numbers[start:middle].view(ROW)[0], numbers[middle:end])
        start = end


def _fill(reading: Reading, row: Any, units: Array) -> None:
    if not (finite := finite_count(row)):
        row["norm"] = 0
        for field in ("min", "max", "mean", "std", "low", "high"):
            row[field] = np.nan
    reading.row = row.tobytes()
    if len(units) and finite == row["count"]:
        reading.units = units.tobytes()


# These two are kept for each stream, as another might read them before they have arrived.


@lru_cache(maxsize=1024)
def _kept(table: bytes, device: torch.device, stream: streams.Stream) -> Tensor:
    return streams.upload(np.frombuffer(table, np.int64).copy(), device)


@lru_cache(maxsize=256)
def _codes(dtype: torch.dtype, device: torch.device, stream: streams.Stream) -> Tensor:
    """The value of each byte, if a byte is a value."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    if dtype.itemsize == 1 and dtype is not torch.bool:
        codes = codes.view(dtype)
    return streams.upload(codes.to(wide(dtype)).numpy(), device)
