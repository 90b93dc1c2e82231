"""A step that cannot be seen into: its batch is replayed beforehand, and the replay is undone."""

import functools
from typing import Any

import tensorflow as tf
from layerboard.keras_common.tape.loop import Update
from layerboard.keras_common.tape.replay import Replay
from layerboard.session.replays import ReplayPolicy
from layerboard.tensorflow.follower import Follower


class Wrapped:
    """The real step has nothing of ours in it."""

    def __init__(self, step: Any, follower: Follower) -> None:
        functools.update_wrapper(self, step, updated=())
        notices = follower.session.notices
        self._step, self._follower = step, follower
        # Whether it was traced under `watch`, and so is followed as it is. None until it is called.
        self._is_seen: bool | None = None
        self._replay = Replay(step, follower.engine, follower.recorder, notices)
        self._replays = ReplayPolicy(notices, follower.session.options.replay)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        follower, replay, loss, rates = self._follower, self._replay, None, {}
        if follower.is_closed or not tf.executing_eagerly():
            return self._step(*args, **kwargs)
        if self._is_seen is None:
            function, graphs = replay.trace_real_step(args, kwargs), follower.graphs
            self._is_seen = bool(
                graphs and not replay.is_xla and (function is None or graphs.include(function))
            )
        if self._is_seen:
            return self._step(*args, **kwargs)
        is_begun = False
        with follower.guard:
            if follower.bunches.is_quiet():
                rates = follower.loop.rates.copied()
            else:
                loss, is_begun = self._begin(args, kwargs), True
        follower.recorder.calls = []
        try:
            result = self._step(*args, **kwargs)
        except BaseException:
            self._replays.report(step_failed=True)
            raise
        finally:
            follower.recorder.calls = None
        self._replays.report(step_failed=False)
        with follower.guard:
            update = Update(
                replay.site, replay.loss_in(result, loss), replay.norm_in(result), rates
            )
            if is_begun:
                follower.bunches.after(update, replayed=True)
            else:
                follower.bunches.note(update)
        if is_begun:
            follower.session.deliver()
        return result

    def __getattr__(self, name: str) -> Any:
        """Such as `get_concrete_function`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._step, name)

    def _begin(self, args: Any, kwargs: Any) -> float | None:
        """Returns the replay's loss, and nothing that takes the step's memory."""
        follower, loss = self._follower, None
        seen: list[Any] | None = None
        if follower.bunches.may_be_due():
            seen = []
            if self._replays.agree(follower.engine.ranks):
                with self._replays.attempt():
                    seen, loss = self._replay(args, kwargs)
        follower.loop.before(self._replay.site, seen, replayed=True)
        return loss
