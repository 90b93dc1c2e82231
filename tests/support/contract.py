"""What every adapter must do. Each has a subclass of `Contract` that implements `train`.

That subclass also takes a mixin from `scenarios` for each feature that its framework has.
"""

import re
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from tests.support.checks import assert_buckets_are_exact, assert_identical, assert_logged
from tests.support.problem import LEARNING_RATE, PARAMETERS, Problem
from tests.support.tensorboard_readers import READERS, python_reader

TAGS = {"hidden/activations", "output/activations"} | {
    f"{parameter}{suffix}" for parameter in PARAMETERS for suffix in ("", "/gradients", "/updates")
}


def layer_tags(tags):
    """Without the statistics of the batch, which not every adapter can see."""
    return {tag for tag in tags if not tag.startswith("(data)/")}


def _poisoned(run):
    """Where a NaN in the input is first seen."""
    return "(data)" if "(data)/inputs" in run.stats else "hidden"


def event_files(folder):
    others = {path.name for path in Path(folder).iterdir() if "tfevents" not in path.name}
    assert others <= {"hparams.yaml"}  # which Lightning's users expect
    return list(Path(folder).glob("*tfevents*"))


@dataclass
class Outcome:
    # Arrays: the final weights and other state, each step's loss, and a last random draw.
    state: list
    # What the user got from the adapter, if the run was watched.
    handle: object = None

    @property
    def logdir(self):
        return self.handle.logdir

    @property
    def findings(self):
        return self.handle.findings


class Adapter:
    """How the tests drive an adapter."""

    # What the adapter documents: whether it reads gradients "before" or "after" clipping.
    clipping: str

    def train(self, problem, steps, *, start=0, options=None):
        """Seed the framework, train on the batches from `start` on, and end the run.

        The framework's counter begins at `start`. With `options` None, the run is not watched;
        otherwise they go to the adapter as they are. Each batch's loss is logged as `loss`. The
        adapter's handle goes through `attached` before the first step.
        """
        raise NotImplementedError

    def attached(self, handle):
        """A test may replace this, to use the handle before training."""
        return handle

    def expected_clipping(self, problem):
        return self.clipping

    def watched(self, steps, problem=None, start=0, **options):
        options = {"logdir": "run", "strict": True} | options
        return self.train(problem or Problem(), steps, start=start, options=options)

    def run(self, steps, **options):
        return layerboard.read(self.watched(steps, **options).logdir)


