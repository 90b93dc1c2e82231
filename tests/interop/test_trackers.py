"""Beside the real wandb, offline, and the real MLflow, on a file store."""

import argparse
import dataclasses
import json
import struct
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from tensorboard.plugins.hparams.api import HParam
from wandb.proto.wandb_internal_pb2 import Record

import layerboard
from layerboard import LayerboardWarning
from layerboard.torch import watch
from tests.lightning.helpers import Module, batches, board, trainer
from tests.support.tensorboard_readers import python_reader
from tests.torch.helpers import assert_no_hooks
from tests.transformers import helpers as hugging_face

NORM = "layerboard/gradient_norm"
BLOCK = 1 << 15


def train(
    after_step=lambda step, watcher: None, steps=6, before=lambda: None, model=None, **options
):
    torch.manual_seed(0)
    model = model or torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, **{"logdir": "run", "every": 2, "strict": True} | options) as watcher:
        before()
        for step in range(steps):
            optimizer.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
            after_step(step, watcher)
    return layerboard.read("run")


@pytest.fixture
def start_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    quiet = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "disable_git": True}
    yield lambda **more: wandb.init(mode="offline", dir=tmp_path, settings=quiet, **more)
    wandb.finish()


def wandb_rows():
    """The history that `wandb sync` would upload. The file is a LevelDB log."""
    wandb.finish()
    (file,) = Path("wandb").glob("offline-*/*.wandb")
    data, at, rows, pieces = file.read_bytes(), 7, [], b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % BLOCK if -at % BLOCK < 7 else 0
        if kind in (2, 3):  # the record goes on in the next block
            continue
        record, pieces = Record.FromString(pieces), b""
        if items := record.history.item:
            row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}
            rows.append({"_step": record.history.step.num} | row)
    return rows


# How people call `wandb.log` after each update, and the steps at which their rows then lie.
HABITS = {
    "from_0": (lambda step: wandb.log({"mine": step}, step=step), range(6)),
    "from_1": (lambda step: wandb.log({"mine": step}, step=step + 1), range(1, 7)),
    "no_step": (lambda step: wandb.log({"mine": step}), range(6)),
    "twice": (lambda step: [wandb.log({key: step}) for key in ("mine", "b")], range(0, 12, 2)),
    "never": (lambda step: None, []),
}


@pytest.mark.parametrize("habit", HABITS)
def test_wandb_gets_our_scalars_and_keeps_the_users_steps(habit, start_wandb):
    log, steps = HABITS[habit]
    # The function is taken before `init`, as under a trainer that calls that later.
    run = train(lambda step, _: log(step), before=start_wandb, on_metrics=wandb.log)
    rows = wandb_rows()
    assert [(r["_step"], r["mine"]) for r in rows if "mine" in r] == [
        (s, i) for i, s in enumerate(steps)
    ]
    ours = [row for row in rows if NORM in row]
    assert [row["layerboard/step"] for row in ours] == [0, 2, 4]
    assert habit == "twice" or [row["_step"] for row in ours] == [0, 2, 4]
    np.testing.assert_allclose([row[NORM] for row in ours], run.scalars[NORM].values, 1e-6)
    assert [row["layerboard/findings"] for row in ours] == [0, 0, 0]


def test_a_wandb_that_was_never_started_is_one_warning():
    with pytest.warns(LayerboardWarning, match=r"on_metrics.*wandb\.init") as caught:
        train(on_metrics=wandb.log, strict=False)
    assert len(caught) == 1


def test_mlflow_gets_our_scalars_under_names_that_it_takes(tmp_path):
    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
    with mlflow.start_run() as active:
        run = train(on_metrics=mlflow.log_metrics, layer_scalars=True)
    client, number = mlflow.MlflowClient(), active.info.run_id
    for tag in (NORM, "layerboard/loss"):
        history = client.get_metric_history(number, tag)
        assert [each.step for each in history] == [0, 2, 4]
        expected = run.scalars[tag].values[np.isin(run.scalars[tag].steps, [0, 2, 4])]
        np.testing.assert_allclose([each.value for each in history], expected, 1e-6)
    assert {"layerboard/findings", "_data_/inputs/norm"} < set(client.get_run(number).data.metrics)


def test_a_finding_after_mlflows_run_has_ended_joins_it_and_starts_no_other(tmp_path):
    def spoil(step, watcher):
        if step == 5:
            mlflow.end_run()
            model.weight.data.fill_(np.nan)

    model = torch.nn.Linear(2, 2)
    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
    number = mlflow.start_run().info.run_id
    with pytest.warns(LayerboardWarning, match="non-finite"):
        train(spoil, model=model, on_metrics=mlflow.log_metrics)
    assert mlflow.active_run() is None
    counts = mlflow.MlflowClient().get_metric_history(number, "layerboard/findings")
    assert [(each.step, each.value) for each in counts] == [(0, 0), (2, 0), (4, 0), (5, 1)]


