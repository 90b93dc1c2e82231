"""`Writer` in the place of torch's or tensorboardX's `SummaryWriter`, as TensorBoard reads it."""

import inspect
import io
import json
import re
import sys
import threading
import wave
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorboardX
import torch
from google.protobuf import text_format
from matplotlib import pyplot
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

import layerboard
from layerboard import LayerboardWarning, Writer
from layerboard.writer import internals
from tests.support.tensorboard_readers import READERS, charts_in

STOCK = (SummaryWriter, tensorboardX.SummaryWriter)
RANDOM = np.random.default_rng(0)
PICTURES = RANDOM.random((3, 3, 4, 4), dtype=np.float32)
LABELS, SCORES = RANDOM.integers(0, 2, 50), RANDOM.random(50)


def figure():
    made, axes = pyplot.subplots(figsize=(1, 1))
    axes.plot([1, 2])
    return made


def loaded(folder):
    return EventAccumulator(str(folder), {"tensors": 0}).Reload()


def content(folder):
    """Each tag's plugin, steps and decoded values."""
    run, found = loaded(folder), {}
    for tag in run.Tags()["tensors"]:
        plugin = run.SummaryMetadata(tag).plugin_data.plugin_name
        (event,) = run.Tensors(tag)
        value = make_ndarray(event.tensor_proto)
        if plugin == "images":
            value = np.asarray(Image.open(io.BytesIO(value[2])).convert("RGB"))
        elif plugin == "audio":
            with wave.open(io.BytesIO(value.flat[0])) as clip:
                value = [*clip.getparams()[:4], *np.frombuffer(clip.readframes(-1), "<i2")]
        elif plugin == "custom_scalars":
            value = str(Layout.FromString(value.item()))
        found[tag] = plugin, event.step, value
    return found


CALLS = {
    "images": lambda w: w.add_images("t", PICTURES, 3),
    "mask": lambda w: w.add_image("t", torch.eye(3).long(), 3, dataformats="HW"),
    "figure": lambda w: w.add_figure("t", figure(), 3),
    "figures": lambda w: w.add_figure("t", [figure(), figure()], 3),
    "audio": lambda w: w.add_audio("t", torch.linspace(-1, 1, 40)[None], 3, 8000),
    "pr_curve": lambda w: w.add_pr_curve("t", LABELS, SCORES, 3, num_thresholds=9),
    "pr_curve_raw": lambda w: w.add_pr_curve_raw("t", *np.eye(6, 4), 3, 4),
    "histogram_raw": lambda w: w.add_histogram_raw("t", 0, 2, 3, 3, 5, [1, 2], [1, 2], 3),
    "boxes": lambda w: w.add_image_with_boxes("t", PICTURES[0], np.array([[0, 0, 2, 2]]), 3),
    "mesh": lambda w: w.add_mesh("t", torch.ones(1, 4, 3), global_step=3),
    "tensor": lambda w: w.add_tensor("t", torch.arange(4.0), 3),
    "layout": lambda w: w.add_custom_scalars(
        {"c": {"lines": ["Multiline", ["a", "b"]], "band": ["Margin", ["a", "b", "c"]]}}
    ),
    "margin": lambda w: w.add_custom_scalars_marginchart(["a", "b", "c"], title="m"),
}


@pytest.mark.parametrize("name", CALLS)
def test_tensorboard_reads_the_same_as_from_the_stock_writer(name):
    for kind, folder in (SummaryWriter, "stock"), (Writer, "ours"):
        with kind(log_dir=folder, flush_secs=5) as writer:
            CALLS[name](writer)
    assert content("stock")
    np.testing.assert_equal(content("ours"), content("stock"))
    assert len(list(Path("ours").iterdir())) == 1
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("stock", STOCK)
def test_it_has_every_method_and_takes_its_arguments(stock):
    for name in ["__init__", *(each for each in dir(stock) if each[0] != "_")]:
        ours = inspect.signature(getattr(Writer, name)).parameters
        theirs = set(inspect.signature(getattr(stock, name)).parameters)
        assert "kwargs" in ours or theirs - {"comet_config", "kwargs"} <= set(ours), name


