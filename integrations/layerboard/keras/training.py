"""Following one compiled model through its executions, and sampling the steps that are due."""

import contextlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layerboard.keras.capture import Capture, Seen
from layerboard.keras.clock import Clock
from layerboard.keras.engine import Arguments, Engine
from layerboard.keras.losses import Losses
from layerboard.keras.sampler import Sampler
from layerboard.keras.subject import Subject
from layerboard.recorder.recorder import Recorder
from layerboard.recorder.sample import Sample

_ENGINES = {"jax": "JaxEngine", "tensorflow": "TensorFlowEngine", "torch": "TorchEngine"}
_WITHOUT_REPLAY = (
    "Weights and updates are still logged. Pass replay=False to silence this, or strict=True to "
    "see the traceback."
)


class Training:
    def __init__(self, model: Any, recorder: Recorder) -> None:
        self._model, self._recorder, self._notices = model, recorder, recorder.notices
        self._function = getattr(model, "train_function", None)
        self._subject = subject = Subject(model, recorder)
        module = importlib.import_module(f"layerboard.keras.{subject.backend}_engine")
        self._engine: Engine = getattr(module, _ENGINES[subject.backend])(subject)
        self._clock = Clock(subject, self._engine)
        self._losses = Losses(subject, self._engine, recorder)
        self._sampler = Sampler(subject, self._engine, recorder)
        self._may_replay = recorder.options.replay
        self._looks_inside = not {"activations", "gradients"}.isdisjoint(subject.kinds)
        self._guard = self._notices.guard("follow a training step")
        self._interceptor: Callable[..., Any] | None = None
        self._intercepted: Any = None
        # Whether the real step of the current execution has returned.
        self._executed = False

    @property
    def step(self) -> int:
        return self._clock.step

    def follows(self, model: Any) -> bool:
        """Whether `model` is still what we traced, so that a second `fit` compiles nothing."""
        return model is self._model and getattr(model, "train_function", None) is self._function

    def start(self, not_before: int) -> None:
        self._clock.set(not_before)
        self._losses.restart()
        self._sampler.drop()
        self._recorder.start(self.step, writes=self._engine.first_process)
        if not callable(self._function):
            self._notices.warn(
                "this release of Keras has no train_function, so only the epochs' metrics and the "
                "final weights are logged. A newer layerboard may know this release."
            )

    def intercept(self) -> None:
        """Stand in for the model's `train_function`, for one call.

        Between steps the model is as it was, whoever saves it, copies it or raises.
        """
        self.withdraw()
        if not callable(self._function):
            return
        # Through `vars`, as Keras tracks what is assigned.
        attributes = vars(self._model)
        self._intercepted = function = attributes["train_function"]
        history = self._model.history

        def train_function(*arguments: Any) -> Any:
            self.withdraw()
            if self._model.history is not history:  # left over from a `fit` that was interrupted
                return function(*arguments)
            return self._run(function, arguments)

        attributes["train_function"] = self._interceptor = train_function

    def withdraw(self) -> None:
        interceptor, self._interceptor = self._interceptor, None
        if interceptor and vars(self._model).get("train_function") is interceptor:
            vars(self._model)["train_function"] = self._intercepted

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        self._catch_up()
        values = {}
        for name, value in logs.items():
            with contextlib.suppress(TypeError, ValueError):  # a metric need not be one number
                values[f"epoch/{name}"] = float(value)
        self._recorder.scalars(max(self.step - 1, 0), values, quiet=True)

    def end(self) -> None:
        self.withdraw()
        self._catch_up()
        self._sampler.commit(self._sampler.weights_at(self.step, final=True))

    def _catch_up(self) -> None:
        self._losses.check()
        if not callable(self._function):
            self._clock.set(self.step)

    def _run(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        try:
            for each in self._engine.split(arguments):
                self._executed = False
                result = self._execute(function, each)
            return result
        except StopIteration:
            raise
        except BaseException:
            if self._executed:
                self._engine.hand_back()
            self._recorder.flush()
            raise
        finally:
            self._engine.release()

    def _execute(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        engine, clock, sampler = self._engine, self._clock, self._sampler
        engine.enter(arguments)
        span, first_step = engine.span(), clock.step
        due = [step for step in clock.upcoming(span) if self._is_due(step)]
        tapped = engine.eager and span == 1
        batches = None
        if (due and not tapped) or (span > 1 and engine.takes_freely):
            batches, arguments = engine.take(arguments)  # what the data raises is not ours to catch
            span = len(batches)

        capture, seen, samples = None, None, []
        with self._guard:
            if due and tapped:
                capture = self._tap(first_step)
            elif due and batches:
                engine.build(batches[0], arguments)
                if span == 1:
                    seen = self._replay(batches[0])
                    sampler.begin(first_step)
                else:
                    samples = self._rehearse(batches, due)
            clock.mark(batches_known=batches is not None or span == 1)
            self._losses.before_execution()

        first_batch = clock.batches
        try:
            with capture.listening() if capture else contextlib.nullcontext():
                result = function(*arguments)
        except BaseException:
            self._note_failure(span if batches is None else 0)
            raise
        self._executed = True
        logs = engine.leave(result)

        with self._guard:
            clock.advance(span)
            if capture:
                self._subject.flow = self._subject.flow or capture.flow()
                seen = sampler.measured(capture.seen, replayed=False)
            if seen and clock.batches > first_batch:
                sampler.add(seen)
            if span == 1 and clock.step > first_step and (sample := sampler.end()):
                samples.append(sample)
        with self._notices.guard("log the loss"):
            self._losses.after_execution(logs)
            if clock.step > first_step:
                self._losses.log(clock.step - 1, wait=bool(samples))
        if samples:
            self._commit(samples)
        return result

    def _is_due(self, step: int) -> bool:
        if self._engine.only_process:
            return self._recorder.is_due(step) or step == self._sampler.step
        # Processes must agree, as a replay's collectives wait for all of them.
        return self._recorder.is_scheduled(step) or self._recorder.options.trace_nan

    def _wants_to_look(self) -> bool:
        """One look is needed in any case, for the layers' order, shapes and graph."""
        return self._looks_inside or self._subject.flow is None

    def _tap(self, step: int) -> Capture | None:
        subject, sampler = self._subject, self._sampler
        sampler.begin(step)
        if not self._wants_to_look():
            return None

        def read_new_weights() -> None:
            if subject.flow is None:  # the model may have been built by this very step
                subject.structure.scan()
                sampler.read_weights()

        graph, measure = self._engine.graph(), self._engine.meter.measure
        return Capture(subject, graph, measure, before_update=read_new_weights)

    def _replay(self, batch: Any) -> Seen | None:
        """Look inside a step that is about to run."""
        if self._may_replay and self._wants_to_look():
            self._may_replay = False  # one that has failed is not tried again
            with self._notices.guard("replay a compiled step", _WITHOUT_REPLAY):
                with self._engine.rehearsal(applies=False) as replay:
                    seen = replay(batch)
                self._may_replay = True
                return self._sampler.measured(seen, replayed=True)
        return None

    def _rehearse(self, batches: Sequence[Any], due: Sequence[int]) -> list[Sample]:
        """Sample the steps within one execution, between which the real weights are never seen."""
        clock, sampler = self._clock, self._sampler
        first_batch, samples = clock.batches, []
        if self._may_replay:
            self._may_replay = False
            with self._notices.guard("replay a compiled step", _WITHOUT_REPLAY):
                try:
                    with self._engine.rehearsal(applies=True) as replay:
                        for batch in batches:
                            if clock.step > due[-1]:
                                break
                            if sample := self._rehearse_batch(replay, batch, due, first_batch):
                                samples.append(sample)
                finally:
                    clock.batches = first_batch
                self._may_replay = True
                return samples
        sampler.drop()
        self._notices.warn(
            "with steps_per_execution above 1 and no replay, only the weights at the start of an "
            "execution can be logged. Make `every` a multiple of steps_per_execution.",
        )
        return [sampler.weights_at(clock.step)] if clock.step in due else []

    def _rehearse_batch(
        self, replay: Callable[[Any], Seen], batch: Any, due: Sequence[int], first_batch: int
    ) -> Sample | None:
        clock, sampler = self._clock, self._sampler
        step, before = clock.step, clock.batches
        if step in due:
            sampler.begin(step, replayed=before > first_batch)
        clock.mark(batches_known=True)
        seen = replay(batch)
        clock.advance(1)
        if step not in due:
            return None
        if clock.batches > before:
            sampler.add(sampler.measured(seen, replayed=True))
        return sampler.end(replayed=True) if clock.step > step else None

    def _note_failure(self, span: int) -> None:
        """The data has run out, or the step has raised."""
        if self._clock.batches % self._clock.micro_batches == 0:
            self._sampler.drop()
        if span > 1:  # some of its batches may have been trained
            with self._guard:
                self._clock.advance(span)

    def _commit(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self._sampler.commit(sample)
        if self._recorder.options.on_finding:
            self._engine.hand_back()
        self._recorder.deliver()
