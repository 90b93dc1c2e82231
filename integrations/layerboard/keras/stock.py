"""The keywords of `keras.callbacks.TensorBoard`, and what they add at the end of an epoch."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from layerboard.keras_common.watched import WatchedModel
from layerboard.model.arrays import Array
from layerboard.session.options import Keywords
from layerboard.session.session import Session
from layerboard.storage import files
from layerboard.tensors import as_array

_MOST_IMAGE_SIDE = 512


class BoardKeywords(Keywords, total=False):
    log_dir: "str | os.PathLike[str]"
    histogram_freq: int
    write_graph: bool
    write_images: bool
    write_steps_per_second: bool
    update_freq: int | str
    profile_batch: int
    embeddings_freq: int
    embeddings_metadata: str | Mapping[str, str] | None


@dataclass(frozen=True)
class StockOptions:
    histogram_freq: int = 0
    write_images: bool = False
    write_steps_per_second: bool = True
    # In steps. 0 stands for "epoch".
    update_freq: int = 1
    embeddings_freq: int = 0
    embeddings_metadata: Any = None

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> "StockOptions":
        """Remove the stock keywords, which leaves those of every adapter."""
        keywords.pop("write_graph", None)  # it is always written
        if keywords.pop("profile_batch", 0):
            raise ValueError(
                "Board has no profiler. For profile_batch, pass keras.callbacks.TensorBoard "
                "beside it, with a folder of its own."
            )
        if (log_dir := keywords.pop("log_dir", None)) is not None:
            if keywords.get("logdir") is not None:
                raise TypeError("logdir and log_dir mean the same: pass only one")
            keywords["logdir"] = log_dir
        names = (each.name for each in fields(cls))
        given = {name: each for name in names if (each := keywords.pop(name, None)) is not None}
        if given.get("update_freq") in ("epoch", "batch"):
            given["update_freq"] = int(given["update_freq"] == "batch")
        for name in given.keys() & {"histogram_freq", "update_freq", "embeddings_freq"}:
            if not isinstance(given[name], numbers.Integral) or given[name] < 0:
                unit = "steps, 'batch' or 'epoch'" if name == "update_freq" else "epochs"
                raise ValueError(f"{name} must be a whole number of {unit}, not {given[name]!r}")
        return cls(**given)

    def end_epoch(self, epoch: int, step: int, watched: WatchedModel, session: Session) -> None:
        """The model's variables must be up to date, and `step` is the next one."""
        if _is_due(epoch, self.histogram_freq):
            session.request_sample(step)
        if not session.ranks.is_first:
            return
        entries = [each for each in watched.inventory.entries.values() if each.logged]
        if self.write_images and _is_due(epoch, self.histogram_freq or 1):
            for weight in (weight for each in entries for weight in each.weights):
                tag = f"{weight.id[0]}/{weight.id[1]}/image"
                if (values := as_array(weight.variable, tag)).size > 1:
                    session.writer.add_image(tag, _picture_of(values), step, dataformats="HW")
        if _is_due(epoch, self.embeddings_freq):
            embedding = watched.library.layers.Embedding
            for entry in (each for each in entries if isinstance(each.layer, embedding)):
                labels = self._labels(entry.layer.name, session)
                session.writer.add_embedding(
                    entry.layer.embeddings, global_step=step, tag=entry.name, **labels
                )

    def _labels(self, layer: str, session: Session) -> dict[str, Any]:
        """From a file of the Projector's, whose path may start at the run's folder."""
        paths = self.embeddings_metadata
        if (path := paths.get(layer) if isinstance(paths, Mapping) else paths) is None:
            return {}
        path = os.fspath(path)
        if not (files.is_remote(path) or os.path.exists(path)):
            path = files.join(session.options.logdir or session.logdir, path)
        with files.open_file(path) as file:
            lines = file.read().decode().removesuffix("\n").split("\n")
        header, *rows = (line.removesuffix("\r").split("\t") for line in lines)
        if len(header) > 1:
            return {"metadata": rows, "metadata_header": header}
        return {"metadata": [row[0] for row in (header, *rows)]}


def _is_due(epoch: int, every: int) -> bool:
    return every > 0 and epoch % every == 0


def _picture_of(weight: Array) -> Array:
    """A column for each unit, from black for the most negative to white for the most positive."""
    matrix = np.nan_to_num(weight.reshape(-1, weight.shape[-1]).astype(np.float64))
    rows, columns = (math.ceil(size / _MOST_IMAGE_SIDE) for size in matrix.shape)
    shown: Array = matrix[::rows, ::columns]
    return 0.5 + 0.5 * shown / float(np.abs(shown).max() or 1)
