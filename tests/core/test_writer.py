import io
import os
import threading
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams import plugin_data_pb2

import layerboard
from layerboard import LayerboardWarning, Writer
from tests.core.logs import only_file, payloads_in
from tests.support.checks import assert_buckets_are_exact, assert_histogram, assert_logged
from tests.support.tensorboard_readers import READERS, python_reader

NORMAL = np.random.default_rng(0).normal(size=5000)


@pytest.fixture
def writer():
    with Writer("run", strict=True) as opened:
        yield opened


def run_of(writer):
    writer.flush()
    return layerboard.read(writer.logdir)


def values_of(writer):
    """Every summary value, parsed by TensorBoard's own messages."""
    writer.flush()
    events = map(event_pb2.Event.FromString, payloads_in(only_file(writer.logdir).read_bytes()))
    return [value for event in events for value in event.summary.value]


@pytest.mark.parametrize("reader", READERS)
def test_tensorboard_reads_every_kind(writer, reader):
    scalars = [0.0, -1.5, float("inf"), float("nan"), 1e300, -(10**400)]
    for step, value in enumerate(scalars):
        writer.add_scalar("loss", value, step)
    writer.add_histogram("values", NORMAL, 2**40)
    writer.add_histogram("narrow", 1 + NORMAL * 1e-12, 1)
    writer.add_text("notes", "**é** \ud800", 3)
    writer.add_image("image", np.zeros((3, 2, 2)), 4)
    writer.add_hparams({"lr": 0.1}, {"best": 0.5})
    writer.flush()
    loaded = reader("run")
    expected = [0, -1.5, np.inf, np.nan, np.inf, -np.inf]
    np.testing.assert_array_equal(loaded.scalars["loss"], list(enumerate(expected)))
    assert loaded.scalars["best"] == [(0, 0.5)]
    assert loaded.steps("values") == [2**40]
    assert_buckets_are_exact(loaded.histograms["values"][0][1], NORMAL)
    assert len(np.unique(loaded.histograms["narrow"][0][1][:, 0])) > 20
    assert loaded.text["notes"][0][1].item().decode() == "**é** \\ud800"


def test_arguments_are_summary_writers(writer):
    writer.add_scalar(tag="s", scalar_value=1, global_step=2, walltime=3.5, new_style=True)
    writer.add_scalar("no step", 1)
    writer.add_histogram(tag="h", values=[1, 2], global_step=4, bins="auto", walltime=5.5)
    writer.add_text(tag="t", text_string="x", global_step=1, walltime=1)
    writer.add_image(tag="i", img_tensor=np.zeros((2, 2)), global_step=1, dataformats="HW")
    writer.add_hparams(hparam_dict={"a": 1}, metric_dict={"m": 2}, run_name="x", global_step=7)
    run = run_of(writer)
    assert (run.scalars["s"].steps[0], run.scalars["s"].wall_times[0]) == (2, 3.5)
    assert (run.histograms["h"].steps[0], run.histograms["h"].wall_times[0]) == (4, 5.5)
    assert (run.scalars["no step"].steps[0], run.scalars["m"].steps[0]) == (0, 7)
    assert run.scalars["m"].wall_times[0] == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize("value", [2, np.float16(2), np.int8(2), [2], [[2.0]], Fraction(2)])
def test_a_scalar_and_its_step_may_come_in_any_form(writer, value):
    writer.add_scalar("x", value, value)
    series = run_of(writer).scalars["x"]
    assert (list(series.steps), list(series.values)) == ([2], [2])


@pytest.mark.parametrize(
    "values",
    [
        [1, 2.5, 3],
        [(1, 2), np.array([3, 4])],
        7,
        range(50),
        NORMAL > 0,
        NORMAL.astype(">f4"),
        NORMAL.reshape(50, 100).T[::3],
        np.full(9, 1e25),
    ],
    ids=lambda values: type(values).__name__,
)
def test_a_histogram_comes_with_its_statistics(writer, values):
    writer.add_histogram("h", values, 1)
    assert_logged(run_of(writer), "h", 1, values)


def test_masked_values_are_left_out(writer):
    writer.add_histogram("h", np.ma.array([1, 2, 99], mask=[0, 0, 1]), 0)
    assert_logged(run_of(writer), "h", 0, [1, 2])


@pytest.mark.parametrize("options", [{}, {"bins": 4}, {"max_bins": 4}])
def test_what_is_not_finite_is_counted_and_not_binned(writer, options):
    for step, values in enumerate([[1, np.nan, 3, np.inf, -np.inf], [np.nan] * 4, []]):
        writer.add_histogram("h", values, step, **options)
    run = run_of(writer)
    stats = run.stats["h"]
    assert np.array([stats.count, stats.nan, stats.inf]).T.tolist() == [
        [5, 1, 2],
        [4, 4, 0],
        [0, 0, 0],
    ]
    assert list(run.histograms["h"].steps) == [0]
    assert_histogram(run.histograms["h"].buckets[0], [1, 3])


