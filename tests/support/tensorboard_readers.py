"""Reading a run back with TensorBoard's own two readers."""

import contextlib
import re
import time
from dataclasses import dataclass

import numpy as np
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.compat.proto import graph_pb2
from tensorboard.data import server_ingester
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.util import grpc_util

_ALL = 1_000_000
_PLUGINS = ("scalars", "histograms", "text", "images", "hparams", "layerboard")


@dataclass
class Loaded:
    """Each series is a list of (step, value), by tag."""

    scalars: dict
    histograms: dict
    text: dict
    ours: dict
    graph: object
    layouts: dict

    def steps(self, tag):
        return [step for step, _ in (self.scalars | self.histograms)[tag]]

    def shape(self):
        series = self.scalars | self.histograms | self.text | self.ours
        return {tag: [step for step, _ in points] for tag, points in series.items()}


def python_reader(logdir):
    multiplexer = plugin_event_multiplexer.EventMultiplexer(
        tensor_size_guidance=dict.fromkeys(_PLUGINS, 0)
    )
    multiplexer.AddRun(str(logdir), ".")
    multiplexer.Reload()
    return _load(data_provider.MultiplexerDataProvider(multiplexer, str(logdir)))


def rust_reader(logdir):
    """The data server loads in the background, so it is asked until its answer stays the same."""
    with _data_server(logdir) as provider:
        previous, steady, deadline = None, 0, time.monotonic() + 60
        while steady < 3 and time.monotonic() < deadline:
            time.sleep(0.1)
            loaded = _load(provider)
            steady = steady + 1 if loaded.shape() and loaded.shape() == previous else 0
            previous = loaded.shape()
        return loaded


READERS = (python_reader, rust_reader)


def charts_in(loaded):
    """The scalars on each chart of the Custom Scalars tab, by its title."""
    _, latest = loaded.layouts["custom_scalars__config__"][-1]
    return {
        chart.title: sorted(
            tag
            for tag in loaded.scalars
            if any(re.match(each, tag) for each in chart.multiline.tag)
        )
        for category in Layout.FromString(latest.item()).category
        for chart in category.chart
    }


@contextlib.contextmanager
def _data_server(logdir):
    ingester = server_ingester.SubprocessServerDataIngester(
        server_binary=server_ingester.get_server_binary(),
        logdir=str(logdir),
        reload_interval=0,
        channel_creds_type=grpc_util.ChannelCredsType.LOCAL,
        samples_per_plugin=dict.fromkeys(_PLUGINS, _ALL),
    )
    ingester.start()
    try:
        yield ingester.data_provider
    finally:
        ingester._stdin_handle.close()  # the server exits when its input closes


def _load(provider):
    request = context.RequestContext()

    def series(read, plugin, value):
        runs = read(request, experiment_id="", plugin_name=plugin, downsample=_ALL)
        return {
            tag: [(point.step, value(point)) for point in points]
            for tag, points in runs.get(".", {}).items()
        }

    def tensors(plugin):
        return series(provider.read_tensors, plugin, lambda point: np.asarray(point.numpy))

    def graph_of(point):
        blob = provider.read_blob(request, blob_key=point.values[0].blob_key)
        return graph_pb2.GraphDef.FromString(blob)

    graphs = series(provider.read_blob_sequences, "graphs", graph_of)
    return Loaded(
        scalars=series(provider.read_scalars, "scalars", lambda point: point.value),
        histograms=tensors("histograms"),
        text=tensors("text"),
        layouts=tensors("custom_scalars"),
        ours=tensors("layerboard"),
        graph=graphs["__run_graph__"][-1][1] if "__run_graph__" in graphs else None,
    )
