"""Training the shared problem in either Keras, for the contract suite."""

import random

import numpy as np

from layerboard.keras import Board
from tests.support.contract import Contract, Outcome
from tests.support.problem import BATCH, HIDDEN, INPUTS, LEARNING_RATE, OUTPUTS, PARAMETERS


def network(keras, problem, optimizer=None, **compiling):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(HIDDEN, name="hidden")
    output = keras.layers.Dense(OUTPUTS, name="output")
    noise = [keras.layers.Dropout(0.3), keras.layers.BatchNormalization()] if problem.noisy else []
    model = keras.Sequential([keras.Input((INPUTS,)), hidden, *noise, output])
    initial = [problem.initial_weights()[tag] for tag in PARAMETERS]
    hidden.set_weights(initial[:2])
    output.set_weights(initial[2:])
    stock = keras.optimizers.Adam if problem.noisy else keras.optimizers.SGD
    model.compile(optimizer or stock(LEARNING_RATE), "mse", **compiling)
    return model


def batches(problem, steps, start=0):
    xs, ys = zip(*map(problem.batch, range(start, start + steps)), strict=True)
    return np.concatenate(xs), np.concatenate(ys)


def fit(model, x, y=None, callbacks=(), **arguments):
    if y is not None:
        arguments = {"batch_size": BATCH} | arguments
    return model.fit(x, y, shuffle=False, verbose=0, callbacks=list(callbacks), **arguments)


def state_of(model, history):
    """All that watching must leave as it is."""
    variables = [*model.variables, *model.optimizer.variables]
    return [*(each.numpy() for each in variables), *history.history.values()]


class KerasContract(Contract):
    keras = None

    def train(self, problem, steps, *, start=0, options=None):
        board = None if options is None else Board(**options)
        model = network(self.keras, problem)
        model.optimizer.iterations.assign(start)
        history = fit(model, *batches(problem, steps, start), [board] if board else [])
        draws = [random.random(), np.random.random()]  # noqa: NPY002
        state = [*state_of(model, history), *draws]
        return Outcome(state, board.logdir, board.findings) if board else Outcome(state)
