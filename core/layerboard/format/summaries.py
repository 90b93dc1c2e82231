"""Encoding the events and summaries of TensorBoard's built-in tabs.

A summary is passed around serialized. Joining several gives one summary with all their values.
"""

import math
import struct
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from layerboard.format import messages
from layerboard.format.hparams import HParam
from layerboard.format.messages import Event, HParamsData, Layout, Summary, field_header
from layerboard.model.names import utf8, valid

HPARAMS_TAG = "_hparams_/session_start_info"
_SUMMARY_FIELD = 5
_FLOAT32 = struct.Struct("<f")

# The charts of the Custom Scalars tab: by category and title, their type and the tags' patterns.
Charts = Mapping[str, Mapping[str, Sequence[Any]]]


def event(step: int, wall_time: float, summary: bytes) -> bytes:
    head: bytes = Event(wall_time=wall_time, step=step).SerializeToString()
    return b"".join((head, field_header(_SUMMARY_FIELD, len(summary)), summary))


def file_version() -> bytes:
    return bytes(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def resume_marks(step: int) -> list[bytes]:
    """Two marks, because TensorBoard's Python reader ignores the first one in a run."""
    mark = Event(wall_time=time.time(), step=step, session_log={"status": messages.SESSION_START})
    return [mark.SerializeToString()] * 2


def graph_event(step: int, graph_def: bytes) -> bytes:
    return bytes(Event(wall_time=time.time(), step=step, graph_def=graph_def).SerializeToString())


def scalars(values: Mapping[str, float]) -> bytes:
    return b"".join([_scalar_prefix(tag) + _float32(value) for tag, value in values.items()])


def strings(tag: str, plugin: str, values: Sequence[bytes], content: bytes = b"") -> bytes:
    shape = {"dim": [{"size": len(values)}]}
    tensor = {"dtype": messages.STRING, "tensor_shape": shape, "string_val": values}
    return _single(tag=utf8(tag), metadata=metadata(plugin, content), tensor=tensor)


def text(tag: str, markdown: str) -> bytes:
    tensor = {"dtype": messages.STRING, "tensor_shape": {}, "string_val": [utf8(markdown)]}
    return _single(tag=utf8(tag), metadata=metadata("text"), tensor=tensor)


def image(tag: str, height: int, width: int, channels: int, png: bytes) -> bytes:
    fields = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": png}
    return _single(tag=utf8(tag), image=fields)


def audio(tag: str, rate: int, channels: int, frames: int, wav: bytes) -> bytes:
    sizes = {"sample_rate": rate, "num_channels": channels, "length_frames": frames}
    sound = {**sizes, "encoded_audio_string": wav, "content_type": "audio/wav"}
    return _single(tag=utf8(tag), audio=sound)


def custom_scalars(charts: Charts) -> bytes:
    layout = Layout()
    for title, members in charts.items():
        category = layout.category.add(title=valid(title))
        for name, (kind, tags) in members.items():
            chart, patterns = category.chart.add(title=valid(name)), list(map(valid, tags))
            if kind != "Margin":
                chart.multiline.tag.extend(patterns)
            elif len(patterns) == 3:
                chart.margin.series.add(value=patterns[0], lower=patterns[1], upper=patterns[2])
            else:
                raise ValueError(f"a margin chart needs 3 tags (value, lower, upper), not {tags}")
    content = [layout.SerializeToString()]
    tensor = {"dtype": messages.STRING, "tensor_shape": {}, "string_val": content}
    described = metadata("custom_scalars")
    return _single(tag=b"custom_scalars__config__", metadata=described, tensor=tensor)


def hparams(values: Mapping[str, HParam]) -> bytes:
    data = HParamsData(session_start_info={"start_time_secs": time.time()})
    for name, value in values.items():
        kind = {bool: "bool_value", float: "number_value", str: "string_value"}[type(value)]
        data.session_start_info.hparams.add(key=name, value={kind: value})
    empty = {"dtype": messages.FLOAT32, "tensor_shape": {"dim": [{"size": 0}]}}
    described = metadata("hparams", data.SerializeToString())
    return _single(tag=utf8(HPARAMS_TAG), metadata=described, tensor=empty)


def metadata(plugin: str, content: bytes = b"") -> dict[str, Any]:
    plugin_data = {"plugin_name": plugin, "content": content or None}
    return {"plugin_data": plugin_data, "data_class": messages.TENSOR_CLASS}


@lru_cache(maxsize=1 << 14)
def _scalar_prefix(tag: str) -> bytes:
    """All of a scalar's summary but its number, which comes last."""
    return _single(tag=utf8(tag), simple_value=0)[: -_FLOAT32.size]


def _float32(value: float) -> bytes:
    try:
        return _FLOAT32.pack(value)
    except OverflowError:
        return _FLOAT32.pack(math.inf if value > 0 else -math.inf)


def _single(**value: Any) -> bytes:
    return bytes(Summary(value=[value]).SerializeToString())