@pytest.mark.parametrize(
    ("values", "options", "buckets"),
    [
        (NORMAL, {"bins": 7}, 7),
        (NORMAL, {"bins": [-1, 0, 1]}, 2),
        (NORMAL, {"bins": [-np.inf, -1, 0, 1, np.inf]}, 4),
        (NORMAL, {"max_bins": 5}, 5),
        (NORMAL, {"bins": 100, "max_bins": 9}, 9),
        ([1e25] * 3, {"bins": 10}, 1),
        ([-1e308, 1e308], {"bins": 4}, 4),
    ],
)
def test_the_caller_may_choose_the_buckets(writer, values, options, buckets):
    writer.add_histogram("h", values, 0, **options)
    (logged,) = run_of(writer).histograms["h"].buckets
    assert len(logged) == buckets
    with np.errstate(over="ignore"):
        assert_buckets_are_exact(logged, values)


def test_numpy_may_be_set_to_raise(writer):
    extremes = np.array([[5e-324, 1e-300], [-1e308, 1e308]])
    with np.errstate(all="raise"):
        writer.add_histogram("joined", extremes[0], max_bins=3)
        writer.add_histogram("even", extremes, bins=3)
        writer.add_image("image", extremes)
        writer.add_image("signed", np.ones((2, 2), np.int8))
        assert set(run_of(writer).histograms) == {"joined", "even"}


def test_what_is_logged_is_the_value_at_the_call(writer):
    values, image = np.ones(4), np.ones((2, 2), np.uint8)
    writer.add_histogram("h", values, 0)
    writer.add_image("i", image, 0)
    values[:] = image[:] = 9
    assert run_of(writer).stats["h"].max[0] == 1
    assert decoded(values_of(writer)[-1]).max() == 1


def decoded(value):
    return np.asarray(Image.open(io.BytesIO(value.image.encoded_image_string)))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_an_image_is_a_png_of_its_pixels(writer, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, channels), np.uint8)
    writer.add_image("bytes", pixels, dataformats="HWC")
    writer.add_image("floats", (pixels.transpose(2, 0, 1) + 0.25) / 255)
    first, second = values_of(writer)
    assert (first.image.height, first.image.width, first.image.colorspace) == pixels.shape
    np.testing.assert_array_equal(decoded(first), pixels.squeeze())
    np.testing.assert_array_equal(decoded(second), pixels.squeeze())


def test_a_batch_of_images_is_a_grid_and_floats_are_clipped(writer):
    writer.add_image("grid", np.arange(1, 11).reshape(10, 1, 1, 1), dataformats="NCHW")
    writer.add_image("odd", np.array([[-1, np.nan, 2, np.inf]]))
    grid, odd = map(decoded, values_of(writer))
    assert grid.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 10, 0, 0, 0, 0, 0, 0]]
    assert odd.tolist() == [[0, 0, 255, 255]]


def test_hyperparameters_stay_in_the_run_and_keep_their_types(writer):
    given = {"lr": np.float32(0.5), "net": {"deep": True, "sizes": [1, 2]}, "seed": 2**60 + 1}
    writer.add_hparams(given | {"decay": None, "limit": float("inf")})
    content = values_of(writer)[0].metadata.plugin_data.content
    stored = plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info.hparams
    expected = {"lr": 0.5, "net/deep": True, "net/sizes": "[1, 2]", "seed": str(2**60 + 1)}
    expected |= {"decay": "None", "limit": "inf"}
    assert {name: value.ListFields()[0][1] for name, value in stored.items()} == expected
    assert run_of(writer).hparams == expected


def test_other_hyperparameters_in_the_same_run_warn(writer):
    writer.add_hparams({"lr": 1})
    writer.add_hparams({"lr": 1}, {"accuracy": 1})
    with pytest.warns(LayerboardWarning, match="only the first hyperparameters"):
        writer.add_hparams({"lr": 2})


def test_a_summary_is_stored_whole(writer):
    audio = {"sample_rate": 8000, "encoded_audio_string": b"RIFF"}
    summary = summary_pb2.Summary(
        value=[{"tag": "a", "audio": audio}, {"tag": "s", "simple_value": 2}]
    )
    serialized = summary.SerializeToString()
    for step, form in enumerate([summary, serialized, np.array(serialized, object)]):
        writer.add_summary(form, step)
    assert values_of(writer) == [*summary.value] * 3
    assert list(run_of(writer).scalars["s"].steps) == [0, 1, 2]


def test_one_tag_takes_one_kind(writer):
    with pytest.raises(TypeError):  # a call that fails claims nothing
        writer.add_histogram("x", "text")
    writer.add_scalar("x", 1, 0)
    with pytest.warns(LayerboardWarning, match="'x' is already the tag of a scalar"):
        writer.add_histogram("x", [1, 2], 1)
    writer.add_text("x", "has a tag of its own in the stock writers too")
    assert [value.tag for value in values_of(writer)] == ["x", "x/text_summary"]