def test_the_trainers_report_to_starts_the_runs_that_on_metrics_reaches(start_wandb, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := Path("mlruns").absolute().as_uri())
    mlflow.set_tracking_uri(store)
    callbacks = [
        hugging_face.board(logdir=name, on_metrics=function)
        for name, function in {"run": wandb.log, "other": mlflow.log_metrics}.items()
    ]
    start_wandb()
    for callback, tracker in zip(callbacks, ["wandb", "mlflow"], strict=True):
        hugging_face.trainer([callback], report_to=tracker, max_steps=2).train()
    rows = [row for row in wandb_rows() if "train/grad_norm" in row]
    assert [(row["train/global_step"], row["layerboard/step"]) for row in rows] == [(1, 1), (2, 2)]
    assert [row[NORM] for row in rows] == pytest.approx([row["train/grad_norm"] for row in rows])
    (logged,) = mlflow.search_runs(output_format="list")
    assert logged.data.metrics[NORM] == pytest.approx(logged.data.metrics["grad_norm"])


def test_lightning_passes_them_to_another_logger():
    other = CSVLogger("csv")
    trainer([board(on_metrics=other.log_metrics), other]).fit(Module(), batches(3))
    rows = np.genfromtxt(
        Path(other.log_dir) / "metrics.csv", delimiter=",", names=True, deletechars=""
    )
    ours = rows[~np.isnan(rows[NORM])]
    assert list(ours["step"]) == [0, 1, 2]
    np.testing.assert_allclose(ours[NORM], layerboard.read("run").scalars[NORM].values, 1e-6)


def test_log_takes_what_wandb_log_takes():
    def log(step, watcher):
        watcher.log({"val": {"top": {1: 0.5}}, "phase": "val", "none": None}, commit=False)
        watcher.log({"late": 1}, 9, True)
        watcher.log(data={"picture": wandb.Image(np.zeros((2, 2, 3), np.uint8)), "named": 2})

    run = train(lambda step, watcher: step == 3 and log(step, watcher))
    users = {
        tag: (*each.steps, *each.values) for tag, each in run.scalars.items() if "board" not in tag
    }
    assert users == {"val/top/1": (3, 0.5), "late": (9, 1), "named": (3, 2)}
    assert python_reader("run").text["phase"] == [(3, b"val")]
    assert b"picture" in next(Path("run").iterdir()).read_bytes()


def test_what_only_wandb_can_show_is_one_warning():
    with pytest.warns(LayerboardWarning, match="leaves out 'table', which is a Table") as caught:
        run = train(lambda _, watcher: watcher.log({"table": wandb.Table(["a"]), "kept": 1}))
    assert (len(caught), len(run.scalars["kept"].steps)) == (1, 6)


@dataclasses.dataclass(slots=True)
class Config:
    lr: float
    net: object


@pytest.mark.parametrize(
    "make",
    [
        lambda start: start(config={"lr": 0.1, "net": {"sizes": [1, 2]}}).config,
        lambda _: argparse.Namespace(lr=0.1, net=argparse.Namespace(sizes=[1, 2])),
        lambda _: Config(0.1, {"sizes": [1, 2]}),
        lambda _: OmegaConf.create({"lr": "${oc.decode:'0.1'}", "net": {"sizes": [1, 2]}}),
        lambda _: {HParam("lr"): 0.1, HParam("net/sizes"): [1, 2]},
    ],
    ids=["wandb", "namespace", "dataclass", "omegaconf", "tensorboard"],
)
def test_hparams_takes_the_usual_holders(make, start_wandb):
    hparams, expected = make(start_wandb), {"lr": 0.1, "net/sizes": "[1, 2]"}
    assert train(steps=1, hparams=hparams).hparams == expected
    board(logdir="lightning", hparams=hparams).finalize("failed")
    assert layerboard.read("lightning").hparams == expected


def test_an_omegaconf_value_that_cannot_be_resolved_stays_as_written():
    config = OmegaConf.create({"a": "???", "b": "${nowhere}", "c": "${d}", "d": 1})
    assert train(steps=1, hparams=config).hparams == {"a": "???", "b": "${nowhere}", "c": 1, "d": 1}


def test_switched_off_watch_attaches_nothing():
    model = torch.nn.Linear(2, 2)
    before, step = set(vars(model)), torch.optim.SGD.step
    watcher = watch(model, enabled=False, on_finding=print)
    assert_no_hooks(model)
    assert (set(vars(model)), torch.optim.SGD.step, watcher.findings) == (before, step, [])
