"""Following the calls of a model's modules during a sampled step."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from layerboard import tapping
from layerboard.backends.torch import collectives, internals, replay, taps
from layerboard.backends.torch.backward import BackwardWatch
from layerboard.backends.torch.dataflow import FlowTracer
from layerboard.backends.torch.forward import Forward
from layerboard.backends.torch.inner_values import Addition, InnerValues, Survey
from layerboard.backends.torch.inventory import Entry, Inventory
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.output_gradients import OutputGradients
from layerboard.backends.torch.outputs import tensors_in
from layerboard.backends.torch.passes import Activations, Passes, activations_of
from layerboard.backends.torch.scalars import is_capturing
from layerboard.backends.torch.surroundings import Surroundings
from layerboard.backends.torch.taps import AroundCall, passing_on
from layerboard.model.layers import ROOT, Call
from layerboard.session.session import Session

_REPLAY_REMEDY = "Its activations are left out. Pass replay=False to stop trying."
# Of taps outside any layer, in a loop that never steps.
_MOST_LOOSE_TAPS = 4096

tapping.is_compiling = torch.compiler.is_compiling


class _ThreadState(taps.ThreadState):
    # The outermost call that is under way.
    forward: Forward | None = None


class Observer:
    def __init__(
        self,
        inventory: Inventory,
        session: Session,
        meter: Meter | None,
        backward: BackwardWatch,
        on_pass: Callable[[], None],
    ) -> None:
        """With no `meter`, as on ranks above 0, it only looks out for backward passes."""
        self._is_silent = meter is None
        self.calls: list[Call] = []
        # Whether any module was ever called, and whether any call belonged to a step.
        self.saw_call = self.saw_forward = False
        self.saw_compiled = self.saw_functional_dropout = False
        # Set while the loop may have no backward pass. Called after each pass that is measured.
        self.on_forward: Callable[[], None] | None = None
        # Gets the activations of passes whose gradients were thrown away.
        self.on_discard: Callable[[Activations], None] | None = None
        self.thread = _ThreadState()
        self._inventory = inventory
        self._session = session
        self._meter = meter if session.wants("activations") else None
        self._backward, self._on_pass = backward, on_pass
        self.surroundings = None if meter is None else Surroundings(inventory, session, meter)
        self._survey = self._output_gradients = None
        if meter and (session.wants("attention") or session.wants("activations")):
            self._survey = Survey(inventory, session, meter)
        if meter and session.wants("activation_gradients"):
            self._output_gradients = OutputGradients(meter, backward, session.notices)
        self._loose_taps: deque[Addition] = deque(maxlen=_MOST_LOOSE_TAPS)
        self._listening: contextlib.ExitStack | None = None
        self._passes = Passes()
        self._flow: FlowTracer | None = None
        self._count = 0
        self._layers_checked = False
        # The inventory's entries, while all of them are tapped.
        self._tapped: object = None

    def arm(self) -> None:
        self._layers_checked = False
        self._tap_all()

    def disarm(self) -> None:
        self._untap()
        self.take()
        if self._output_gradients:
            self._output_gradients.reset()

    def take(self) -> Activations:
        """The activations of the passes that have counted since the last call."""
        forwards = self.take_passes()
        for each in forwards:
            each.inputs = []
        return activations_of(forwards)

    def take_passes(self) -> list[Forward]:
        forwards = self._passes.take(self.on_forward is not None, self._backward.without_effect)
        self.saw_forward |= bool(forwards)
        if forwards and forwards[0].inner:
            forwards[0].inner.additions += self._loose_taps
        self._loose_taps.clear()
        if forwards and (flow := forwards[0].flow) is not None:
            self.calls, self._flow = self.calls or flow.calls, None
            self.saw_functional_dropout |= flow.saw_dropout
        return forwards

    def replay(self, module: nn.Module, run: Callable[[], object]) -> None:
        """Count a replay of `run`, which stands for a compiled pass that we cannot see into."""
        forward = self._begin(is_root=True, training=True)
        try:
            self._replay(forward, module, run)
        finally:
            self._untap()  # so that the compiler never sees a tap
        self._passes.add_reached([forward])

    def around(self, module: nn.Module, args: Any, kwargs: Any) -> AroundCall | None:
        """`module` is one of the model's, or else `torch.compile`'s wrapper around some."""
        entry = self._inventory.entries.get(id(module))
        if entry is None or entry.module() is not module:
            if not internals.is_compile_wrapper(module):
                return None  # it has the id of one that was freed
            entry = None
        if (forward := self.thread.forward) is None:
            self.saw_call = True
            if self._may_count(module) and internals.is_real_forward():
                return self._outermost(entry, module, args, kwargs)
            gradients = self._output_gradients
            if gradients and entry and not entry.compiled and gradients.is_waiting():
                return gradients.around_repetition(entry)
            return self._ignored(is_compiled=entry is None or entry.compiled)
        if entry is not None and (forward.replaying or not entry.compiled):
            return forward.around(entry, module, args, kwargs)
        return None if forward.replaying else self._compiled(forward, module, args, kwargs)

    @internals.never_compiled
    def _on_tap(self, name: str, value: Any) -> None:
        forward = self.thread.forward
        if self.thread.is_muted or self._survey is None or is_capturing():
            return
        if forward and forward.inner:
            forward.inner.tap(name, value, forward.replaying)
        # As in a training step's own code. Inside a module, that is another model's.
        elif torch.is_grad_enabled() and internals.is_real_forward() and not internals.in_module():
            self._loose_taps += self._survey.tap(None, name, value, replayed=False)

    def _may_count(self, module: nn.Module) -> bool:
        if torch.is_grad_enabled():
            return True
        if self._passes.has_enough_of(module):
            return False
        return self.on_forward is not None or self._is_frozen_part(module)

    def _is_frozen_part(self, module: nn.Module) -> bool:
        """Such as a backbone, which a training step may call under `no_grad`."""
        networks = self._inventory.networks()
        return (
            module is not networks.get(ROOT)
            and any(each.training for each in networks.values())
            and not _has_trainable(module)
            and next(module.parameters(), None) is not None
        )

    def _ignored(self, is_compiled: bool) -> AroundCall:
        self.thread.is_muted, self.saw_compiled = True, self.saw_compiled or is_compiled
        try:
            with taps.hidden() if is_compiled else contextlib.nullcontext():
                return (yield)
        finally:
            self.thread.is_muted = False

    def _outermost(
        self, entry: Entry | None, module: nn.Module, args: Any, kwargs: Any
    ) -> AroundCall:
        owner = entry or self._inventory.entries.get(id(internals.unwrap(module)))
        forward = self._begin(owner is None or owner.name == ROOT, module.training)
        if forward.flow is not None:
            forward.flow.name_inputs((args, kwargs))
        with self._inside(forward), forward.flow or contextlib.nullcontext():
            output = yield from self.around(module, args, kwargs) or passing_on()
        if self.surroundings:
            self.surroundings.after_call(forward, args, kwargs, output)
        with self._session.notices.guard("follow a forward pass"):
            self._await_backward(module, forward, output)

    @contextlib.contextmanager
    def _inside(self, forward: Forward) -> Iterator[None]:
        outer, self.thread.forward = self.thread.forward, forward
        try:
            yield
        finally:
            self.thread.forward = outer

    def _begin(self, is_root: bool, training: bool) -> Forward:
        with self._session.notices.guard("list the model's layers"):
            if not self._layers_checked or not self.calls:
                self._inventory.find_layers()
                self._layers_checked = True
        self._tap_all()
        flow = None
        if not self.calls and not self._is_silent:
            # Modules called one by one, as a training step may do, share one flow.
            flow = FlowTracer() if is_root else self._flow or FlowTracer()
            self._flow = None if is_root else flow
        self._count += 1
        if self._survey:
            self._survey.update()
        inner, notices = InnerValues(self._survey) if self._survey else None, self._session.notices
        forward = Forward(self._meter, notices, flow, is_root, inner, self._output_gradients)
        forward.order, forward.batch = self._count, self._backward.finished
        trains = any(each.tensor.requires_grad for each in self._inventory.weights)
        forward.training = training and trains
        if self.surroundings:
            self.surroundings.before_pass(forward)
        return forward

    def _tap_all(self) -> None:
        if self._tapped is not self._inventory.entries:
            self._tapped = self._inventory.entries
            taps.add(self, self._inventory.entries)
        if self._listening is None and internals.can_see_calls:
            self._listening = contextlib.ExitStack()
            self._listening.enter_context(tapping.listening(self._on_tap))

    def _untap(self, module: nn.Module | None = None) -> None:
        self._tapped = None
        if module is None and self._listening:
            self._listening.close()
            self._listening = None
        taps.remove(self, None if module is None else map(id, module.modules()))

    def _compiled(self, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> AroundCall:
        inner, flow = internals.unwrap(module), forward.flow
        replayed: list[object] = []

        def run() -> None:
            copied_args, copied_kwargs = replay.copied((args, kwargs))
            if flow is not None:
                flow.carry_over((args, kwargs), (copied_args, copied_kwargs))
            replayed.append(inner(*copied_args, **copied_kwargs))

        with (
            forward.inner.paused() if forward.inner else contextlib.nullcontext(),
            flow.paused() if flow else contextlib.nullcontext(),
        ):
            self._replay(forward, inner, run)
            if flow is None:
                replayed.clear()
            output = yield from self._ignored(is_compiled=True)
            if flow is not None:
                flow.carry_over(replayed, output)
            forward.see(output)
        return output

    def _replay(self, forward: Forward, module: nn.Module, run: Callable[[], object]) -> None:
        notices = self._session.notices
        if self._output_gradients:
            notices.warn(
                "activation_gradients are left out inside compiled code, whose backward pass has "
                "no layers. To see them, train a few steps without torch.compile."
            )
        has_purpose = self._survey is not None or forward.flow is not None
        if not (has_purpose and self._session.options.replay) or self._inventory.is_lazy():
            return
        if reason := collectives.why_not_replayable(module):
            notices.warn(
                f"a compiled module cannot be replayed on one rank, as {reason}, so its "
                "activations are left out. Pass replay=False to silence this."
            )
            return
        before = {name: list(readings) for name, readings in forward.readings.items()}
        additions = forward.inner.additions if forward.inner else []
        forward.replaying, added = True, len(additions)
        try:
            tracing = forward.flow or contextlib.nullcontext()
            alone = collectives.forbidden()
            with self._inside(forward), replay.leaving_no_trace(module), tracing, alone:
                run()
        except collectives.Communicates:
            notices.warn(
                "a compiled module may communicate with other ranks, so its replay on rank 0 stops "
                "there, and later layers give no activations. To see them, compile the parts "
                "before and after the collective apart. Pass replay=False to silence this.",
                key="layers never called",  # which would say the same
            )
        except Exception as error:
            forward.readings = before
            del additions[added:]
            notices.fail("replay a compiled module", error, _REPLAY_REMEDY)
        finally:
            forward.replaying = False

    def _await_backward(self, module: nn.Module, forward: Forward, output: object) -> None:
        if self.on_forward is not None:
            self._passes.add_latest(module, forward)
            self.on_forward()
        nodes = list(map(_node_of, tensors_in(output)))
        nodes = list(filter(None, nodes)) or [each[0][0] for each in forward.latest_outputs]
        forward.latest_outputs.clear()
        if nodes:
            self._on_pass()
            # Only the graph holds these, so a pass that no backward reaches dies with its output.
            forwards = self._passes.with_frozen(forward)
            for node in nodes:
                node.register_prehook(partial(self._reached, forwards))
            return
        is_part = not forward.is_root and (torch.is_grad_enabled() or self._is_frozen_part(module))
        self._passes.add_without_graph(module, forward, is_frozen=is_part)
        if is_part and self._passes.has_enough_of(module) and not _has_trainable(module):
            # Other models may share it while this one is idle. Our next call taps it again.
            self._untap(module)

    @internals.never_compiled
    def _reached(self, forwards: list[Forward], gradients: object) -> None:
        with self._session.notices.guard("follow a backward pass"):
            if self._backward.gradients_were_reset():
                discarded = self.take()
                if self.on_discard:
                    self.on_discard(discarded)
            for forward in forwards:
                forward.reached_by.add(self._backward.finished)
            self._passes.add_reached(forwards)
            self._backward.await_end()


def _has_trainable(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _node_of(tensor: torch.Tensor) -> Any:
    """An in-place operation on a view replaces the view's node, but not its base's."""
    if tensor.grad_fn is None:
        return None
    base = internals.base_of(tensor)
    return (base is not None and base.grad_fn) or tensor.grad_fn
