"""Holding the kernels to the plain path on this very device, before any result is trusted."""

import numpy as np
import torch
from torch import Tensor

from layerboard.backends.device.batches import Batches
from layerboard.backends.device.reduction import Given
from layerboard.backends.torch.fused import launcher
from layerboard.backends.torch.fused.launcher import Variant
from layerboard.backends.torch.ops import TorchOps
from layerboard.model.arrays import Array
from layerboard.stats.reading import ROW, Reading, edges, quietly

_EXACT = ("count", "zeros", "nan", "inf", "min", "max")
_CLOSE = ("mean", "std", "norm", "low", "high")
_TOLERANCE = 1e-3


class Mismatch(Exception):
    pass


def check(device: torch.device, variant: Variant) -> None:
    """Compiles the variant, and waits for the device. Raises `Mismatch`, or what Triton does."""
    cases, plain = _awkward(variant), Batches(TorchOps(), device)
    found = (launcher.job_for(each.to(device), axis, Given(), "") for each, axis in cases)
    group = [job for job in found if job]
    launcher.fill([launcher.launch(group, variant)])
    expected = [plain.measure([job.tensor], "", job.axis, Given())[0] for job in group]
    plain.collect()
    for job, other, (tensor, _) in zip(group, expected, cases, strict=True):
        if wrong := _first_difference(job.reading, other, tensor.double().numpy()):
            raise Mismatch(f"its self-check on {variant.dtype} differs in the {wrong}")


def _awkward(variant: Variant) -> list[tuple[Tensor, int | None]]:
    """Ragged tiles, several programs, units along either axis, zeros, an outlier and NaN."""
    random = np.random.default_rng(0)
    shape = (2, 35, 136 if variant.has_vectors else 131)
    dense = random.normal(40, 3, shape).astype(np.float32)
    sparse = (random.uniform(1, 2, 17 * 2048 + 8) * (random.random(17 * 2048 + 8) < 0.03)).astype(
        "f4"
    )
    sparse[7] = 120
    if variant.dtype.is_floating_point:
        sparse[[7, 8, -2, -1]] = 400, np.nan, np.inf, -np.inf
    one, other = (torch.from_numpy(each).to(variant.dtype) for each in (dense, sparse))
    return [(one, 2), (one.permute(2, 1, 0), 1), (other, None)]


@quietly
def _first_difference(reading: Reading, expected: Reading, values: Array) -> str | None:
    slack = _TOLERANCE * expected["std"]
    for field in (*_EXACT, *_CLOSE):
        allowed = 0 if field in _EXACT else slack + 1e-5 * abs(expected[field])
        if not abs(reading[field] - expected[field]) <= allowed:
            return field
    units, others = (np.frombuffer(each.units or b"") for each in (reading, expected))
    if units.shape != others.shape or not np.allclose(units, others, 1e-5, slack):
        return "units"
    # Rounding may put the values that lie on an edge on either side of it.
    ordered, tops = (
        np.sort(values[np.isfinite(values)]),
        edges(np.frombuffer(reading.row, ROW))[0, 1:],
    )
    fewest, most = ordered.searchsorted(tops - slack), ordered.searchsorted(tops + slack, "right")
    counts = reading["buckets"].cumsum()
    is_right = counts[-1] == len(ordered) and ((fewest <= counts) & (counts <= most)).all()
    return None if is_right else "buckets"
