"""A small regression problem, and its training worked out by hand in NumPy.

The network is `hidden` (dense, 4 to 8), then `output` (dense, 8 to 3), with no activation function.
The loss is the mean of the squared errors, and the optimizer plain gradient descent.
"""

from dataclasses import dataclass

import numpy as np

BATCH, INPUTS, HIDDEN, OUTPUTS = 16, 4, 8, 3
LEARNING_RATE = 0.05
PARAMETERS = ("hidden/weights", "hidden/biases", "output/weights", "output/biases")


@dataclass(frozen=True)
class Problem:
    # Put dropout and batch normalization between the layers, and train with Adam.
    noisy: bool = False
    # The step whose batch has a NaN among its inputs.
    poisoned_step: int | None = None

    def initial_weights(self):
        """By tag. A kernel is inputs x outputs, as in Keras."""
        random = np.random.default_rng(0)
        shapes = [(INPUTS, HIDDEN), (HIDDEN,), (HIDDEN, OUTPUTS), (OUTPUTS,)]
        values = [random.normal(0, 0.4, shape).astype(np.float32) for shape in shapes]
        return dict(zip(PARAMETERS, values, strict=True))

    def batch(self, step):
        random = np.random.default_rng(1000 + step)
        x = random.normal(size=(BATCH, INPUTS)).astype(np.float32)
        y = x[:, :OUTPUTS] - 0.5 * x[:, 1:] + random.normal(0, 0.3, (BATCH, OUTPUTS))
        if step == self.poisoned_step:
            x[0, 0] = np.nan
        return x, y.astype(np.float32)

    def expected(self, steps):
        """For each step, every tensor by tag and the `loss`; then the final weights."""
        weights = {tag: each.astype(np.float64) for tag, each in self.initial_weights().items()}
        history = []
        for step in range(steps):
            x, y = self.batch(step)
            hidden = x @ weights["hidden/weights"] + weights["hidden/biases"]
            output = hidden @ weights["output/weights"] + weights["output/biases"]
            to_output = 2 * (output - y) / y.size
            to_hidden = to_output @ weights["output/weights"].T
            slopes = [x.T @ to_hidden, to_hidden.sum(0), hidden.T @ to_output, to_output.sum(0)]
            seen = {"hidden/activations": hidden, "output/activations": output, **weights}
            for tag, slope in zip(PARAMETERS, slopes, strict=True):
                seen[f"{tag}/gradients"] = slope
                seen[f"{tag}/updates"] = -LEARNING_RATE * slope
                weights[tag] = weights[tag] - LEARNING_RATE * slope
            history.append(seen | {"loss": np.mean((output - y) ** 2)})
        return [*history, weights]
