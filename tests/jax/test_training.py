"""Steps, optimizers and findings."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import layerboard
from layerboard import LayerboardWarning
from layerboard.jax import watch
from tests.jax import training
from tests.jax.training import compare, linen_state, linen_step
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, LEARNING_RATE, Problem
from tests.support.scenarios import scalars_of

STEP = jax.jit(linen_step)
PROBLEM = Problem()
BATCHES = [PROBLEM.batch(step) for step in range(3)]
EXPECTED = PROBLEM.expected(3)


def train(step, state, steps):
    for at in range(steps):
        state, _ = step(state, *PROBLEM.batch(at))
    return state


def steps_of(folder="run", tag="hidden/weights/gradients"):
    return list(layerboard.read(folder).stats[tag].steps)


class TestSteps:
    @pytest.mark.parametrize("micro_batches", [1, 2])
    def test_a_step_that_is_not_sampled_never_waits(self, micro_batches, monkeypatch):
        """Reading any array fails here, and none is ready, as on a device that lags behind."""
        state = linen_state(Problem(micro_batches=micro_batches))
        with watch(STEP, logdir="run", strict=True, every=100) as watcher:
            state = train(watcher, state, 2 * micro_batches)
            watcher.flush()
            with monkeypatch.context() as patch:
                array = type(state.step)
                patch.setattr(array, "is_ready", lambda _: False)
                for name in ("__float__", "__int__", "__array__", "item", "block_until_ready"):
                    patch.setattr(array, name, lambda *_, **__: pytest.fail("waited"))
                for _ in range(5 * micro_batches):
                    state, loss = watcher(state.replace(key=state.key), *BATCHES[0])
                    watcher.log(other=loss)
        assert list(scalars_of(layerboard.read("run"), "layerboard/loss")) == list(range(7))

    def test_a_resume_takes_its_step_from_the_optimizers_count_or_from_start_step(self):
        adam, params = optax.adam(0.01), training.parameters(PROBLEM)

        @jax.jit
        def step(params, opt_state, x, y):
            gradients = jax.grad(lambda p: training.squared_error(training.forward(p, x), y))(
                params
            )
            updates, opt_state = adam.update(gradients, opt_state)
            return optax.apply_updates(params, updates), opt_state

        opt_state = optax.tree.set(adam.init(params), count=jnp.int32(40))
        for folder, start, expected in (("a", None, 40), ("b", 7, 7)):
            with watch(step, logdir=folder, strict=True, start_step=start) as watcher:
                watcher(params, opt_state, *BATCHES[0])
            assert steps_of(folder) == [expected]

    def test_a_resume_in_the_middle_of_an_accumulated_step(self):
        state = train(STEP, linen_state(Problem(micro_batches=3)), 7)
        with watch(STEP, logdir="run", strict=True, every=2) as watcher:
            train(watcher, state, 14)
        assert steps_of(tag="hidden/weights") == [4, 6, 7]

    def test_a_new_state_begins_a_new_run_and_a_checkpoint_resumes_it(self):
        with watch(STEP, logdir="run", strict=True, every=1) as watcher:
            jax.block_until_ready(train(watcher, linen_state(), 2))
            checkpoint = jax.block_until_ready(train(watcher, linen_state(), 1))
            jax.block_until_ready(train(watcher, checkpoint, 3))
            train(watcher, checkpoint, 2)
        assert steps_of(tag="hidden/weights") == [0, 1, 2]
        assert steps_of(watcher.logdir, "hidden/weights") == [0, 1, 2, 3]

    def test_a_watcher_that_is_dropped_writes_the_final_weights(self):
        train(watch(STEP, logdir="run", strict=True), linen_state(), 2)
        gc.collect()
        assert_logged(layerboard.read("run"), "hidden/weights", 2, EXPECTED[2]["hidden/weights"])

    def test_watching_again_ends_the_first_watcher_and_the_jitted_members_stay(self):
        first = watch(STEP, logdir="a")
        state = train(first, linen_state(), 1)
        with watch(first, logdir="b") as second:
            assert second.lower(state, *BATCHES[0]).as_text()
            jax.eval_shape(second, train(second, state, 1), *BATCHES[0])
        assert (steps_of("a"), steps_of("b"), second.__name__) == ([0], [1], "linen_step")

    def test_the_loss_is_told_from_an_accuracy_and_a_norm(self):
        @jax.jit
        def step(state, x, y):
            new, loss = linen_step(state, x, y)
            accuracy = jnp.mean(training.forward(state.params, x).argmax(-1) == y.argmax(-1))
            return accuracy, optax.tree.norm(new.params), loss, new

        run = compare(
            step, linen_state, BATCHES, lambda step, state, batch: step(state, *batch)[-1]
        )
        assert run.scalars["layerboard/loss"].values == pytest.approx(
            [each["loss"] for each in EXPECTED[:3]], rel=1e-4
        )


class TestOptimizers:
    @pytest.mark.parametrize("is_injected", [False, True])
    def test_a_scheduled_rate(self, is_injected):
        adamw = optax.inject_hyperparams(optax.adamw) if is_injected else optax.adamw
        tx = optax.chain(
            optax.clip(1.0), adamw(optax.linear_schedule(0.01, 0, 4), weight_decay=0.2)
        )
        run = compare(STEP, lambda: linen_state(tx=tx), BATCHES, every=1 if is_injected else 2)
        rates = run.scalars["layerboard/learning_rate"].values
        assert rates == pytest.approx([0.01, 0.0075, 0.005])
        assert is_injected or run._tables[0].facts.groups[0].weight_decay == 0.2

    def test_micro_batches_that_are_summed(self):
        tx = optax.MultiSteps(optax.sgd(LEARNING_RATE), 2, use_grad_mean=False)
        run = compare(STEP, lambda: linen_state(tx=tx.gradient_transformation()), BATCHES[:1] * 2)
        tag = "hidden/weights/gradients"
        assert_logged(run, tag, 0, 2 * EXPECTED[0][tag])

    def test_an_update_that_is_skipped_for_an_overflow_is_no_fault(self):
        tx = optax.apply_if_finite(optax.sgd(LEARNING_RATE), 3)

        @jax.jit
        def step(state, factor):
            def loss_of(params):
                return factor * state.apply_fn({"params": params}, BATCHES[0][0]).sum()

            return (state.apply_gradients(grads=jax.grad(loss_of)(state.params)),)

        run = compare(step, lambda: linen_state(tx=tx), [(0.01,), (np.inf,), (0.01,)])
        assert [table.facts.skipped for table in run._tables] == [False, True, False, False]

    def test_the_further_kinds(self):
        tx = optax.sgd(LEARNING_RATE, momentum=0.5)
        run = compare(STEP, lambda: linen_state(tx=tx), BATCHES[:1], kinds="all")
        (x, y), expected = BATCHES[0], EXPECTED[0]
        slope = 2 * (expected["output/activations"] - y) / y.size
        assert_logged(run, "output/activations/gradients", 0, slope)
        assert_logged(run, "hidden/activations/gradients", 0, slope @ expected["output/weights"].T)
        assert_logged(run, "hidden/weights/trace", 0, expected["hidden/weights/gradients"])
        assert_logged(run, "(data)/inputs", 0, x)
        assert_logged(run, "(data)/targets", 0, y)

    def test_a_norm_has_the_tags_of_other_frameworks_and_the_real_dropout_mask(self):
        problem = Problem(noisy=True)
        run = compare(STEP, lambda: linen_state(problem), BATCHES, include=nn.BatchNorm)
        assert {"norm/weights/gradients", "norm/mean", "norm/var"} <= set(run.stats)
        assert {tag.partition("/")[0] for tag in run.stats} == {"norm", "(data)"}
        # The real step's running mean has a hundredth of the mean that came through the dropout.
        run = compare(STEP, lambda: linen_state(problem), BATCHES)
        dropped = run.stats["Dropout_0/activations"].mean[0]
        assert run.stats["norm/mean"].mean[1] == pytest.approx(dropped / 100, rel=1e-3)


class Classifier(nnx.Module):
    def __init__(self, function, bias=0.0, last=lambda x: x):
        rngs, self.function, self.last = nnx.Rngs(0), function, last
        self.first = nnx.Linear(4, 32, rngs=rngs)
        self.second = nnx.Linear(32, 32, bias_init=nnx.initializers.constant(bias), rngs=rngs)
        self.third = nnx.Linear(32, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.third(self.function(self.second(nnx.tanh(self.first(x))))))


def classify(model, steps, **options):
    @nnx.jit
    def step(model, optimizer, batch):
        def loss_of(model):
            logits = model(batch["x"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return {"loss": loss}

    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    with watch(step, logdir="run", strict=True, **options) as watcher:
        for at in range(steps):
            x = np.random.default_rng(at).normal(size=(8 * BATCH, 4)).astype("float32")
            watcher(model, optimizer, {"x": x, "y": x[:, :3].argmax(-1)})
    return layerboard.read("run")


class TestFindings:
    @pytest.mark.parametrize(
        ("function", "name"),
        [
            (nnx.gelu, "gelu"),
            (nnx.silu, "silu"),
            (nnx.sigmoid, "sigmoid"),
            (nnx.leaky_relu, "leaky_relu"),
            (nnx.relu6, "relu6"),
            (lambda x: jnp.maximum(x, 0), "relu"),
        ],
    )
    def test_a_plain_function_is_recognized(self, function, name):
        layers = classify(Classifier(function), 1).layers
        assert [each.followed_by for each in layers] == ["tanh", name, None]
        assert [each.inputs for each in layers] == [(), ("first",), ("second",)]

    def test_a_sound_network_has_no_finding_and_its_loss_is_known(self):
        run = classify(Classifier(nnx.relu), 40)
        (term,) = run._tables[0].facts.losses
        assert (term.function, term.expects, term.layer) == ("categorical", "logits", "third")
        assert run.findings == []

    def test_a_dead_layer_is_dead_units(self):
        with pytest.warns(LayerboardWarning):
            run = classify(Classifier(nnx.relu, bias=-20.0), 10)
        assert [(each.rule, each.layer) for each in run.findings] == [("dead-units", "second")]

    def test_a_softmax_before_a_loss_of_logits(self):
        with pytest.warns(LayerboardWarning):
            run = classify(Classifier(nnx.relu, last=nnx.softmax), 10)
        assert [each.rule for each in run.findings] == ["output-mismatch"]