def test_a_histogram_may_be_called_layerboard(writer):
    writer.add_histogram("layerboard", [1, 2], 0)
    run = run_of(writer)
    assert_logged(run, "layerboard", 0, [1, 2])
    assert run._tables == []


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_scalar", (0.3, "loss"), r"the order is \(tag, value, global_step\)"),
        ("add_scalar", ("", 1), "cannot be empty"),
        ("add_scalar", ("x", [1, 2]), r"'x' must be one number, but has shape \(2,\)"),
        ("add_scalar", ("x", "1"), "'x' needs real numbers.*str"),
        ("add_scalar", ("x", None), "'x' needs real numbers.*NoneType"),
        ("add_scalar", ("x", 1, 0.5), "global_step must be a whole number, not 0.5"),
        ("add_scalar", ("x", 1, 2**63), "global_step must fit in 64 bits"),
        ("add_histogram", ("x", [[1], [1, 2]]), "rectangular"),
        ("add_histogram", ("x", [1j]), "complex128"),
        ("add_histogram", ("x", [1], 0, 0), "bins must be"),
        ("add_histogram", ("x", [1], 0, [2, 1]), "rising edges"),
        ("add_histogram", ("x", [1], 0, 3, None, 0), "max_bins must be at least 1"),
        ("add_text", ("x", 5), r"pass str\(it\)"),
        ("add_image", ("x", np.zeros((8, 8, 3))), "pass dataformats='HWC'"),
        ("add_image", ("x", np.zeros(8)), "does not fit dataformats"),
        ("add_hparams", ([1],), "must be a mapping"),
        ("add_summary", (b"\xff",), "not a Summary"),
        ("add_summary", (None,), "not a Summary"),
    ],
)
def test_bad_input_raises_at_once_and_writes_nothing(writer, method, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(writer, method)(*arguments)
    assert values_of(writer) == []


@pytest.mark.parametrize(
    ("logdir", "message"),
    [
        (5, "a str or a path"),
        ("", "must name a folder"),
        ("a\0b", "must name a folder"),
        ("\ud800", "not valid Unicode"),
        ("file", "is a file"),
        ("s3://", "names no bucket"),
        ("nowhere://bucket/run", "unknown scheme"),
    ],
)
def test_a_bad_logdir_raises(logdir, message):
    Path("file").touch()
    with pytest.raises((TypeError, ValueError), match=message):
        Writer(logdir)


def test_the_folder_does_not_move_with_the_working_directory(writer, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path.parent)
    writer.add_scalar("x", 1)
    writer.flush()
    assert list(layerboard.read(f"file://{tmp_path}/run").scalars) == ["x"]


def test_threads_lose_nothing_and_keep_their_order(writer):
    def log(name):
        for step in range(500):
            writer.add_scalar(name, step, step)
            if step % 100 == 0:
                writer.add_histogram(f"{name}/h", NORMAL, step)
                writer.flush()

    threads = [threading.Thread(target=log, args=(name,)) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    run = run_of(writer)
    for name in "abcd":
        assert list(run.scalars[name].values) == list(range(500))
        assert list(run.histograms[f"{name}/h"].steps) == [0, 100, 200, 300, 400]


def test_data_reaches_the_disk_unasked_even_from_a_dropped_writer():
    Writer("run").add_scalar("x", 1, 0)
    deadline = time.monotonic() + 60
    while not layerboard.read("run").scalars and time.monotonic() < deadline:
        time.sleep(0.1)
    assert list(layerboard.read("run").scalars) == ["x"]


def test_close_leaves_no_thread_and_the_writer_usable():
    before = set(threading.enumerate())
    with Writer("run") as writer:
        writer.add_scalar("x", 1, 0)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
    writer.add_scalar("x", 2, 1)
    writer.close()
    assert len(values_of(writer)) == 2


def test_each_writer_adds_a_file_that_sorts_last_whatever_the_clocks():
    Path("run").mkdir()
    Path("run/events.out.tfevents.9000000000.ahead").touch()
    for value in range(3):
        with Writer("run") as writer:
            writer.add_scalar("x", value, value)
    names = sorted(os.listdir("run"))
    assert [name.split(".")[3] for name in names] == [f"900000000{n}" for n in range(4)]
    assert python_reader("run").steps("x") == [0, 1, 2]


@pytest.mark.parametrize("reader", READERS)
def test_a_restart_overlaps_under_no_reader(reader):
    for start, stop in [(None, 6), (3, 5), (4, 7)]:
        with Writer("run", start_step=start) as writer:
            for step in range(start or 0, stop):
                writer.add_scalar("loss", start or 0, step)
    expected = [0, 0, 0, 3, 4, 4, 4]
    assert reader("run").scalars["loss"] == list(enumerate(expected))
    assert list(layerboard.read("run").scalars["loss"].values) == expected
