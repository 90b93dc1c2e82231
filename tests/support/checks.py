"""Comparing what was logged with the values themselves."""

import numpy as np
import pytest


def assert_logged(run, tag, step, values, tolerance=1e-5):
    """The statistics and histogram of `tag` at `step` are those of `values`.

    `tolerance` is relative to the largest magnitude.
    """
    values = np.asarray(values, np.float64).ravel()
    stats = run.stats[tag]
    assert step in stats.steps, f"{tag} has steps {stats.steps}"
    at = list(stats.steps).index(step)
    slack = tolerance * np.abs(values).max()
    assert stats.count[at] == values.size, tag
    for name in ("min", "max", "mean", "std"):
        expected = getattr(values, name)()
        assert getattr(stats, name)[at] == pytest.approx(expected, abs=slack), f"{name} of {tag}"
    norm = pytest.approx(np.linalg.norm(values), abs=slack * values.size**0.5)
    assert stats.norm[at] == norm, f"norm of {tag}"
    histograms = run.histograms[tag]
    assert_histogram(histograms.buckets[list(histograms.steps).index(step)], values, tolerance)


def assert_histogram(buckets, values, tolerance=1e-6):
    """The buckets are in order, span the values, and count each of them."""
    values = np.sort(np.asarray(values, np.float64).ravel())
    left, right, counts = np.asarray(buckets, np.float64).T
    slack = max(tolerance, 1e-6) * np.abs(values).max()
    assert np.isfinite(buckets).all()
    assert (left <= right).all()
    assert (left[1:] == right[:-1]).all()
    assert counts.sum() == values.size
    assert left[0] == pytest.approx(values[0], abs=slack)
    assert right[-1] == pytest.approx(values[-1], abs=slack)


def assert_buckets_are_exact(buckets, values, tolerance=1e-6):
    """Each value is counted in the bucket that holds it. Not so where micro-batches were merged."""
    assert_histogram(buckets, values, tolerance)
    values = np.sort(np.asarray(values, np.float64).ravel())
    _, right, counts = np.asarray(buckets, np.float64).T
    slack = tolerance * np.abs(values).max()
    assert (counts.cumsum() >= np.searchsorted(values, right - slack, "left")).all()
    assert (counts.cumsum() <= np.searchsorted(values, right + slack, "right")).all()


def assert_identical(first, second):
    """Two sequences of arrays are equal bit for bit."""
    for one, other in zip(first, second, strict=True):
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()