class Contract(Adapter):
    # How many steps after a loss that is not finite the sample that it sets off may come.
    nan_sample_delays = (1,)

    def test_every_tensor_has_its_true_values(self):
        run = self.run(4, every=1)
        *history, final = Problem().expected(4)
        assert layer_tags(run.histograms) == layer_tags(run.stats) == TAGS
        for step, expected in enumerate(history):
            for tag in TAGS:
                assert_logged(run, tag, step, expected[tag], tolerance=1e-4)
                assert_buckets_are_exact(run.histograms[tag].buckets[step], expected[tag], 1e-4)
        for tag in PARAMETERS:
            assert_logged(run, tag, 4, final[tag])

    def test_scalars_have_their_true_values(self):
        run = self.run(3, every=1)
        for step, expected in enumerate(Problem().expected(3)[:3]):
            weights, gradients, updates = (
                np.sqrt(sum(np.sum(expected[tag + suffix] ** 2) for tag in PARAMETERS))
                for suffix in ("", "/gradients", "/updates")
            )
            for tag, value in {
                "loss": expected["loss"],
                "layerboard/learning_rate": LEARNING_RATE,
                "layerboard/gradient_norm": gradients,
                "layerboard/weight_norm": weights,
                "layerboard/update_ratio": updates / weights,
            }.items():
                assert run.scalars[tag].steps[step] == step
                assert run.scalars[tag].values[step] == pytest.approx(value, rel=1e-4), tag
        assert run.clipping == self.expected_clipping(Problem())

    def test_tensorboard_reads_it_with_both_readers(self):
        run = self.run(3, every=1)
        for reader in READERS:
            loaded = reader(run.path)
            assert layer_tags(loaded.histograms) == TAGS
            assert loaded.steps("hidden/weights") == [0, 1, 2, 3]
            assert loaded.steps("output/activations") == loaded.steps("loss") == [0, 1, 2]
            assert any("hidden" in node.name for node in loaded.graph.node)
            for tag, points in loaded.histograms.items():
                np.testing.assert_array_equal(points[-1][1], run.histograms[tag].buckets[-1])
        assert len(event_files(run.path)) == 1

    def test_training_is_unchanged_bit_for_bit(self):
        plain = self.train(Problem(noisy=True), 7)
        watched = self.watched(7, Problem(noisy=True), every=2)
        assert_identical(plain.state, watched.state)
        assert list(layerboard.read("run").stats["output/activations"].steps) == [0, 2, 4, 6]

    def test_default_schedule_and_final_weights(self):
        run = self.run(11)
        assert list(run.stats["hidden/weights/gradients"].steps) == [0, 1, 2, 4, 8]
        assert list(run.stats["hidden/weights"].steps) == [0, 1, 2, 4, 8, 11]
        assert run.findings == []

    def test_layers_are_described_in_forward_order(self):
        hidden, output = self.run(1).layers
        assert (hidden.name, hidden.kind, hidden.parameter_count) == ("hidden", "dense", 40)
        assert (output.name, output.inputs, output.output_shape[-1]) == ("output", ("hidden",), 3)
        assert {each.tag for each in hidden.parameters} == {"hidden/weights", "hidden/biases"}

    def test_kinds_and_patterns_narrow_the_log(self):
        run = self.run(2, kinds=["gradients", "activations"], include="*t", exclude="hid*")
        expected = {"output/activations", "output/weights/gradients", "output/biases/gradients"}
        assert set(run.histograms) == expected

    def test_layer_scalars_and_hparams(self):
        run = self.run(1, layer_scalars=True, hparams={"width": 8, "net": {"name": "tiny"}})
        assert {f"{tag}/norm" for tag in TAGS} <= set(run.scalars)
        norm = np.linalg.norm(Problem().initial_weights()["hidden/weights"])
        assert run.scalars["hidden/weights/norm"].values[0] == pytest.approx(norm)
        assert run.hparams == {"width": 8, "net/name": "tiny"}

    def test_a_pattern_that_matches_nothing_warns(self):
        with pytest.warns(LayerboardWarning, match="'hiden' matches no layer.*hidden"):
            run = self.run(1, exclude="hiden")
        assert layer_tags(run.histograms) == TAGS

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"kinds": "gradient"}, "'gradient'.*weights, activations, gradients, updates"),
            ({"every": 0}, "every.*0"),
            ({"ignore": "dead"}, "'dead'.*dead-units"),
            ({"evry": 2}, "'evry'.*every"),
        ],
    )
    def test_a_wrong_option_raises_before_anything_is_written(self, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            self.watched(1, **options)
        assert not Path("run").exists()

    def test_says_once_where_the_logs_go(self, capfd):
        self.watched(3)
        output = "".join(capfd.readouterr())
        (line,) = (each for each in output.splitlines() if each.startswith("layerboard:"))
        assert re.search("logging to run.*--logdir run", line)

    def test_a_second_run_leaves_the_first_alone(self):
        first = self.watched(2)
        (file,) = event_files("run")
        before = file.read_bytes()
        second = self.watched(1)
        assert Path(second.logdir) == Path(first.logdir) / "run_2"
        assert file.read_bytes() == before
        assert list(layerboard.read(second.logdir).stats["hidden/weights"].steps) == [0, 1]

    def test_a_resume_overlaps_under_no_reader(self):
        first = self.watched(6, every=1)
        resumed = self.watched(4, start=3, every=1)
        assert resumed.logdir == first.logdir
        assert len(event_files("run")) == 2
        assert list(layerboard.read("run").stats["hidden/weights"].steps) == list(range(8))
        for reader in READERS:
            assert reader("run").steps("hidden/weights") == list(range(8))
            assert reader("run").steps("loss") == list(range(7))

    def test_a_resume_joins_the_run_of_its_own_experiment(self):
        first, second = (self.watched(4, every=1, hparams={"job": job}).logdir for job in "AB")
        assert self.watched(3, start=2, every=1, hparams={"job": "A"}).logdir == first
        assert list(layerboard.read(first).stats["hidden/weights"].steps) == list(range(6))
        other = layerboard.read(second)
        assert (list(other.scalars["loss"].steps), other.hparams) == ([0, 1, 2, 3], {"job": "B"})

    def test_a_second_experiment_from_one_checkpoint_does_not_hide_the_first(self):
        first, second = (self.watched(steps, start=2, every=1).logdir for steps in (4, 1))
        assert first != second
        assert list(layerboard.read(first).scalars["loss"].steps) == [2, 3, 4, 5]

    def test_the_handle_logs_at_the_latest_update_and_keeps_every_value(self):
        handle = self.watched(3).handle
        handle.log({"val/score": 1}, other=2)
        handle.log({"val/score": 3})
        handle.log(step=7, other=4)
        handle.writer.add_scalar("direct", 5, 9)
        handle.flush()
        scalars = layerboard.read(handle.logdir).scalars
        points = {
            tag: list(zip(each.steps, each.values, strict=True)) for tag, each in scalars.items()
        }
        assert (points["val/score"], points["other"]) == ([(2, 1), (2, 3)], [(2, 2), (7, 4)])
        assert points["direct"] == [(9, 5)]
        assert len(event_files(handle.logdir)) == 1

    def test_the_handle_works_before_the_first_step(self, monkeypatch):
        def attached(handle):
            handle.writer.add_scalar("early", 1, 0)
            handle.sample()
            return handle

        monkeypatch.setattr(self, "attached", attached)
        run = self.run(3, start=1, every=100)
        assert list(run.stats["hidden/activations"].steps) == [1]
        assert list(run.scalars["early"].values) == [1]

    def test_nan_is_counted_and_training_goes_on(self):
        with pytest.warns(LayerboardWarning):
            run = self.run(4, problem=Problem(poisoned_step=2), every=1)
        assert list(run.stats["hidden/activations"].nan[:3]) == [0, 0, 8]
        assert run.stats["output/weights"].nan[-1] == 24
        assert python_reader(run.path).steps("hidden/activations") == [0, 1, 2]

    def test_a_nan_loss_between_samples_sets_off_one_sample(self):
        with pytest.warns(LayerboardWarning, match="non-finite") as caught:
            outcome = self.watched(9, Problem(poisoned_step=3), every=100)
        run = layerboard.read(outcome.logdir)
        first, step = run.stats["hidden/activations"].steps
        assert first == 0
        assert step - 3 in self.nan_sample_delays
        assert [table.step for table in run._tables] == [0, step, 9]
        assert run._tables[1].facts.non_finite_loss_step == 3
        assert np.isnan(run.scalars["loss"].values[list(run.scalars["loss"].steps).index(3)])
        assert [finding.rule for finding in outcome.findings] == ["non-finite"]
        # A later sample cannot show where it began, but the adapter may have looked at once.
        is_traced = step == 3 or run._tables[1].facts.non_finite_origin
        advice = f"non-finite in {_poisoned(run)}" if is_traced else "trace_nan"
        assert any(advice in str(each.message) for each in caught)

    def test_trace_nan_pins_a_nan_between_samples(self):
        with pytest.warns(LayerboardWarning, match="non-finite"):
            outcome = self.watched(7, Problem(poisoned_step=3), every=100, trace_nan=True)
        run = layerboard.read(outcome.logdir)
        (finding,) = run.findings
        assert (finding.rule, finding.severity) == ("non-finite", "error")
        assert (finding.layer, finding.step) == (_poisoned(run), 3)
        assert list(run.stats["hidden/activations"].steps) == [0, 3]
        assert [str(each) for each in outcome.findings] == [str(finding)]

    def test_what_on_finding_raises_stops_the_run(self):
        class StopError(Exception):
            pass

        def stop(finding):
            raise StopError(finding.rule)

        poisoned = Problem(poisoned_step=1)
        with pytest.warns(LayerboardWarning), pytest.raises(StopError) as caught:
            self.watched(6, poisoned, every=1, on_finding=stop, strict=False)
        assert (caught.type, caught.value.args) == (StopError, ("non-finite",))
        assert list(layerboard.read("run").stats["hidden/activations"].steps) == [0, 1]

    @pytest.mark.parametrize("switch", ["option", "environment"])
    def test_switched_off_it_leaves_nothing_and_the_handle_answers(
        self, switch, monkeypatch, capfd
    ):
        def attached(handle):
            handle.sample()
            handle.log(early=1)
            handle.writer.add_text("note", "unwritten")
            return handle

        plain, threads = self.train(Problem(), 2), set(threading.enumerate())
        monkeypatch.setattr(self, "attached", attached)
        monkeypatch.setenv("LAYERBOARD", "off" if switch == "environment" else "on")
        calls = []
        outcome = self.watched(
            2, enabled=switch == "environment", hparams={"a": 1}, on_metrics=calls.append
        )
        outcome.handle.flush()
        assert_identical(plain.state, outcome.state)
        assert (outcome.findings, calls, Path(outcome.logdir).name) == ([], [], "run")
        assert not Path("run").exists()
        assert not [t for t in set(threading.enumerate()) - threads if "layerboard" in t.name]
        assert "layerboard:" not in capfd.readouterr().err

    def test_on_metrics_gets_our_scalars_of_each_sample_and_the_count_of_findings(self):
        calls, threads = {}, set()

        def on_metrics(metrics, *, step):
            calls[step] = metrics
            threads.add(threading.current_thread())

        with pytest.warns(LayerboardWarning, match="non-finite"):
            run = self.run(3, problem=Problem(poisoned_step=2), every=1, on_metrics=on_metrics)
        assert (list(calls), threads) == ([0, 1, 2], {threading.current_thread()})
        assert [each["layerboard/findings"] for each in calls.values()] == [0, 0, 1]
        for tag in ("layerboard/gradient_norm", "layerboard/update_ratio"):
            assert calls[1][tag] == pytest.approx(run.scalars[tag].values[1])
        assert "loss" not in calls[1]

    def test_a_failure_in_on_metrics_is_one_warning(self):
        with pytest.warns(LayerboardWarning, match="on_metrics.*ZeroDivisionError") as caught:
            run = self.run(3, every=1, strict=False, on_metrics=lambda metrics, step: 1 / 0)
        assert sum(each.category is LayerboardWarning for each in caught) == 1
        assert list(run.stats["hidden/activations"].steps) == [0, 1, 2]

    def test_a_run_that_captures_no_step_says_so_and_has_its_final_weights(self):
        with pytest.warns(LayerboardWarning, match="no training step was captured"):
            run = self.run(1, start=1, every=5)
        assert set(run.stats) == set(PARAMETERS)
        assert list(run.stats["hidden/weights"].steps) == [2]

    def test_a_schedule_that_misses_every_step_is_named_as_the_cause(self):
        with pytest.warns(LayerboardWarning, match="no training step was captured") as caught:
            self.watched(1, start=1, every=5)
        assert "`every`" in str(caught.pop(LayerboardWarning).message)

    def test_an_unwritable_folder_never_ends_the_run(self):
        Path("file").touch()
        with pytest.warns(LayerboardWarning) as caught:
            watched = self.watched(3, logdir="file/run", strict=False)
        assert sum("could not write" in str(each.message) for each in caught) == 1
        assert_identical(self.train(Problem(), 3).state, watched.state)

    def test_logdir_may_be_a_path_under_home(self, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        outcome = self.watched(1, logdir=Path("~/my runs/é"))
        assert outcome.logdir == str(tmp_path / "my runs" / "é")
        shutil.move(outcome.logdir, "moved")
        assert layer_tags(layerboard.read("moved").histograms) == TAGS

    def test_a_remote_logdir_follows_the_same_rules(self, tmp_path):
        url = f"memory://bucket/{tmp_path.name}"
        self.watched(1, logdir=url)
        second = self.watched(4, logdir=url, every=1).logdir
        assert self.watched(3, start=2, logdir=url, every=1).logdir == second == f"{url}/run_2"
        assert list(layerboard.read(second).stats["hidden/weights"].steps) == list(range(6))
        assert not list(tmp_path.rglob("*tfevents*"))
