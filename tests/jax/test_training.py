"""Steps, optimizers and findings."""

import gc
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import layerboard
from layerboard import LayerboardWarning
from layerboard.jax import watch
from tests.jax import training
from tests.jax.training import compare, linen_state, linen_step, nnx_pair, squared_error
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, LEARNING_RATE, Problem, gradient_norm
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

        @jax.jit
        def step(state, x, y):
            def loss_of(params):
                return training.squared_error(training.forward(params, x), y)

            loss, gradients = jax.value_and_grad(loss_of)(state.params)
            return state.apply_gradients(grads=gradients), (loss, optax.tree.norm(gradients))

        state = linen_state(Problem(micro_batches=micro_batches))
        with watch(step, logdir="run", strict=True, every=100) as watcher:
            state = train(watcher, state, 2 * micro_batches)
            watcher.flush()
            with monkeypatch.context() as patch:
                array = type(state.step)
                patch.setattr(array, "is_ready", lambda _: False)
                for name in ("__float__", "__int__", "__array__", "item", "block_until_ready"):
                    patch.setattr(array, name, lambda *_, **__: pytest.fail("waited"))
                for _ in range(5 * micro_batches):
                    state, (loss, _) = watcher(state.replace(key=state.key), *BATCHES[0])
                    watcher.log(other=loss)
        run = layerboard.read("run")
        assert list(scalars_of(run, "layerboard/loss")) == list(range(7))
        assert len(scalars_of(run, "layerboard/gradient_norm")) == (7 if micro_batches == 1 else 1)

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

    def test_a_loss_that_is_not_returned_is_known_at_samples(self):
        run = compare(jax.jit(lambda *args: linen_step(*args)[:1]), linen_state, BATCHES, every=2)
        losses = {step: EXPECTED[step]["loss"] for step in (0, 2)}
        assert scalars_of(run, "layerboard/loss") == pytest.approx(losses, rel=1e-4)
        assert run._tables[0].facts.losses[0].function == "squared"

    @pytest.mark.parametrize(("donated", "known"), [((), (0, 1, 2)), (2, (0,))])
    def test_a_loss_that_goes_into_an_nnx_metric(self, donated, known):
        @nnx.jit(donate_argnums=donated)
        def step(model, optimizer, metrics, x, y):
            metrics.update(loss=training.nnx_step(model, optimizer, x, y), size=x.std())

        average = nnx.metrics.Average
        metrics = nnx.MultiMetric(size=average("size"), loss=average("loss"))
        pair = training.nnx_pair()
        with watch(step, logdir="run", strict=True, every=50) as watcher:
            for at, batch in enumerate(BATCHES):
                if at == 2:
                    metrics.reset()
                watcher(*pair, metrics, *batch)
        losses = {at: EXPECTED[at]["loss"] for at in known}
        assert scalars_of(layerboard.read("run"), "layerboard/loss") == pytest.approx(losses, 1e-4)

    def test_gradients_that_are_clipped_only_for_a_metric_get_no_notice(self):
        @jax.jit
        def step(state, x, y):
            gradients = jax.grad(lambda each: squared_error(training.forward(each, x), y))(
                state.params
            )
            clipped, _ = optax.clip_by_global_norm(0.01).update(gradients, None)
            return state.apply_gradients(grads=gradients), {"clipped": optax.tree.norm(clipped)}

        with watch(step, logdir="run", strict=True) as watcher:
            watcher(linen_state(), *BATCHES[0])
        run, tag = layerboard.read("run"), "hidden/weights/gradients"
        assert_logged(run, tag, 0, EXPECTED[0][tag])

    def test_an_nnx_network_outside_the_first_argument_gets_a_notice(self):
        @nnx.jit
        def step(model, optimizer, other, x, y):
            training.nnx_step(*other, 2 * x, y)
            return training.nnx_step(model, optimizer, x, y)

        with (
            pytest.warns(LayerboardWarning, match="not in its first argument"),
            watch(step, logdir="run") as watcher,
        ):
            watcher(*nnx_pair(), nnx_pair(), *BATCHES[0])

    def test_a_network_outside_the_first_argument_gets_a_notice(self):
        @jax.jit
        def step(state, other, x, y):
            other, _ = linen_step(other, 2 * x, y)
            # As a generator's loss depends on the critic that has just been updated.
            return *linen_step(state, x, y + 0 * training.forward(other.params, x)), other

        with (
            pytest.warns(LayerboardWarning, match="not in its first argument"),
            watch(step, logdir="run") as watcher,
        ):
            watcher(linen_state(), linen_state(), *BATCHES[0])
        run, tag = layerboard.read("run"), "hidden/weights/gradients"
        assert_logged(run, tag, 0, EXPECTED[0][tag])
        assert len(run._tables[0].facts.groups) == 1

    def test_a_step_that_is_given_its_gradients_logs_them_and_says_what_it_lacks(self):
        step = jax.jit(lambda state, gradients: (state.apply_gradients(grads=gradients),))
        gradients = training.parameters(PROBLEM)
        with pytest.warns(LayerboardWarning, match="does not compute its own gradients"):
            run = compare(step, linen_state, [(gradients,)])
        assert_logged(run, "hidden/weights/gradients", 0, gradients["hidden"]["kernel"])


