"""The record that says whose run this is. docs/format.md describes the bytes."""

import json
import time
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from layerboard.format import histograms, records, summaries
from layerboard.format.hparams import HParam
from layerboard.format.messages import Event

TAG, PLUGIN = "layerboard/stretch", "layerboard_stretch"


class Stretch(NamedTuple):
    """Training from one start or resume on. It is written then, and again if it finishes."""

    # A digest of the weights' shapes. Empty if they were not yet known.
    model: str
    hparams: dict[str, HParam]
    first_step: int
    is_finished: bool = False


def encode(stretch: Stretch, step: int) -> bytes:
    summary = summaries.strings(TAG, PLUGIN, [json.dumps(stretch._asdict()).encode()])
    return summaries.event(step, time.time(), summary)


def read(file: BinaryIO) -> Iterator[Stretch]:
    """Those in one event file, even where a resume hides their steps."""
    for found in records.scan(file, skim=histograms.SAMPLE_MARK):
        if isinstance(found, records.Record) and PLUGIN.encode() in found.payload:
            for value in Event.FromString(found.payload).summary.value:
                if value.metadata.plugin_data.plugin_name == PLUGIN:
                    fields = json.loads(value.tensor.string_val[0])
                    yield Stretch(*map(fields.get, Stretch._fields))
