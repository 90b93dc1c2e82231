"""The contract's problems, in each of the styles that a JAX program may have."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from flax.training import train_state
from flax.training.dynamic_scale import DynamicScale

import layerboard
from layerboard.jax import watch
from tests.support.checks import assert_identical
from tests.support.contract import Outcome
from tests.support.problem import (
    HIDDEN,
    INPUTS,
    LEARNING_RATE,
    LOSS_SCALE,
    OUTPUTS,
    TABLE_ROWS,
    Problem,
)


def optimizer_for(problem):
    tx = (optax.adam if problem.noisy else optax.sgd)(LEARNING_RATE)
    if problem.clip_norm:
        tx = optax.chain(optax.clip_by_global_norm(problem.clip_norm), tx)
    return optax.MultiSteps(tx, problem.micro_batches) if problem.micro_batches > 1 else tx


def parameters(problem):
    names = {"weights": "kernel", "biases": "bias"}
    params = {}
    for tag, values in problem.initial_weights().items():
        layer, role = tag.split("/")
        name = "embedding" if problem.sparse and layer == "hidden" else names[role]
        params.setdefault(layer, {})[name] = jnp.asarray(values)
    return params


def squared_error(outputs, targets):
    return jnp.mean((outputs - targets) ** 2)


def forward(params, x):
    for layer in ("hidden", "output"):
        x = x @ params[layer]["kernel"] + params[layer]["bias"]
    return x


def arrays_of(tree):
    is_key = functools.partial(jax.dtypes.issubdtype, b=jax.dtypes.prng_key)
    leaves = map(jnp.asarray, jax.tree.leaves(tree))
    return [np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x) for x in leaves]


class LinenNetwork(nn.Module):
    problem: Problem = Problem()

    @nn.compact
    def __call__(self, x):
        first = nn.Embed if self.problem.sparse else nn.Dense
        x = first(*[TABLE_ROWS] * self.problem.sparse, HIDDEN, name="hidden")(x)
        if self.problem.noisy:
            x = nn.Dropout(0.3, deterministic=False)(x)
            x = nn.BatchNorm(use_running_average=False, name="norm")(x)
        repeated = nn.Dense(HIDDEN, name="repeated")
        for _ in range(self.problem.repeats):
            x = repeated(x)
        return nn.Dense(OUTPUTS, name="output")(x)


class State(train_state.TrainState):
    batch_stats: Any = None
    key: Any = None
    scale: Any = None


def linen_state(problem=Problem(), start=0, tx=None):  # noqa: B008
    params, stats, tx = parameters(problem), {}, tx or optimizer_for(problem)
    if problem.noisy:
        params["norm"] = {"scale": jnp.ones(HIDDEN), "bias": jnp.zeros(HIDDEN)}
        stats["norm"] = {"mean": jnp.zeros(HIDDEN), "var": jnp.ones(HIDDEN)}
    if problem.frozen:
        labels = {"hidden": "frozen", "output": "trained"}
        tx = optax.partition({"frozen": optax.set_to_zero(), "trained": tx}, labels)
    apply, key = LinenNetwork(problem).apply, jax.random.key(0)
    state = State.create(apply_fn=apply, params=params, tx=tx, batch_stats=stats, key=key)
    scale = DynamicScale(scale=LOSS_SCALE) if problem.overflowing_batches else None
    return state.replace(step=start, scale=scale)


def linen_step(state, x, y):
    key, dropout = jax.random.split(state.key)

    def loss_of(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        outputs, new = state.apply_fn(
            variables, x, rngs={"dropout": dropout}, mutable="batch_stats"
        )
        return squared_error(outputs, y), new.get("batch_stats", {})

    (loss, stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, batch_stats=stats, key=key), loss


def scaled_step(state, x, y, returns_norm=False):
    """In float16, as in Flax's ImageNet example."""

    def loss_of(params):
        params, inputs = jax.tree.map(lambda each: each.astype(jnp.float16), (params, x))
        return squared_error(state.apply_fn({"params": params}, inputs).astype(jnp.float32), y)

    scale, is_finite, loss, gradients = state.scale.value_and_grad(loss_of)(state.params)
    new = state.apply_gradients(grads=gradients, scale=scale)
    both = (new.params, new.opt_state), (state.params, state.opt_state)
    params, opt_state = jax.tree.map(functools.partial(jnp.where, is_finite), *both)
    metrics = {"loss": loss, "grad_norm": optax.tree.norm(gradients)} if returns_norm else loss
    return new.replace(params=params, opt_state=opt_state), metrics


class NnxNetwork(nnx.Module):
    def __init__(self, problem=Problem()):  # noqa: B008
        rngs, self.problem = nnx.Rngs(0), problem
        first = nnx.Embed if problem.sparse else nnx.Linear
        self.hidden = first(TABLE_ROWS if problem.sparse else INPUTS, HIDDEN, rngs=rngs)
        if problem.noisy:
            self.dropout, self.norm = nnx.Dropout(0.3, rngs=rngs), nnx.BatchNorm(HIDDEN, rngs=rngs)
        if problem.repeats:
            self.repeated = nnx.Linear(HIDDEN, HIDDEN, rngs=rngs)
        self.output = nnx.Linear(HIDDEN, OUTPUTS, rngs=rngs)
        nnx.update(self, parameters(problem))

    def __call__(self, x):
        x = self.hidden(x)
        if self.problem.noisy:
            x = self.norm(self.dropout(x))
        for _ in range(self.problem.repeats):
            x = self.repeated(x)
        return self.output(x)


def nnx_pair(problem=Problem(), start=0):  # noqa: B008
    model = NnxNetwork(problem)
    wrt = nnx.All(nnx.Param, nnx.PathContains("output")) if problem.frozen else nnx.Param
    optimizer = nnx.Optimizer(model, optimizer_for(problem), wrt=wrt)
    optimizer.step[...] += start
    return model, optimizer


def nnx_step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: squared_error(model(x), y))(model)
    optimizer.update(model, gradients)
    return loss


def train(adapter, problem, steps, start, options, step, state, call):
    """`call(step, state, x, y)` returns the next state and the loss."""
    watcher = None if options is None else adapter.attached(watch(step, **options))
    losses = []
    with watcher or contextlib.nullcontext():
        for at in range(start, start + steps):
            if at == problem.interrupted_step:
                raise problem.interruption
            parts = (np.split(each, problem.micro_batches) for each in problem.batch(at))
            for x, y in zip(*parts, strict=True):
                state, loss = call(watcher or step, state, x, y)
                losses.append(float(loss))
            if watcher:
                watcher.log(loss=np.mean(losses[-problem.micro_batches :]))
    return Outcome([*arrays_of(state), losses], watcher)


def compare(step, make_state, batches, call=None, **options):
    """Train watched and not, to the same bits. Returns the run. `step` returns the state first."""
    call = call or (lambda step, state, batch: step(state, *batch)[0])

    def final(step):
        return arrays_of(functools.reduce(functools.partial(call, step), batches, make_state()))

    with watch(step, **{"logdir": "run", "strict": True, "every": 1} | options) as watcher:
        watched = final(watcher)
    assert_identical(final(step), watched)
    return layerboard.read(watcher.logdir)