def test_the_constructor_is_the_stock_one():
    assert re.fullmatch(
        r"runs/\w+_\d\d-\d\d-\d\d_.*-note",
        Writer(comment="-note").log_dir[len(str(Path.cwd())) + 1 :],
    )
    with Writer("run") as writer:
        for step in range(4):
            writer.add_scalar("x", step, step)
    with Writer("run", "", 2) as writer:
        assert writer.get_logdir() == writer.log_dir == str(Path("run").absolute())
    assert list(layerboard.read("run").scalars["x"].steps) == [0, 1]
    with pytest.raises(TypeError, match="logdir and log_dir mean the same"):
        Writer("a", log_dir="b")


def test_a_step_with_a_fraction_loses_it_as_in_the_stock_writer():
    def log(writer):
        with writer:
            for step in range(4):
                writer.add_scalar("x", 1, torch.tensor(step) / 2)

    log(SummaryWriter("stock"))
    with pytest.warns(LayerboardWarning, match="global_step is 0.5") as caught:
        log(Writer("ours"))
    steps = [list(layerboard.read(each).scalars["x"].steps) for each in ("stock", "ours")]
    assert (steps, len(caught)) == ([[0, 0, 1, 1]] * 2, 1)


def test_a_subclass_of_the_stock_writer_needs_only_another_base():
    class Mine(Writer):
        def __init__(self, log_dir):
            self.log_dir = log_dir
            super().__init__(log_dir)
            self._step, self._hparams = 3, {"lr": 0.1}

        def describe(self):
            for summary in hparams(self._hparams, {"score": 0})[:2]:
                self._get_file_writer().add_summary(summary)
            self.add_scalar("score", 1, self._step)

    with Mine("run") as writer:
        writer.describe()
    run = layerboard.read("run")
    assert (run.hparams, list(run.scalars["score"].steps)) == ({"lr": 0.1}, [3])


@pytest.mark.parametrize("switch", ["enabled", "write_to_disk", None])
def test_switched_off_it_makes_no_file_and_no_thread(switch, monkeypatch):
    monkeypatch.setenv("LAYERBOARD", "" if switch else "OFF")
    threads = set(threading.enumerate())
    with Writer("run", **{switch: False} if switch else {}) as writer:
        for call in CALLS.values():
            call(writer)
        writer.add_embedding(np.eye(2))
        for rate in (1, 2):
            writer.add_hparams({"lr": rate}, {"score": 1})
        assert set(threading.enumerate()) <= threads
    assert (list(Path().iterdir()), pyplot.get_fignums()) == ([], [])


def test_add_scalars_shares_a_chart_and_keeps_the_users_own():
    with Writer("run") as writer:
        writer.add_custom_scalars_multilinechart(["x"], "mine", "own")
        writer.add_scalars("loss (a)", {"train": 1}, 0)
        writer.add_scalars("loss (a)", {"train": 2, "val": 3}, 1, 7.0)
        writer.add_scalar("loss (a)/train_2", 0, 0)
        writer.export_scalars_to_json("all.json")
    for reader in READERS:
        run = reader("run")
        assert run.scalars["loss (a)/train"] == [(0, 1), (1, 2)]
        assert charts_in(run) == {"own": [], "loss (a)": ["loss (a)/train", "loss (a)/val"]}
    exported = json.loads(Path("all.json").read_text())
    assert (len(exported), exported[f"{writer.logdir}/loss (a)/val"]) == (2, [[7.0, 1, 3.0]])


def test_each_trial_of_add_hparams_has_a_run():
    with Writer("run") as writer:
        writer.add_hparams({"lr": 1}, {"score": 10})
        writer.add_hparams({"lr": 2}, {"score": 20}, run_name="b")
        writer.add_hparams({"lr": 3}, {"score": 30}, "c", 5)  # in tensorboardX's order
    runs = layerboard.read_runs("run")
    found = [(Path(r.path).name, r.hparams["lr"], *r.scalars["score"].values) for r in runs]
    assert found == [("run", 1, 10), ("b", 2, 20), ("c", 3, 30)]
    assert list(runs[2].scalars["score"].steps) == [5]


