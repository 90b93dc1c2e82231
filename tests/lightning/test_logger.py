"""`BoardLogger` in the place of `TensorBoardLogger`."""

import copy
import ntpath
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import layerboard
from layerboard.lightning import BoardLogger
from layerboard.lightning.layout import STOCK_NAME, Layout
from layerboard.storage import files
from tests.faults import disks
from tests.lightning.helpers import Module, Validated, batches, board, trainer
from tests.support.processes import python_processes
from tests.support.tensorboard_readers import READERS
from tests.torch.helpers import assert_solves_problem


class Tuned(Validated):
    def __init__(self, width=8, schedule=(1, 2)):
        super().__init__()
        self.save_hyperparameters()


def files_under(root):
    names = (path.relative_to(root).as_posix() for path in Path(root).rglob("*") if path.is_file())
    return sorted(re.sub(r"tfevents\..*", "tfevents", name) for name in names)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"name": "mine", "version": 3, "prefix": "p"},
        {"name": None, "version": "v", "sub_dir": "tb"},
    ],
)
def test_files_and_metrics_are_where_the_stock_logger_puts_them(layout):
    loggers = (
        TensorBoardLogger("stock", **layout),
        BoardLogger("ours", strict=True, flush_secs=1, **layout),
    )
    for logger in loggers:
        fitting = trainer(logger, enable_checkpointing=True)
        fitting.fit(Tuned(), batches(3), batches(1))
        assert fitting.log_dir == logger.log_dir
    stock, ours = loggers
    assert files_under("ours") == files_under("stock")
    for name in ("name", "version", "sub_dir"):
        assert getattr(ours, name) == getattr(stock, name)
    assert ours.log_dir == stock.log_dir.replace("stock", "ours")
    saved = [Path(each.log_dir, "hparams.yaml").read_text() for each in loggers]
    assert saved[0] == saved[1]
    theirs, mine = (layerboard.read(each.log_dir).scalars for each in loggers)
    assert {tag for tag in mine if not tag.startswith("layerboard/")} == {
        tag for tag in theirs if "hp_metric" not in tag
    }
    for tag in mine.keys() & theirs.keys():
        assert dict(zip(mine[tag].steps, mine[tag].values, strict=True)) == dict(
            zip(theirs[tag].steps, theirs[tag].values, strict=True)
        )


def test_versions_count_up():
    for expected in (0, 1):
        trainer(logger := BoardLogger("logs", strict=True)).fit(Module(), batches(1))
        assert logger.logdir == os.path.abspath(f"logs/lightning_logs/version_{expected}")


def test_with_no_folder_the_run_and_its_checkpoints_go_under_logs():
    logger = BoardLogger(strict=True)
    trainer([logger, CSVLogger("csv")], enable_checkpointing=True).fit(Module(), batches(2))
    assert re.fullmatch(r"logs/\d{4}-\d\d-\d\d_[-\d]{8}", os.path.relpath(logger.logdir))
    assert files_under(logger.logdir) == [
        "checkpoints/epoch=0-step=2.ckpt",
        "events.out.tfevents",
        "hparams.yaml",
    ]
    assert_solves_problem(layerboard.read(logger.logdir), 2)
    checkpoint = torch.load(next(Path("logs").rglob("*.ckpt")))
    assert [key.partition("{")[0] for key in checkpoint["callbacks"]] == ["ModelCheckpoint"]


def test_checkpoints_stay_put_when_the_log_moves_to_run_2():
    for _ in range(2):
        trainer(logger := board(), enable_checkpointing=True).fit(Module(), batches(1))
    assert logger.logdir == os.path.abspath("run/run_2")
    assert {path.parent for path in Path("run").rglob("*.ckpt")} == {Path("run/checkpoints")}


def test_save_dir_with_logdir_is_an_error():
    with pytest.raises(ValueError, match=r"logdir=.*save_dir"):
        BoardLogger("logs", logdir="run")


def test_a_named_version_resumes_even_after_early_writes():
    first = trainer(BoardLogger("logs", version=0, every=1, strict=True), enable_checkpointing=True)
    first.fit(Module(), batches(2))
    logger = BoardLogger("logs", version=0, every=1, strict=True)
    logger.experiment.add_text("note", "resumed", 2)
    path = first.checkpoint_callback.best_model_path
    trainer(logger, max_epochs=2).fit(Module(), batches(range(2, 4)), ckpt_path=path)
    assert logger.logdir == first.logger.logdir
    assert_solves_problem(layerboard.read(logger.logdir), 4)
    for reader in READERS:
        loaded = reader(logger.logdir)
        assert (loaded.steps("hidden/weights"), list(loaded.text)) == ([0, 1, 2, 3, 4], ["note"])


def test_hyperparameters_come_in_one_record_with_the_real_metrics():
    logger = board(hparams={"data": "digits"})
    logger.log_hyperparams({"seed": 3})
    trainer(logger).fit(Tuned(width=16), batches(2), batches(1))
    run = layerboard.read("run")
    assert run.hparams == {"data": "digits", "seed": 3, "width": 16, "schedule": "(1, 2)"}
    assert {tag for tag in run.scalars if "/" not in tag} == {"loss", "val_loss", "epoch"}
    assert yaml.full_load(Path("run/hparams.yaml").read_text())["width"] == 16