class TestOptimizers:
    @pytest.mark.parametrize("is_injected", [False, True])
    def test_a_scheduled_rate_is_known_between_samples(self, is_injected):
        adamw = optax.inject_hyperparams(optax.adamw) if is_injected else optax.adamw
        tx = optax.chain(
            optax.clip(1.0), adamw(optax.linear_schedule(0.01, 0, 4), weight_decay=0.2)
        )
        run = compare(STEP, lambda: linen_state(tx=tx), BATCHES, every=50)
        rates = run.scalars["layerboard/learning_rate"].values
        assert rates == pytest.approx([0.01, 0.0075, 0.005])
        assert is_injected or run._tables[0].facts.groups[0].weight_decay == 0.2

    @pytest.mark.parametrize("style", ["linen", "nnx"])
    def test_a_rate_that_is_set_between_samples(self, style):
        tx, wanted = optax.inject_hyperparams(optax.sgd)(0.01), [0.01, 0.01, 0.05, 0.02]
        if style == "linen":
            state, step = linen_state(tx=tx), jax.jit(STEP, donate_argnums=0)
        else:
            model = nnx_pair()[0]
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

            @nnx.jit
            def step(model, optimizer, x, y):
                optimizer.update(model, nnx.grad(lambda m: squared_error(m(x), y))(model))

        with watch(step, logdir="run", strict=True, every=50) as step:
            for rate in map(jnp.float32, wanted):
                if style == "linen":
                    state.opt_state.hyperparams["learning_rate"] = rate
                    state, _ = step(state, *BATCHES[0])
                else:
                    optimizer.opt_state.hyperparams["learning_rate"][...] = rate
                    step(model, optimizer, *BATCHES[0])
        rates = scalars_of(layerboard.read("run"), "layerboard/learning_rate")
        assert rates == pytest.approx(dict(enumerate(wanted)))

    def test_each_part_of_a_partition_has_its_rate(self):
        parts = {"body": optax.sgd(optax.linear_schedule(0.01, 0, 4)), "head": optax.adam(0.02)}
        tx = optax.partition(parts, {"hidden": "body", "output": "head"})
        run = compare(STEP, lambda: linen_state(tx=tx), BATCHES, every=50)
        body, head = (scalars_of(run, f"layerboard/learning_rate/{each}") for each in parts)
        assert body == pytest.approx({0: 0.01, 1: 0.0075, 2: 0.005})
        assert head == pytest.approx(dict.fromkeys(range(3), 0.02))

    def test_micro_batches_that_are_summed(self):
        tx = optax.MultiSteps(optax.sgd(LEARNING_RATE), 2, use_grad_mean=False)
        run = compare(STEP, lambda: linen_state(tx=tx.gradient_transformation()), BATCHES[:1] * 2)
        tag = "hidden/weights/gradients"
        assert_logged(run, tag, 0, 2 * EXPECTED[0][tag])

    @pytest.mark.parametrize("replay", [True, False])
    def test_an_update_that_is_skipped_for_an_overflow_is_no_fault(self, replay):
        tx = optax.apply_if_finite(optax.sgd(LEARNING_RATE), 3)

        @jax.jit
        def step(state, factor):
            def loss_of(params):
                outputs = state.apply_fn({"params": params}, BATCHES[0][0])
                return jnp.sqrt(factor * jnp.mean(outputs**2))  # whose slope at 0 is infinite

            return (state.apply_gradients(grads=jax.grad(loss_of)(state.params)),)

        run = compare(step, lambda: linen_state(tx=tx), [(0.01,), (0.0,), (0.01,)], replay=replay)
        assert [table.facts.skipped for table in run._tables] == [False, True, False, False]

    def test_a_dynamic_scale_is_in_neither_the_gradients_nor_the_loss(self):
        @jax.jit
        def step(state, scale, x, y):
            def loss_of(params):
                return training.squared_error(state.apply_fn({"params": params}, x), y)

            *_, gradients = scale.value_and_grad(loss_of)(state.params)
            return (state.apply_gradients(grads=gradients),)

        run = compare(step, linen_state, [(DynamicScale(), *BATCHES[0])])
        assert_logged(run, "hidden/weights/gradients", 0, EXPECTED[0]["hidden/weights/gradients"])
        assert "layerboard/loss" not in run.scalars

    def test_an_nnx_optimizer_that_skips_an_update(self):
        model = training.NnxNetwork()
        tx = optax.apply_if_finite(optax.sgd(LEARNING_RATE), 3)
        optimizer, (x, y) = nnx.Optimizer(model, tx, wrt=nnx.Param), BATCHES[0]
        step = nnx.jit(lambda *args: training.nnx_step(*args) is None)
        with watch(step, logdir="run", strict=True, replay=False) as watcher:
            for factor in (1, np.inf, 1):
                watcher(model, optimizer, x, factor * y)
        skipped = [table.facts.skipped for table in layerboard.read("run")._tables]
        assert skipped == [False, True, False, False]

    @pytest.mark.parametrize("options", [{"replay": False}, {"kinds": ["weights", "updates"]}])
    def test_a_dynamic_scale_tells_of_a_skipped_update_where_no_gradient_is_read(self, options):
        problem = Problem(overflowing_batches=(1,))
        step, batches = jax.jit(training.scaled_step), list(map(problem.batch, range(3)))
        run = compare(step, lambda: linen_state(problem), batches, **options)
        assert [table.facts.skipped for table in run._tables] == [False, True, False, False]

    def test_a_dynamic_scale_is_not_in_the_outputs_gradients_nor_its_overflow_in_the_norm(self):
        problem = Problem(overflowing_batches=(2,))
        step = jax.jit(lambda *args: training.scaled_step(*args, returns_norm=True))
        batches, expected = list(map(problem.batch, range(4))), problem.expected(4)
        run = compare(step, lambda: linen_state(problem), batches, kinds="all", every=100)
        slope = 2 * (expected[0]["output/activations"] - batches[0][1]) / batches[0][1].size
        assert_logged(run, "output/activations/gradients", 0, slope, 1e-2)
        norms = {at: gradient_norm(expected[at]) for at in (0, 1, 3)}
        assert scalars_of(run, "layerboard/gradient_norm") == pytest.approx(norms, 1e-2)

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

    def test_a_layer_that_ends_in_a_function_has_that_activation(self):
        class Rectified(nnx.Linear):
            def __call__(self, x):
                return nnx.relu(super().__call__(x) - 20)

        model = Classifier(lambda x: x)
        model.second = Rectified(32, 32, rngs=nnx.Rngs(1))
        with pytest.warns(LayerboardWarning):
            run = classify(model, 10)
        assert [each.activation for each in run.layers] == [None, "relu", None]
        assert [(each.rule, each.layer) for each in run.findings] == [("dead-units", "second")]

    def test_an_update_that_is_thrown_away(self):
        step = jax.jit(lambda state, *batch: (state, linen_step(state, *batch)[1]))
        with pytest.warns(LayerboardWarning):
            run = compare(step, linen_state, BATCHES * 3)
        assert [each.rule for each in run.findings] == ["not-updated"]

    def test_a_softmax_before_a_loss_of_logits(self):
        with pytest.warns(LayerboardWarning):
            run = classify(Classifier(nnx.relu, last=nnx.softmax), 10)
        assert [each.rule for each in run.findings] == ["output-mismatch"]

    @pytest.mark.parametrize("forgets", [False, True])
    def test_a_model_that_is_left_in_eval_mode(self, forgets):
        model, optimizer = training.nnx_pair(Problem(noisy=True))
        step = nnx.jit(training.nnx_step)
        caught = pytest.warns(LayerboardWarning, match="model.train") if forgets else nullcontext()
        with caught, watch(step, logdir="run", strict=True, every=1) as watcher:
            for at in range(4):
                if not (at and forgets):
                    model.train()
                watcher(model, optimizer, *PROBLEM.batch(at))
                model.eval()
        assert [each.rule for each in watcher.findings] == ["wrong-mode"] * forgets

    def test_a_leap_of_the_loss_between_samples_sets_off_a_burst(self):
        state = linen_state()
        with watch(STEP, logdir="run", strict=True, budget=None, ignore="loss-spike") as watcher:
            for at in range(80):
                x, y = PROBLEM.batch(at)
                state, _ = jax.block_until_ready(watcher(state, x, y + 9 * (at == 70)))
        assert {73, 74, 75} <= set(steps_of())
