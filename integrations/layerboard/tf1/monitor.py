"""`Monitor`: what the two ways of logging a training step have in common."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from layerboard import lifetime
from layerboard.session.session import Session
from layerboard.tensors import Scalar
from layerboard.tf1 import graph_def, internals, replicas
from layerboard.tf1.gate import our_scope
from layerboard.tf1.training_step import TrainingStep

FOLLOW = "follow Session.run"


@dataclass
class GraphState:
    """What layerboard has added to one graph. It is kept on the graph, and dies with it."""

    # The `Watcher` of each op that `watcher_of` takes, by the op's name.
    watchers: dict[str, Any] = field(default_factory=dict)
    # That of a call that was switched off, which hears of no train op.
    idle_watcher: Any = None
    logdirs: set[str] = field(default_factory=set)
    # Summaries that belong to one train op, which no other must write.
    claimed_summaries: set[str] = field(default_factory=set)
    # The tags of the tensors in each of our summary ops, by its name, the oldest first.
    summary_tags: dict[str, set[str]] = field(default_factory=dict)


def state_of(graph: tf.Graph) -> GraphState:
    return internals.kept_on(graph, "_layerboard_state", GraphState)


class Monitor:
    """Adds ops to a graph, which call Python to sample a training step into `run`.

    If building them fails, there is one warning, and the step is left as it was.

    The graph makes its calls on TensorFlow's threads, where an exception aborts the step and
    reaches the user as an `OpError`. So findings and strict failures are held until `Session.run`
    is about to return.
    """

    def __init__(self, graph: tf.Graph, run: Session) -> None:
        self.run, self.notices = run, run.notices
        self._graph, self._state = graph, state_of(graph)
        self._lock = threading.RLock()
        # Whether a `Session.run` is under way, at the end of which `_deliver` will be called.
        self._will_deliver = False
        self._failure: Exception | None = None
        lifetime.at_exit(self._at_exit)

    def before(
        self, training: TrainingStep, classic: Sequence[tf.Tensor] = ()
    ) -> list[tf.Operation]:
        """Build the ops that the update must wait for. `classic` are the train op's summaries."""
        if not self.run.enabled:
            return []
        self._state.claimed_summaries.update(each.name for each in classic)
        with self.notices.guard("add the layers' summaries to the graph"):
            if place := _unreachable_place(self._graph):
                self.notices.warn(
                    f"no layer is logged, because the train op is built {place}. Training is as "
                    "usual. To have them, build it at the top level of a tf.Graph, or of the "
                    "function that MirroredStrategy.run is given."
                )
                return []
            internals.edit_exports(self._graph, graph_def.make_portable)
            with our_scope(self._graph):
                return [self._build(training, classic)]
        return []

    def after(self, update: Sequence[tf.Operation]) -> list[tf.Operation]:
        """Build the ops that the train op must wait for, besides the update."""
        return []

    def log(self, values: Mapping[str, Scalar], step: int | None) -> None:
        self.run.log(self.run.step if step is None else step, values)

    def request_sample(self) -> None:
        self.run.request_sample()

    def finish(self, session: tf.Session | None, interrupted: bool) -> None:
        raise NotImplementedError

    def _build(self, training: TrainingStep, classic: Sequence[tf.Tensor]) -> tf.Operation:
        raise NotImplementedError

    def _at_exit(self) -> None:
        raise NotImplementedError

    def _follow(
        self, is_wanted: Callable[[set[tf.Operation]], bool], listener: internals.Listener
    ) -> None:
        with self.notices.guard(FOLLOW, internals.DRIFT):
            internals.listen(self._graph, is_wanted, listener)

    def before_run(self) -> Sequence[internals.Fetch]:
        self._will_deliver = True
        return ()

    def after_run(self, results: Sequence[Any]) -> None:
        self._deliver()

    @contextlib.contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        """A guard for calls from the graph, of which several threads may make one at once."""
        try:
            with self._lock, self.notices.guard(action):
                yield
        except Exception as error:
            if not self._will_deliver:
                raise
            self._failure = self._failure or error

    def _end_sample(self) -> None:
        """Deliver at once in a run that cannot be followed, as one by `make_callable`."""
        will_deliver, self._will_deliver = self._will_deliver, False
        if not will_deliver:
            self._deliver()

    def _deliver(self) -> None:
        self._will_deliver = False
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        self.run.end_step(self.run.step)


def _unreachable_place(graph: tf.Graph) -> str | None:
    if graph.building_function or not graph.is_fetchable(tf.no_op()):
        return "inside a function, a loop or a branch"
    is_mirrored = any(len(replicas.copies(each)) > 1 for each in tf.trainable_variables())
    if (is_mirrored or tf.distribute.has_strategy()) and not replicas.are_building():
        return "for a distribution strategy, outside MirroredStrategy.run"
    return None
