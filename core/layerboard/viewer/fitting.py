"""Fitting a run into its share of a report.

A small run goes in exactly. Of a larger one, the maps keep every sample, with the three digits that
the page shows, and the histograms are coarser and at fewer steps. `packed.js` reads these forms.
"""

import sys
from typing import NamedTuple

import numpy as np

from layerboard.model.arrays import Array
from layerboard.viewer.loss import thinned
from layerboard.viewer.views import Payload, Views

# About how many bytes of the file each takes: exactly, and packed.
_CELL, _HISTOGRAM, _POINT = (5, 2), (300, 130), 10
_FEWEST_POINTS, _MOST_POINTS = 200, 2000
_DIGITS, _LEVELS = 3, 127


class Fit(NamedTuple):
    is_exact: bool
    histograms: int
    # Of each curve that has a value at every step.
    points: int

    @classmethod
    def of(cls, views: Views, most_bytes: int) -> "Fit":
        maps = (views.measure(name)["values"] for name in views.measures)
        cells = sum(np.count_nonzero(np.isfinite(each) & (each != 0)) for each in maps)
        histograms = sum(len(table.rows) for table in views.tables)
        points = min(max(most_bytes // (20 * _POINT), _FEWEST_POINTS), _MOST_POINTS)
        if _CELL[0] * cells + _HISTOGRAM[0] * histograms <= most_bytes:
            return cls(True, sys.maxsize, points)
        return cls(False, max(most_bytes - _CELL[1] * int(cells), 0) // _HISTOGRAM[1], points)

    def overview(self, overview: Payload, views: Views) -> Payload:
        if not views.loss:
            return overview
        steps = np.array([table.step for table in views.tables])
        return overview | {"loss": thinned(views.loss, steps, self.points // 2)._asdict()}

    def map(self, found: Payload, scale: str) -> Payload:
        if self.is_exact or scale == "count":
            return found
        return found | {"values": _as_palette(found["values"])}

    def details(self, details: Payload) -> Payload:
        if self.is_exact:
            return details
        return details | {"tensors": [each | _histograms(each) for each in details["tensors"]]}


def _as_palette(values: Array) -> object:
    """The distinct rounded values, and each cell's place among them."""
    with np.errstate(all="ignore"):
        unit = 10 ** (np.floor(np.log10(values)) - _DIGITS + 1)
        rounded = np.round(values / unit) * unit
    palette, places = np.unique(
        np.where(np.isfinite(rounded), rounded, values), return_inverse=True
    )
    if len(palette) > min(1 << 16, values.size // 4):
        return values
    # Apart, the high bytes compress well.
    high, low = (each.astype(np.uint8) for each in np.divmod(places.ravel(), 256))
    return {"palette": palette, "high": high, "low": low}


def _histograms(tensor: Payload) -> Payload:
    """The inner edges are evenly spaced, and the page needs only the counts' proportions."""
    edges, counts = tensor["edges"], tensor["counts"]
    # Padding repeats the last edge, and has no counts.
    is_used = (counts > 0) | (edges[:, 1:] > edges[:, :-1])
    used = counts.shape[1] - is_used[:, ::-1].argmax(axis=1)
    places = np.stack([0 * used, 0 * used + 1, np.maximum(used - 1, 1), used], axis=1)
    with np.errstate(invalid="ignore"):
        roots = np.nan_to_num(_LEVELS * np.sqrt(counts / counts.max(axis=1, keepdims=True)))
    roots = np.where(counts > 0, np.maximum(roots.round(), 1), 0)
    corners = np.take_along_axis(edges, places, axis=1)
    return {
        "edges": {"corners": corners, "used": used.astype(np.uint8), "width": edges.shape[1]},
        "counts": {"roots": roots.astype(np.uint8)},
    }