def test_a_video_is_a_gif_of_its_frames():
    video = np.zeros((2, 3, 1, 4, 5), np.uint8) + np.uint8([0, 100, 200])[:, None, None, None]
    with Writer("run") as writer:
        writer.add_video("t", video, 3, fps=5)
    (event,) = loaded("run").Tensors("t")
    gif = Image.open(io.BytesIO(make_ndarray(event.tensor_proto)[2]))
    frames = [np.asarray(each.convert("L")) for each in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(frames, np.concatenate(video[:, :, 0], axis=-1))
    assert gif.info["duration"] == 200


@pytest.mark.parametrize("transposed", [False, True])
def test_stereo_sound_may_have_its_channels_first_or_last(transposed):
    sound = np.array([[0, 1], [0, -2], [0, np.nan]])
    with Writer("run") as writer:
        writer.add_audio("t", sound.T if transposed else sound, sample_rate=8000)
    assert content("run")["t"][2] == [2, 2, 8000, 3, 0, 32767, 0, -32767, 0, 0]


def projected(folder):
    config = text_format.Parse((folder / "projector_config.pbtxt").read_text(), ProjectorConfig())
    return config, [
        (
            np.loadtxt(folder / each.tensor_path, np.float32),
            (folder / each.metadata_path).read_text(),
            each.sprite.image_path and np.asarray(Image.open(folder / each.sprite.image_path)),
        )
        for each in config.embeddings
    ]


def test_embeddings_are_the_stock_writers_files_and_a_later_writer_adds_to_them():
    points = torch.tensor(PICTURES.reshape(3, -1))
    first = points, ["a", "b", "é"], torch.tensor(PICTURES), 1, "x/y"
    second = points, [[1, "a"], [2, "b"], [3, "c"]], None, 2, "z", ["number", "letter"]
    with SummaryWriter("stock") as writer:
        writer.add_embedding(*first)
        writer.add_embedding(*second)
    for arguments in first, second, second:
        Writer("ours").add_embedding(*arguments)
    np.testing.assert_equal(projected(Path("ours")), projected(Path("stock")))


def test_an_embedding_reaches_a_remote_folder(tmp_path):
    with Writer(url := f"memory://bucket/{tmp_path.name}") as writer:
        writer.add_embedding(np.eye(2), global_step=1)
    assert fsspec.filesystem("memory").cat(f"{url}/00001/default/tensors.tsv") == b"1\t0\n0\t1\n"
    assert list(tmp_path.iterdir()) == []


def test_a_graph_is_traced_into_the_same_file():
    for kind, folder in (SummaryWriter, "stock"), (Writer, "ours"):
        with kind(folder) as writer:
            writer.add_graph(torch.nn.Linear(2, 2), torch.ones(1, 2))
    ours, stock = ([node.op for node in loaded(each).Graph().node] for each in ("ours", "stock"))
    assert "aten::linear" in ours == stock


def test_without_torch_it_borrows_from_tensorboardx_or_says_what_to_install(monkeypatch):
    monkeypatch.setattr(internals, "find_spec", lambda name: name == "tensorboardX")
    for kind, folder in (tensorboardX.SummaryWriter, "stock"), (Writer, "ours"):
        with kind(logdir=folder) as writer, writer.use_metadata(global_step=4):
            writer.add_pr_curve("t", LABELS, SCORES)
            writer.add_images("i", list(PICTURES), dataformats="CHW")
    np.testing.assert_equal(content("ours"), content("stock"))
    monkeypatch.setattr(internals, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboardX"):
        writer.add_pr_curve("t", LABELS, SCORES)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pillow"):
        writer.add_video("v", np.zeros((1, 2, 3, 4, 4)))


def test_a_stock_writer_that_cannot_share_our_file_costs_one_warning(monkeypatch):
    monkeypatch.delattr(SummaryWriter, "_get_file_writer")
    writer = Writer("run")
    with pytest.warns(LayerboardWarning, match="share the run's file"):
        writer.add_pr_curve("t", LABELS, SCORES)
    writer.add_pr_curve("t", LABELS, SCORES)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_figure", ("t", PICTURES), "takes a matplotlib Figure"),
        ("add_video", ("t", PICTURES), "does not fit dataformats='NTCHW'"),
        ("add_audio", ("t", np.zeros((3, 9))), "one or two channels"),
        ("add_embedding", (np.zeros(3),), "one row for each point"),
        ("add_embedding", (np.eye(3), ["a"]), "3 points, but metadata has 1"),
        ("add_custom_scalars_marginchart", (["a"],), "needs 3 tags"),
    ],
)
def test_bad_input_is_named(method, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(Writer("run"), method)(*arguments)
