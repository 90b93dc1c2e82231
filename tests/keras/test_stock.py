import keras
import keras_tuner

import layerboard
from layerboard.keras import Board
from tests.keras import stock
from tests.keras.harness import normal


class TestStock(stock.Stock):
    keras = keras


if keras.backend.backend() == "tensorflow":

    class TestSummaries(stock.TensorFlowSummaries):
        keras = keras


def test_each_trial_of_a_tuner_has_a_run_with_its_hyperparameters():
    class Tuned(keras_tuner.HyperModel):
        def build(self, hp):
            hidden = keras.layers.Dense(hp.Choice("units", [2, 3]), name="hidden")
            model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        def fit(self, hp, model, *args, callbacks, **kwargs):
            board = Board("sweep", hparams=hp.values, replay=False, strict=True)
            return model.fit(*args, callbacks=[*callbacks, board], **kwargs)

    keras_tuner.GridSearch(Tuned(), "loss").search(normal(8, 4), normal(8, 1), verbose=0)
    runs = layerboard.read_runs("sweep")
    found = [(each.hparams, each.stats["hidden/biases"].count[0]) for each in runs]
    assert found == [({"units": 2}, 2), ({"units": 3}, 3)]
