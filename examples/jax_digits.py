"""A Flax NNX network learns scikit-learn's handwritten digits.

python examples/jax_digits.py            # logs/jax/healthy
python examples/jax_digits.py --broken   # logs/jax/broken
layerboard show logs/jax
"""

import argparse

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from layerboard.jax import watch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--broken", action="store_true", help="start the dense layer with a bias of -9")
parser.add_argument("--epochs", type=int, default=8)
arguments = parser.parse_args()

digits = load_digits()
images, labels = (digits.images / 16).astype("float32")[..., None], digits.target
TRAINING, BATCH = 1440, 32


class Network(nnx.Module):
    def __init__(self, bias, rngs):
        self.conv = nnx.Conv(1, 16, (3, 3), padding="VALID", rngs=rngs)
        self.dense = nnx.Linear(576, 64, bias_init=nnx.initializers.constant(bias), rngs=rngs)
        self.digit = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.conv(x)).reshape(len(x), -1)
        return self.digit(nnx.relu(self.dense(x)))


@nnx.jit
def train_step(model, optimizer, x, y):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


# With so low a bias, no input gets past the ReLU, and no gradient comes back to raise it.
model = Network(-9.0 if arguments.broken else 0.0, nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
random = np.random.default_rng(0)

train_step = watch(train_step, logdir=f"logs/jax/{'broken' if arguments.broken else 'healthy'}")
for epoch in range(arguments.epochs):
    for batch in random.permutation(TRAINING).reshape(-1, BATCH):
        train_step(model, optimizer, images[batch], labels[batch])
    accuracy = np.mean(model(images[TRAINING:]).argmax(-1) == labels[TRAINING:])
    train_step.log(val_accuracy=accuracy)
    print(f"epoch {epoch}: accuracy {accuracy:.1%}")
train_step.close()
