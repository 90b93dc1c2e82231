"""The gradient's norm, which is followed at every step where the step returns it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerboard
from layerboard.jax import watch
from tests.jax.training import compare, forward, linen_state, nnx_pair, parameters, squared_error
from tests.support.problem import BATCH, LEARNING_RATE, Problem, gradient_norm
from tests.support.scenarios import scalars_of

TAG, STEPS = "layerboard/gradient_norm", 5
PROBLEM = Problem()
BATCHES = [PROBLEM.batch(step) for step in range(STEPS)]
norm_of = optax.tree.norm


def true_norms(problem=PROBLEM):
    return dict(enumerate(map(gradient_norm, problem.expected(STEPS)[:STEPS])))


def by_optax(gradients, limit):
    return optax.clip_by_global_norm(limit).update(gradients, optax.EmptyState())[0]


def by_hand(gradients, limit):
    factor = jnp.minimum(1, limit / norm_of(gradients))
    return jax.tree.map(lambda each: factor * each, gradients)


def step_with(metrics, clip=by_optax, limit=1e9, axis=None):
    """`metrics` is given the gradients, those after clipping, and the new weights."""

    def step(state, x, y):
        loss, raw = jax.value_and_grad(lambda p: squared_error(forward(p, x), y))(state.params)
        loss, mean = jax.lax.pmean((loss, raw), axis) if axis else (loss, raw)
        state = state.apply_gradients(grads=(clipped := clip(mean, limit)))
        return state, loss, metrics(raw, clipped, state.params)

    return jax.pmap(step, axis) if axis else jax.jit(step)


def followed(step, state=linen_state, batches=BATCHES, **options):
    return scalars_of(compare(step, state, batches, every=3, **options), TAG)


def unnamed(raw, clipped, params):
    return norm_of(params), norm_of(clipped), norm_of(raw["output"]), norm_of(raw)


def as_in_maxtext(raw, clipped, params):
    norms = {"grad_norm": clipped, "raw_grad_norm": raw, "param_norm": params}
    return {"scalar": {f"learning/{name}": norm_of(each) for name, each in norms.items()}}


@pytest.mark.parametrize("clip", [by_optax, by_hand])
@pytest.mark.parametrize("limit", [0.1, 1e9])
def test_it_is_found_among_other_norms_with_no_name(clip, limit):
    run = compare(step_with(unnamed, clip, limit), linen_state, BATCHES, every=3)
    assert scalars_of(run, TAG) == pytest.approx(true_norms(Problem(clip_norm=limit)), 1e-4)
    assert run._tables[0].facts.norm_before_clipping
    assert run.clipping == ("after" if clip is by_hand else "before")


@pytest.mark.parametrize("clip", [by_optax, by_hand])
def test_no_other_norm_is_taken_though_it_has_the_name_or_the_value(clip):
    def decoys(raw, clipped, params):
        capped, update = jnp.minimum(norm_of(raw), 1e9), LEARNING_RATE * norm_of(raw)
        return {"grad_norm": norm_of(params), "l2_grads": norm_of(clipped), "a": (capped, update)}

    assert list(followed(step_with(decoys, clip))) == [0, 3]


def test_beside_clipping_by_hand_no_larger_number_is_taken():
    def metrics(raw, clipped, params):
        return norm_of(raw) ** 2, 100 * norm_of(raw) / norm_of(params), norm_of(raw)

    norms = followed(step_with(metrics, by_hand, 0.1))
    assert norms == pytest.approx(true_norms(Problem(clip_norm=0.1)), 1e-4)


def test_nor_is_one_layers_norm():
    assert list(followed(step_with(lambda raw, *_: norm_of(raw["output"]), by_hand, 0.1))) == [0, 3]


@pytest.mark.parametrize("options", [{"replay": False}, {"kinds": ["weights", "activations"]}])
@pytest.mark.parametrize("metrics", [as_in_maxtext, lambda raw, *_: {"l2_grads": norm_of(raw)}])
def test_where_no_gradients_are_read_it_goes_by_its_name(metrics, options):
    norms = followed(step_with(metrics, limit=0.1), **options)
    assert norms == pytest.approx(true_norms(Problem(clip_norm=0.1)), 1e-4)


def test_without_a_replay_no_unnamed_number_is_taken_nor_is_a_norm_the_loss():
    assert TAG not in compare(step_with(unnamed), linen_state, BATCHES, replay=False).scalars
    step = step_with(lambda raw, *_: {"grad_norm": norm_of(raw)})
    run = compare(jax.jit(lambda *args: step(*args)[::2]), linen_state, BATCHES, replay=False)
    assert "layerboard/loss" not in run.scalars


def test_an_nnx_step_whose_optimizer_clips():
    @nnx.jit
    def step(model, optimizer, x, y):
        loss, gradients = nnx.value_and_grad(lambda model: squared_error(model(x), y))(model)
        optimizer.update(model, gradients)
        leaves = jax.tree.leaves(gradients)
        return jnp.linalg.norm(jnp.stack([jnp.linalg.norm(each) for each in leaves])), loss

    def call(step, pair, batch):
        step(*pair, *batch)
        return pair

    problem = Problem(clip_norm=0.1)
    norms = followed(step, lambda: nnx_pair(problem), call=call)
    assert norms == pytest.approx(true_norms(problem), 1e-4)


def test_under_pmap_it_is_that_of_the_mean_gradient():
    def metrics(own, _, params):
        return norm_of(own), norm_of(jax.lax.pmean(own, "devices"))

    def state():
        return jax.tree.map(lambda x: jnp.stack([x, x]), linen_state())

    batches = jax.tree.map(lambda x: x.reshape(2, BATCH // 2, -1), BATCHES)
    norms = followed(step_with(metrics, axis="devices"), state, batches)
    assert norms == pytest.approx(true_norms(), 1e-4)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("calls", [1, 2])
def test_that_of_a_micro_batch_is_not_the_steps(calls, replay):
    """Each batch comes twice, so that the two would agree at every sample."""
    tx = optax.MultiSteps(optax.sgd(LEARNING_RATE), calls)
    step = step_with(as_in_maxtext, clip=lambda gradients, _: gradients)
    batches = [each for each in BATCHES for _ in range(calls)]
    run = compare(step, lambda: linen_state(tx=tx), batches, every=3, replay=replay)
    steps = range(STEPS) if calls == 1 else [0, 3] * replay
    norms = scalars_of(run, TAG) if TAG in run.scalars else {}
    assert norms == pytest.approx({at: true_norms()[at] for at in steps}, 1e-4)


@pytest.mark.parametrize("otherwise", [{}, None])
def test_a_step_may_return_it_only_now_and_then(otherwise):
    @functools.partial(jax.jit, static_argnums=3)
    def step(state, x, y, is_asked):
        return step_with(as_in_maxtext if is_asked else lambda *_: otherwise)(state, x, y)

    norms = followed(step, batches=[(*batch, at % 2 == 0) for at, batch in enumerate(BATCHES)])
    assert norms == pytest.approx({at: true_norms()[at] for at in (0, 2, 3, 4)}, 1e-4)


@pytest.mark.parametrize("replay", [True, False])
def test_a_spike_in_it_alone_sets_off_a_burst(replay):
    @jax.jit
    def step(params, x, y, factor):
        def loss_of(params):
            loss = squared_error(forward(params, x), y)
            return loss + (factor - 1) * (loss - jax.lax.stop_gradient(loss))

        loss, raw = jax.value_and_grad(loss_of)(params)
        params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, by_hand(raw, 0.1))
        return params, {"loss": loss, "grad_norm": norm_of(raw)}

    def sampled(factor):
        params = parameters(PROBLEM)
        with watch(step, logdir="run", strict=True, budget=None, replay=replay) as watcher:
            for at in range(80):
                arguments = *PROBLEM.batch(at), np.float32(factor if at == 70 else 1)
                params, _ = jax.block_until_ready(watcher(params, *arguments))
        return set(layerboard.read(watcher.logdir).stats["hidden/weights"].steps)

    assert {73, 74, 75} <= sampled(100) - sampled(1)