def test_experiment_has_every_summary_writer_method_and_one_file():
    experiment = board().experiment
    assert all(hasattr(experiment, name) for name in dir(SummaryWriter) if not name.startswith("_"))
    figure = Figure()
    figure.subplots().plot([1, 2])
    experiment.add_scalar("scalar", 1, 0)
    experiment.add_scalars("group", {"a": 1, "b": 2}, 0)
    experiment.add_histogram("histogram", torch.arange(9), 0)
    experiment.add_figure("figure", figure, 0)
    experiment.add_images("images", np.zeros((2, 3, 4, 4)), 0)
    experiment.add_audio("audio", torch.zeros(1, 100), 0)
    experiment.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.9]), 0)
    experiment.add_embedding(torch.eye(3), tag="points", global_step=0)
    experiment.add_graph(torch.nn.Linear(2, 2), torch.ones(1, 2))
    experiment.add_hparams({"rate": 0.1}, {"score": 2})
    experiment.close()
    assert [name for name in files_under("run") if "tfevents" in name] == ["events.out.tfevents"]
    assert "00000/points/tensors.tsv" in files_under("run")
    loaded = EventAccumulator("run").Reload()
    tags = {
        "scalar",
        "group/a",
        "group/b",
        "histogram",
        "figure",
        "images",
        "audio",
        "curve",
        "score",
    }
    assert tags < set(loaded.Tags()["tensors"])
    assert loaded.Graph().node


def test_a_url_is_joined_by_slashes_on_windows_too(monkeypatch):
    monkeypatch.setattr(files, "os", SimpleNamespace(path=ntpath))
    for arguments in (
        ("memory://bucket/a/version_1", None, STOCK_NAME, None, None),
        (None, "memory://bucket", "a", 1, None),
    ):
        assert Layout.of(*arguments).log_dir == "memory://bucket/a/version_1"


def test_a_bare_bucket_stays_remote():
    logger = board(logdir="memory://bucket")
    assert (logger.save_dir, logger.logdir) == ("memory://bucket", "memory://bucket")


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_evaluating_first_does_not_split_a_resumed_run(stage):
    class Predicting(Tuned):
        def predict_step(self, batch):
            return self(batch[0])

    first = trainer(board(), enable_checkpointing=True)
    first.fit(Predicting(), batches(2), batches(1))
    path = first.checkpoint_callback.best_model_path
    second = trainer(board(), max_epochs=2)
    getattr(second, stage)(Predicting(), batches(1), ckpt_path=path)
    second.fit(Predicting(), batches(range(2, 4)), batches(1), ckpt_path=path)
    run = layerboard.read("run")
    assert_solves_problem(run, 4)
    assert list(run.scalars["val_loss"].steps) == [1, 3]
    assert Path("run/evaluation").exists() == (stage == "validate")


def test_a_second_trainers_checkpoint_resumes_on_the_same_axis():
    logger, module = board(), Module()
    trainer(logger).fit(module, batches(2))
    (second := trainer(logger)).fit(module, batches([2]))
    second.save_checkpoint("second.ckpt")
    trainer(board(), max_epochs=2).fit(Module(), batches([3]), ckpt_path="second.ckpt")
    assert_solves_problem(layerboard.read("run"), 4)


def test_a_callback_may_hold_the_logger_and_copy_it():
    class Holder(Callback):
        logger = board()

        def on_train_batch_end(self, *_):
            copy.deepcopy(self.logger)

    module = Module()
    for steps in (range(2), range(2, 4)):
        trainer(Holder.logger, callbacks=Holder()).fit(module, batches(steps))
    assert_solves_problem(layerboard.read("run"), 4)
    assert files_under("run") == ["events.out.tfevents", "hparams.yaml"]


def test_the_final_weights_are_those_that_other_callbacks_leave():
    swap = LambdaCallback(on_train_end=lambda _, module: module.output.bias.data.fill_(7))
    trainer(board(), callbacks=swap).fit(Module(), batches(1))
    assert layerboard.read("run").stats["output/biases"].mean[-1] == 7


def test_pytorch_lightning_alone_is_enough():
    script = """
import sys
sys.modules["lightning"] = None  # as if it were not installed
from layerboard.lightning import BoardLogger
import pytorch_lightning as pl, torch

class Module(pl.LightningModule):
    def training_step(self, batch):
        return self.fc(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

module = Module()
module.fc = torch.nn.Linear(4, 2)
trainer = pl.Trainer(logger=BoardLogger(logdir="run", strict=True), accelerator="cpu", max_epochs=1)
trainer.fit(module, torch.utils.data.DataLoader(torch.ones(3, 4)))
"""
    python_processes(["-c", script])
    assert list(layerboard.read("run").stats["fc/activations"].steps) == [0, 1, 2]


@pytest.mark.parametrize("logdir", ["logs/run", None])
def test_a_disk_that_has_stalled_does_not_hold_up_a_fit(logdir, monkeypatch):
    with disks.unanswering("logs", monkeypatch), pytest.warns(layerboard.LayerboardWarning):  # noqa: PT031
        logger = board(logdir=logdir, strict=False)
        trainer(logger).fit(Tuned(), batches(3))
    logger.experiment.flush()
    assert_solves_problem(layerboard.read(logger.log_dir), 3)


def test_hyperparameters_that_are_slow_to_save_are_no_stall(monkeypatch):
    """A module among them takes YAML minutes, and training must not change it meanwhile."""

    def represent(dumper, value):
        threads.add(threading.current_thread())
        return dumper.represent_str("backbone")

    threads = set()
    monkeypatch.setitem(yaml.Dumper.yaml_representers, torch.nn.ReLU, represent)
    trainer(board()).fit(Tuned(width=torch.nn.ReLU()), batches(1))
    assert threads == {threading.current_thread()}
    assert "width: backbone" in Path("run/hparams.yaml").read_text()
