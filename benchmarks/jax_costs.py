"""`watch` on a jitted step with a Linen `TrainState`, which returns its loss and gradient norm."""

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from benchmarks import measure
from layerboard.jax import watch

RANDOM = np.random.default_rng(0)


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (5, 5))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(1024)(x.reshape(len(x), -1))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, 256)(tokens)
        for _ in range(4):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(4)(x))
            x = nn.LayerNorm()(x + nn.Dense(256)(nn.relu(nn.Dense(1024)(x))))
        return nn.Dense(256)(x)


class Deep(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal())(x))
        return x


def build(name):
    if name == "cnn":
        return Cnn(), RANDOM.normal(size=(100, 28, 28, 1)), RANDOM.integers(10, size=100)
    if name == "transformer":
        return Transformer(), *RANDOM.integers(256, size=(2, 8, 128))
    depth = 100 if name == "deep" else 1
    return Deep(depth), RANDOM.normal(size=(64, 64)), RANDOM.integers(64, size=64)


def train_step(state, x, y):
    def loss_of(params):
        logits = state.apply_fn({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), (loss, optax.tree.norm(gradients))


def time_steps(name, steps, options):
    model, *batch = build(name)
    x, y = map(jax.numpy.asarray, batch)
    params = jax.jit(model.init)(jax.random.key(0), x)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-4))
    step, stopwatch = jax.jit(train_step, donate_argnums=0), measure.Stopwatch(name)
    if options is not None:
        step = watch(step, strict=True, **options)
        stopwatch.flush = step.flush
    for _ in range(steps):
        stopwatch()
        # JAX returns before a step is done, which would put its time in the next one.
        state, _ = jax.block_until_ready(step(state, x, y))
    stopwatch()
    return stopwatch.steps


if __name__ == "__main__":
    measure.report_adapter(time_steps, 0.01, steps=(61, 41, 61), most_idle=50e-6)
