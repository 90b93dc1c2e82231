"""Following the calls of a step: counting them without waiting, and sampling those that are due."""

from collections.abc import Callable
from typing import Any

import jax
from layerboard.backends.jax.ranks import JaxRanks
from layerboard.backends.jax.step import trees
from layerboard.backends.jax.step.capture import Captured, Shown
from layerboard.backends.jax.step.losses import Losses
from layerboard.backends.jax.step.replay import Replay, needs_replay, view_of
from layerboard.backends.jax.step.sampler import Sampler
from layerboard.backends.jax.step.trees import Arguments
from layerboard.session.replays import ReplayPolicy
from layerboard.session.session import RunIdentity, Session

_EXPECTED = (
    "watch() expects a step whose first argument is the model: a Flax NNX module, a TrainState, "
    "or a pytree of parameters"
)
_NOT_RETURNED = (
    f"{_EXPECTED}. The step must return the updated one, unless it is an NNX module, but this "
    "step returns"
)


class Loop:
    def __init__(
        self, function: Callable[..., Any], session: Session, start: int | None, replays: bool
    ) -> None:
        self._function, self._session, self._start = function, session, start
        self._guard = session.notices.guard("follow a training step")
        self._view = view_of(function)
        self._sampler = Sampler(session, self._view)
        self._replays = ReplayPolicy(session.notices, replays)
        self._replay: Replay | None = None
        self._position = self.step = 0
        # Under `optax.MultiSteps`: the calls of this step so far, and those that the last one took.
        self._accumulates, self._calls, self._calls_per_step = False, 0, 0
        self._losses = Losses()
        # The latest model and result. Until the first call has returned, the model's shapes.
        self._model: Any = None
        self._result: Any = None
        self._shapes: Any = None
        # Where the result has it. None if it is changed in place.
        self._model_keys: trees.Keys | None = None
        self._shown: Shown | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = args, kwargs
        model = args[self._position] if len(args) > self._position else None
        if self._model is None:
            model = self._begin(arguments)
        elif model is not self._model and not self._goes_on_with(model, arguments):
            return self._function(*args, **kwargs)
        is_due = self._sampler.is_open or (not self._calls and self._session.is_due(self.step))
        replayed_loss = self._sample(model, arguments) if is_due else None
        self._losses.before_call(arguments)
        try:
            result = self._function(*args, **kwargs)
            self._replays.report(step_failed=False)
            if self._shapes is not None:
                self._look_into(model, result)
        except BaseException:
            self._replays.report(step_failed=True)
            self._sampler.drop()
            raise
        step = self.step
        with self._guard:
            self._losses.after_call(arguments, result, replayed_loss)
            self._after_call(model, arguments, result, is_due)
        if self.step != step:
            self._session.end_step(step)
        return result

    def end(self, interrupted: bool = False) -> None:
        self._sampler.drop()
        if self._model is not None:
            with self._session.notices.guard("log the final weights"):
                # Another function may have taken the arrays, as a failed step may have.
                weights = trees.tensors_of(self._model).weights.values()
                if not any(map(trees.is_deleted, weights)):
                    self._sampler.write_final_weights(self.step, self._model)
                elif not interrupted:
                    raise RuntimeError("they were donated to another function before `close`")
        self._model = self._result = None
        self._session.finish("Call the function that `watch` returned.", interrupted)

    def _begin(self, arguments: Arguments) -> Any:
        args, _ = arguments
        self._position = trees.position_of_model(args)
        model = args[self._position] if args else None
        if not (weights := trees.tensors_of(model).weights):
            got = f"a {type(model).__name__} with no weights" if args else "no positional argument"
            raise TypeError(f"{_EXPECTED}. It got {got}.")
        if any(isinstance(each, jax.core.Tracer) for each in weights.values()):
            raise TypeError(
                "the watched step is being traced. Watch the outermost function, as in "
                "watch(jax.jit(step)), and call it from Python."
            )
        count = trees.count_of(self._view(arguments))
        start, self._start = self._start, None
        self.step = start if start is not None else int(count.updates) if count else 0
        self._accumulates = count is not None and count.micro_batches is not None
        self._calls = int(count.micro_batches) if count and self._accumulates else 0
        self._shapes = trees.shapes_of(weights)
        self._sampler.rates.set(self.step, {})
        self._losses.begin(arguments)
        identity = RunIdentity(structure=[x.shape for x in self._view(weights).values()])
        self._session.start(self.step, JaxRanks(), identity)
        return model

    def _goes_on_with(self, model: Any, arguments: Arguments) -> bool:
        """For a model that is not the step's last result. It may be a checkpoint, or a new one."""
        with self._guard:
            leaves = jax.tree.leaves(model)
            if not leaves or isinstance(leaves[0], jax.core.Tracer):  # as under `eval_shape`
                return False
            if leaves[0] is jax.tree.leaves(self._model)[0] and self._model_keys is not None:
                return True
            count, last = trees.count_of(arguments), trees.count_of(self._result)
            if count is None or not trees.is_at_hand(count.updates):
                return True
            if last and trees.is_at_hand(last.updates) and int(last.updates) == int(count.updates):
                return True
            if int(count.updates) < self.step:
                self.end()
            if int(count.updates) != self.step:
                self._begin(arguments)
        return True

    def _sample(self, model: Any, arguments: Arguments) -> Any:
        """Returns the replay's loss, and nothing that takes the step's memory."""
        captured = None
        is_needed = self._shown is None or needs_replay(self._session.options.kinds)
        if is_needed and self._replays.agree(self._session.ranks):
            with self._replays.attempt():
                captured = self._replayed(arguments)
        with self._guard:
            self._sampler.before_call(self.step, model, arguments, captured)
        return captured and captured.loss

    def _replayed(self, arguments: Arguments) -> Captured:
        self._replay = self._replay or Replay(self._function, self._position, self._session)
        captured = self._replay(arguments)
        if self._shown and self._shown.inventory.frozen != captured.shown.inventory.frozen:
            self._session.training_changed(self.step)
        self._shown, self._losses.keys = captured.shown, captured.shown.loss_keys
        return captured

    def _look_into(self, model: Any, result: Any) -> None:
        """Find the model and the loss in the first result."""
        shapes, self._shapes = self._shapes, None
        self._model_keys = trees.keys_of_successor(result, shapes)
        if self._shown and self._shown.returns_gradients:
            raise TypeError(f"{_NOT_RETURNED} gradients in its place. Move the update into it.")
        if self._model_keys is None and not trees.is_changed_in_place(model):
            raise TypeError(f"{_NOT_RETURNED} nothing like its first argument.")
        if self._shown is None:
            self._losses.find_by_name(trees.scalars_of(result, self._view))

    def _after_call(self, model: Any, arguments: Arguments, result: Any, is_due: bool) -> None:
        session, step, keys = self._session, self.step, self._model_keys
        self._model, self._result = model if keys is None else trees.part_at(result, keys), result
        state = arguments if keys is None else result
        self._calls += 1
        if self._accumulates and not self._has_updated(state, is_due):
            return
        is_one_call = self._calls == 1  # the norm that a micro-batch returns is not the step's
        session.step, self.step, self._calls = step, step + 1, 0
        if is_due:
            self._sampler.end(self._model, result, state, is_one_call)
        if is_one_call and (norm := self._sampler.norm.of(result)) is not None:
            session.gradient_norm(step, norm)
        if (loss := self._losses.take()) is not None:
            session.loss(step, loss)
        session.rates(step, self._sampler.rates.used_by(step, state))

    def _has_updated(self, state: Any, is_due: bool) -> bool:
        """After a micro-batch. The state is asked only in a sample, or just before one."""
        if self._calls_per_step and not is_due:
            if self._calls < self._calls_per_step:
                return False
            if self._session.next_due(self.step + 1) > self.step + 1:
                return True
        count = trees.count_of(self._view(state))
        if count and int(count.micro_batches):
            self._calls = int(count.micro_batches)
            return False
        self._calls_per_step = self._calls
        return True
