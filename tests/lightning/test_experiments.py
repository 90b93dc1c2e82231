"""One logger through several fits and evaluations: nothing is dropped, and nothing is merged."""

import gc
import weakref
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import layerboard
from layerboard import LayerboardWarning
from layerboard.lightning import internals
from tests.lightning.helpers import Module, Validated, batches, board, trainer
from tests.support.checks import assert_logged
from tests.support.problem import Problem
from tests.torch.helpers import Sharpness, array, assert_solves_problem


class Scored(Validated):
    def test_step(self, batch, batch_idx):
        self.log("test_loss", self(batch[0]).mean())


def users_scalars(folder):
    events = (
        e for f in Path(folder).rglob("*tfevents*") for e in LegacyEventFileLoader(str(f)).Load()
    )
    return sorted(
        (value.tag, event.step, value.simple_value)
        for event in events
        for value in event.summary.value
        if value.HasField("simple_value") and not value.tag.startswith(("layerboard/", "hp_metric"))
    )


def test_whatever_the_stock_logger_keeps_is_kept():
    for logger in (TensorBoardLogger("stock"), board()):
        fitting = trainer(logger, accumulate_grad_batches=2, val_check_interval=1)
        fitting.fit(model := Scored(), batches(4), batches(1))
        for step in (5, 6, 6):
            fitting.test(model, batches([step]), verbose=False)
        trainer(logger).validate(model, batches([7]), verbose=False)
        for value in range(3):
            logger.log_metrics({"no_step": value})
        logger.finalize("success")
    expected = users_scalars("stock")
    assert users_scalars("run") == expected
    read = layerboard.read("run").scalars
    for tag, count in {"val_loss": 5, "test_loss": 3, "no_step": 3}.items():
        assert len(read[tag].values) == count == sum(each[0] == tag for each in expected)


def test_each_fold_has_a_run_of_its_own():
    logger, folders = board(), []
    for _ in range(3):
        trainer(logger).fit(Module(), batches(2))
        folders.append(logger.logdir)
    assert [Path(each).name for each in folders] == ["run", "run_2", "run_3"]
    for folder in folders:
        assert_solves_problem(layerboard.read(folder), 2)


def test_a_resume_finds_its_run_by_the_modules_hyperparameters():
    class Named(Module):
        def __init__(self, job):
            super().__init__()
            self.save_hyperparameters()

    for job in "AB":
        (fitting := trainer(board())).fit(Named(job), batches(2))
        fitting.save_checkpoint(f"{job}.ckpt")
    trainer(logger := board(), max_epochs=2).fit(Named("A"), batches(2), ckpt_path="A.ckpt")
    assert Path(logger.logdir).name == "run"
    assert [len(layerboard.read(each).scalars["loss"].steps) for each in ("run", "run/run_2")] == [
        4,
        2,
    ]


def test_what_is_logged_before_a_folds_fit_stays_out_of_the_last_folds_run():
    class Named(Validated):
        def __init__(self, fold):
            super().__init__()
            self.save_hyperparameters()

    logger = board()
    for fold in (1, 2):
        (fitting := trainer(logger)).validate(model := Named(fold), batches(1), verbose=False)
        fitting.fit(model, batches(2))
    trainer(logger).validate(Named(2), batches(1), verbose=False)  # as if from a checkpoint
    for fold, folder in ((1, "run"), (2, "run/run_2")):
        run = layerboard.read(folder)
        assert (run.hparams, len(run.scalars["val_loss"].steps)) == ({"fold": fold}, 1)
    assert layerboard.read("run/evaluation").hparams == {"fold": 2}


@pytest.mark.parametrize(
    "saving",
    [
        {"every_n_train_steps": 3},
        {"save_on_train_epoch_end": False},
        {"save_on_train_epoch_end": True},
    ],
)
def test_a_resume_from_any_checkpoint_hides_no_step_before_it(saving):
    def fit(logger, **arguments):
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)
        options = {"callbacks": saver, "enable_checkpointing": True, "val_check_interval": 3}
        trainer(logger, max_epochs=2, **options).fit(
            Validated(), batches(6), batches(1), **arguments
        )

    for logger in (lambda: TensorBoardLogger("stock", version=0), board):
        fit(logger())
        fit(logger(), ckpt_path=min(Path("saved").iterdir(), key=lambda path: path.stat().st_mtime))
    stock = {step for tag, step, _ in users_scalars("stock") if tag == "loss"}
    assert list(layerboard.read("run").scalars["loss"].steps) == sorted(stock)


def test_a_subclass_may_have_a_writer_of_its_own():
    (logger := board()).writer = "mine"
    assert logger.writer == "mine"


def test_a_fitted_module_is_freed_though_its_logger_is_kept():
    trainer(logger := board()).fit(model := Module(), batches(2))
    reference = weakref.ref(model.hidden.weight)
    del model
    gc.collect()  # Lightning's module and trainer refer to each other
    assert reference() is None
    assert logger.findings == []


def test_weights_are_read_before_an_optimizer_moves_them_for_its_closure():
    class Sharp(Module):
        def configure_optimizers(self):
            return Sharpness(self.parameters())

    trainer(board()).fit(model := Sharp(), batches(1))
    run, initial = layerboard.read("run"), Problem().initial_weights()["output/biases"]
    assert_logged(run, "output/biases", 0, initial)
    assert_logged(run, "output/biases/updates", 0, array(model.output.bias) - initial, 1e-4)


def test_a_trainer_that_cannot_be_found_costs_one_warning(monkeypatch):
    # One more frame between the trainer and the logger, as a later release might have.
    monkeypatch.setattr(internals, "calling_trainer", lambda find=internals.calling_trainer: find())
    with pytest.warns(LayerboardWarning, match="find its trainer") as caught:
        trainer(board(), enable_autolog_hparams=False).fit(Module(), batches(2))
    assert sum(each.category is LayerboardWarning for each in caught) == 1
    assert len(layerboard.read("run").scalars["loss"].steps) == 2
