"""The ways in which a step may be written."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import layerboard
from layerboard import LayerboardWarning
from layerboard.jax import watch
from tests.jax import training
from tests.jax.training import compare, forward, linen_state, linen_step, squared_error
from tests.support.checks import assert_logged
from tests.support.contract import TAGS, layer_tags
from tests.support.problem import BATCH, LEARNING_RATE, PARAMETERS, Problem
from tests.support.scenarios import assert_step, scalars_of

PROBLEM = Problem()
BATCHES = [PROBLEM.batch(step) for step in range(2)]
EXPECTED = PROBLEM.expected(2)[:2]
ACTIVATIONS = ("hidden/activations", "output/activations")
SGD = optax.sgd(LEARNING_RATE)
parameters = functools.partial(training.parameters, PROBLEM)


def assert_true_values(run, without=()):
    for step, expected in enumerate(EXPECTED):
        assert_step(run, step, expected, without=without)
    losses = {step: expected["loss"] for step, expected in enumerate(EXPECTED)}
    assert scalars_of(run, "layerboard/loss") == pytest.approx(losses, rel=1e-4)


def loss_and_gradients(params, x, y):
    return jax.value_and_grad(lambda params: squared_error(forward(params, x), y))(params)


def by_hand(params, x, y):
    loss, gradients = loss_and_gradients(params, x, y)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


class TestPytree:
    def test_an_update_by_hand_has_its_gradients_with_no_further_line(self):
        assert_true_values(compare(jax.jit(by_hand), parameters, BATCHES), ACTIVATIONS)

    @pytest.mark.parametrize("in_one_argument", [False, True])
    def test_optax_has_its_gradients_and_its_state_is_as_it_was(self, in_one_argument):
        def step(params, opt_state, x, y):
            loss, gradients = loss_and_gradients(params, x, y)
            updates, opt_state = SGD.update(gradients, opt_state)
            return (optax.apply_updates(params, updates), opt_state), loss

        def call(step, state, batch):
            new, _ = step(state, *batch) if in_one_argument else step(*state, *batch)
            assert jax.tree.structure(new) == jax.tree.structure(state)
            return new

        jitted = jax.jit((lambda state, *batch: step(*state, *batch)) if in_one_argument else step)
        run = compare(jitted, lambda: (parameters(), SGD.init(parameters())), BATCHES, call)
        assert_true_values(run, ACTIVATIONS)
        assert run.scalars["layerboard/learning_rate"].values == pytest.approx([LEARNING_RATE] * 2)

    def test_pairs_in_a_list_are_layers_with_weights_and_biases(self):
        @jax.jit
        def step(pairs, x, y):
            def loss_of(pairs):
                return squared_error(functools.reduce(lambda x, p: x @ p[0] + p[1], pairs, x), y)

            return (jax.tree.map(lambda p, g: p - 0.1 * g, pairs, jax.grad(loss_of)(pairs)),)

        pairs = [(each["kernel"], each["bias"]) for each in parameters().values()]
        run = compare(step, lambda: pairs, BATCHES)
        assert_logged(run, "0/weights/gradients", 0, EXPECTED[0]["hidden/weights/gradients"])
        assert_logged(run, "1/biases/gradients", 0, EXPECTED[0]["output/biases/gradients"])

    def test_a_parameter_that_the_loss_does_not_use_has_no_gradient(self):
        def make():
            return parameters() | {"spare": {"kernel": jnp.ones((3, 5))}}

        with pytest.warns(LayerboardWarning, match="no-gradient in spare"):
            run = compare(jax.jit(by_hand), make, BATCHES * 5)
        assert run._tables[0].facts.disconnected == ["spare/weights"]

    def test_a_tap_logs_a_value_of_the_forward_pass(self):
        @jax.jit
        def step(params, x, y):
            def loss_of(params):
                return squared_error(layerboard.tap("scores", forward(params, x)), y)

            return (jax.tree.map(lambda p, g: p - g, params, jax.grad(jax.jit(loss_of))(params)),)

        run = compare(step, parameters, BATCHES)
        assert_logged(run, "(root)/scores", 0, EXPECTED[0]["output/activations"])


class TestNnx:
    def test_a_model_and_its_optimizer_in_one_argument_under_jax_jit(self):
        @jax.jit
        def step(pair, x, y):
            loss = training.nnx_step(*pair, x, y)
            return pair, loss

        assert_true_values(compare(step, training.nnx_pair, BATCHES))

    def test_the_functional_style(self):
        graph, _ = nnx.split(training.nnx_pair())

        @jax.jit
        def step(graph, state, x, y):
            pair = nnx.merge(graph, state)
            loss = training.nnx_step(*pair, x, y)
            return nnx.state(pair), loss

        def call(step, state, batch):
            return step(graph, state, *batch)[0]

        assert_true_values(compare(step, lambda: nnx.state(training.nnx_pair()), BATCHES, call))

    def test_cached_partial(self):
        with watch(nnx.jit(training.nnx_step), logdir="run", strict=True) as watcher:
            step = nnx.cached_partial(watcher, *training.nnx_pair())
            for batch in BATCHES:
                step(*batch)
        assert_true_values(layerboard.read("run"))

    def test_metrics_that_the_step_updates_count_each_batch_once(self):
        @nnx.jit
        def step(model, optimizer, metrics, x, y):
            metrics.update(values=training.nnx_step(model, optimizer, x, y))

        def call(step, state, batch):
            step(*state, *batch)
            return state

        run = compare(step, lambda: (*training.nnx_pair(), nnx.metrics.Average()), BATCHES, call)
        assert_true_values(run)

    def test_twins_are_told_apart_and_a_teacher_is_left_out(self):
        @nnx.jit
        def step(networks, optimizers, teacher, x, y):
            teacher(x)
            for name, factor in (("b", 2), ("a", 1)):
                training.nnx_step(networks[name], optimizers[name], x * factor, y)

        (a, first), (b, second) = training.nnx_pair(), training.nnx_pair()
        with watch(step, logdir="run", strict=True) as watcher:
            watcher({"a": a, "b": b}, {"a": first, "b": second}, training.NnxNetwork(), *BATCHES[0])
        run = layerboard.read("run")
        assert layer_tags(run.stats) == {f"{name}.{tag}" for name in "ab" for tag in TAGS}
        for tag in TAGS:
            assert_logged(run, f"a.{tag}", 0, EXPECTED[0][tag], 1e-4)
        assert len(run._tables[0].facts.groups) == 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.relu(nn.Dense(4, name="dense")(x)), None


def network_step(model):
    def step(params, x, y):
        loss, gradients = jax.value_and_grad(lambda p: squared_error(model.apply(p, x), y))(params)
        return optax.apply_updates(params, SGD.update(gradients, SGD.init(params))[0]), loss

    return jax.jit(step)


class TestTransforms:
    @pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap])
    def test_layers_are_seen_inside(self, transform):
        @jax.jit
        def step(state, x, y):
            def loss_of(params):
                outputs = transform(lambda x: state.apply_fn({"params": params}, x))(x)
                return squared_error(outputs, y)

            loss, gradients = jax.value_and_grad(loss_of)(state.params)
            return state.apply_gradients(grads=gradients), loss

        assert_true_values(compare(step, linen_state, BATCHES))

    def test_layers_that_are_stacked_by_scan_are_one_layer(self):
        model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
        x = BATCHES[0][0]
        params = model.init(jax.random.key(0), x, None)
        apply = type("Model", (), {"apply": lambda params, x: model.apply(params, x, None)[0]})
        run = compare(network_step(apply), lambda: params, [(x, x)])
        dense, outputs = params["params"]["dense"], []
        for kernel, bias in zip(dense["kernel"], dense["bias"], strict=True):
            outputs.append(x @ kernel + bias)
            x = np.maximum(outputs[-1], 0)
        assert_logged(run, "dense/activations", 0, outputs)
        assert run.layers[0].followed_by == "relu"

    def test_attention_and_a_recurrent_layer(self):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                x = nn.MultiHeadDotProductAttention(2, name="attention")(x)
                return nn.RNN(nn.GRUCell(4, name="cell"), name="rnn")(x)

        x, model = BATCHES[0][0].reshape(2, 8, 4), Model()
        params = model.init(jax.random.key(0), x)
        run = compare(network_step(model), lambda: params, [(x, x)])
        assert_logged(run, "rnn/activations", 0, model.apply(params, x))
        assert {"attention/activations", "attention.value/activations"} <= set(run.stats)
        assert {"attention.value/weights/gradients", "cell.hn/biases/gradients"} <= set(run.stats)

    @pytest.mark.parametrize("library", ["linen", "nnx"])
    def test_the_logits_and_entropy_of_a_masked_attention_under_remat(self, library):
        x, mask = BATCHES[0][0].reshape(2, 8, 4), np.tri(8, dtype=bool)[None, None]
        if library == "linen":
            model = nn.MultiHeadDotProductAttention(2)
            state, apply = model.init(jax.random.key(0), x), model.apply
            params = state["params"]
        else:
            graph, state = nnx.split(nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)))
            params = nnx.to_pure_dict(state)

            def apply(state, x, mask):
                return nnx.merge(graph, state)(x, mask=mask)

        remat = jax.checkpoint(lambda state, x: apply(state, x, mask=mask))
        run = compare(network_step(type("Model", (), {"apply": remat})), lambda: state, [(x, x)])
        query, key = (np.einsum("btd,dhk->bhtk", x, params[e]["kernel"]) for e in ("query", "key"))
        logits = np.where(mask, query @ key.swapaxes(2, 3) / 2**0.5, -np.inf)
        shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        assert_logged(run, "(root)/attention_logits", 0, logits[np.isfinite(logits)])
        entropy = -(shares * np.log(shares + 1e-30)).sum(-1)
        assert_logged(run, "(root)/attention_entropy", 0, entropy, 1e-4)

    def test_a_layer_inside_a_branch_gets_one_notice(self):
        network = training.LinenNetwork()

        def apply(params, x):
            return jax.lax.cond(x.sum() < 99, lambda: network.apply(params, x), lambda: x[:, :3])

        step = network_step(type("Model", (), {"apply": apply}))
        with pytest.warns(LayerboardWarning, match="hidden, output cannot be logged") as caught:
            run = compare(step, lambda: {"params": parameters()}, BATCHES)
        assert len(caught) == 1
        assert_true_values(run, ACTIVATIONS)

    def test_static_arguments_and_numbers_that_change(self):
        traces = []

        @functools.partial(jax.jit, static_argnums=1, static_argnames="mode")
        def step(state, repeats, factor, x, y, mode):
            traces.append(mode * repeats)
            return linen_step(state, x + 0 * factor, y)

        factors = iter(range(99))

        def call(step, state, batch):
            return step(state, 2, next(factors) / 2, *batch, mode="a")[0]

        run = compare(step, lambda: linen_state(start=jnp.int32(0)), BATCHES, call)
        assert_true_values(run)
        assert traces == ["aa"] * 3  # the replay, and the real step for each run's state

    def test_a_replay_repeats_no_callback(self):
        calls = []

        @jax.jit
        def step(state, x, y):
            jax.debug.callback(calls.append, x[0, 0])
            return linen_step(state, x, y)

        compare(step, linen_state, BATCHES)
        jax.effects_barrier()
        assert len(calls) == 2 * len(BATCHES)

    def test_a_step_that_writes_to_a_reference_is_not_replayed(self):
        count = jax.new_ref(jnp.zeros(()))

        @jax.jit
        def step(state, x, y):
            count[...] += 1
            return linen_step(state, x, y)

        with pytest.warns(LayerboardWarning, match="could not replay.*jax.Ref"):
            run = compare(step, linen_state, BATCHES, strict=False)
        assert count[...] == 2 * len(BATCHES)
        assert_logged(run, "hidden/weights/updates", 1, EXPECTED[1]["hidden/weights/updates"], 1e-4)


class TestDevices:
    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
    def test_sharded_arrays_give_the_whole_arrays_numbers(self, axis_type):
        mesh = jax.make_mesh((2,), ("devices",), axis_types=(axis_type,))
        is_auto = axis_type == AxisType.Auto

        def placed(array):
            is_split = np.shape(array)[:1] == (BATCH,) or (is_auto and np.shape(array)[:1] == (8,))
            return jax.device_put(array, NamedSharding(mesh, P("devices") if is_split else P()))

        with jax.set_mesh(mesh):
            step, batches = jax.jit(linen_step, donate_argnums=0), jax.tree.map(placed, BATCHES)
            assert_true_values(compare(step, lambda: jax.tree.map(placed, linen_state()), batches))

    def test_shard_map(self):
        mesh = jax.make_mesh((2,), ("devices",), axis_types=(AxisType.Auto,))

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=(P(), P("devices"), P("devices")), out_specs=P())
        def step(state, x, y):
            def loss_of(params):
                loss = squared_error(state.apply_fn({"params": params}, x), y)
                return jax.lax.pmean(loss, "devices")

            loss, gradients = jax.value_and_grad(loss_of)(state.params)
            return state.apply_gradients(grads=gradients), loss

        assert_true_values(compare(step, linen_state, BATCHES))

    def test_pmap(self):
        @functools.partial(jax.pmap, axis_name="devices")
        def step(state, x, y):
            loss, gradients = jax.lax.pmean(
                jax.value_and_grad(lambda p: squared_error(state.apply_fn({"params": p}, x), y))(
                    state.params
                ),
                "devices",
            )
            return state.apply_gradients(grads=gradients), loss

        def make():
            return jax.tree.map(lambda x: jnp.stack([x, x]), linen_state())

        batches = jax.tree.map(lambda x: x.reshape(2, BATCH // 2, -1), BATCHES)
        assert_true_values(run := compare(step, make, batches))
        assert_logged(run, "(data)/targets", 0, BATCHES[0][1])


class TestWrongUse:
    @pytest.mark.parametrize("given", [None, training.LinenNetwork(), training.NnxNetwork()])
    def test_watch_takes_a_step(self, given):
        with pytest.raises(TypeError, match=r"train_step = watch\(train_step\)"):
            watch(given)

    @pytest.mark.parametrize("arguments", [(), (3,), ({"tokens": jnp.arange(3)},)])
    def test_a_first_argument_with_no_weights_raises_before_the_step(self, arguments):
        watcher = watch(jax.jit(lambda *_: 1 / 0), logdir="run")
        with pytest.raises(TypeError, match="NNX module, a TrainState, or a pytree"):
            watcher(*arguments)
        assert not Path("run").exists()

    @pytest.mark.parametrize(
        ("step", "message"),
        [(lambda *args: by_hand(*args)[1], "nothing like"), (loss_and_gradients, "gradients in")],
    )
    def test_a_step_that_returns_no_model_raises_at_its_first_call(self, step, message):
        with pytest.raises(TypeError, match=f"must return the updated one.*{message}"):
            watch(jax.jit(step), logdir="run")(parameters(), *BATCHES[0])

    def test_a_watched_step_cannot_be_jitted(self):
        with pytest.raises(TypeError, match="outermost function"):
            jax.jit(watch(by_hand, replay=True))(parameters(), *BATCHES[0])

    def test_a_plain_function_is_replayed_only_if_that_is_asked_for(self):
        with pytest.warns(LayerboardWarning, match="not a jitted function.*replay=True"):
            run = compare(linen_step, linen_state, BATCHES)
        assert set(run.stats) == {tag + end for tag in PARAMETERS for end in ("", "/updates")}
        assert_true_values(compare(linen_step, linen_state, BATCHES, replay=True))
