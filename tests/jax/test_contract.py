import jax
from flax import nnx

from tests.jax import training
from tests.support import scenarios
from tests.support.contract import Contract


class JaxContract(
    Contract,
    scenarios.Accumulation,
    scenarios.Clipping,
    scenarios.FrozenLayers,
    scenarios.Interrupts,
    scenarios.RepeatedCalls,
    scenarios.SparseGradients,
):
    clipping = "before"


class TestLinen(JaxContract, scenarios.LossScalingWithMarkedSteps):
    def train(self, problem, steps, *, start=0, options=None):
        function = training.scaled_step if problem.overflowing_batches else training.linen_step
        step = jax.jit(function, donate_argnums=0)
        state = training.linen_state(problem, start)
        return training.train(
            self, problem, steps, start, options, step, state, lambda step, *args: step(*args)
        )


class TestNnx(JaxContract):
    def train(self, problem, steps, *, start=0, options=None):
        def call(step, pair, x, y):
            return pair, step(*pair, x, y)

        step, pair = nnx.jit(training.nnx_step), training.nnx_pair(problem, start)
        return training.train(self, problem, steps, start, options, step, pair, call)

    def assert_detached(self):
        assert not hasattr(nnx.Linear.__call__, "__wrapped__")
