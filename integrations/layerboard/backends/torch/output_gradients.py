"""The gradient of the loss with respect to each output of a layer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerboard.backends.torch import internals
from layerboard.backends.torch.backward import BackwardWatch
from layerboard.backends.torch.inventory import Entry
from layerboard.backends.torch.meter import Meter
from layerboard.backends.torch.outputs import is_plain, tensors_in
from layerboard.backends.torch.shards import local_activation
from layerboard.backends.torch.taps import AroundCall
from layerboard.notices import Notices
from layerboard.stats.reading import Reading

# For one output: a reading from each backward pass that has reached it, after the pass's number.
Gradients = list[tuple[int, Reading]]

# Of each layer's calls. Some are never repeated, such as those of a frozen part.
_MOST_WAITING = 256


@dataclass
class _WaitingCall:
    """A call without gradients, which reentrant checkpointing may repeat with them."""

    # The number of the next node in the graph, which is above that of the checkpoint's own.
    node_number: int
    # By the place of the tensor in the output.
    outputs: dict[int, Gradients] = field(default_factory=dict)


class OutputGradients:
    def __init__(self, meter: Meter, backward: BackwardWatch, notices: Notices) -> None:
        self._meter, self._backward = meter, backward
        remedy = 'Leave "activation_gradients" out of kinds= to stop trying.'
        self._guard = notices.guard("measure the gradient of an activation", remedy)
        self._waiting: dict[Entry, list[_WaitingCall]] = defaultdict(list)
        # A graph may outlive its sample, and its hooks must then do nothing.
        self._sample = 0

    def reset(self) -> None:
        self._waiting.clear()
        self._sample += 1

    def follow(self, entry: Entry, output: object, tensors: list[Tensor]) -> list[Gradients]:
        """For each of these tensors of a call's output, a list that backward passes will fill."""
        followed: list[Gradients] = [[] for _ in tensors]
        if torch.is_grad_enabled():
            for tensor, gradients in zip(tensors, followed, strict=True):
                self._hook(tensor, gradients)
        else:
            by_id = dict(zip(map(id, tensors), followed, strict=True))
            places = {at: by_id[id(e)] for at, e in enumerate(tensors_in(output)) if id(e) in by_id}
            self._waiting[entry].append(_WaitingCall(internals.next_node_number(), places))
            del self._waiting[entry][:-_MOST_WAITING]
        return followed

    def is_waiting(self) -> bool:
        """Whether a call that is made now may be the repetition of one without gradients."""
        return bool(self._waiting) and torch.is_grad_enabled() and internals.graph_task() != -1

    def around_repetition(self, entry: Entry) -> AroundCall:
        output = yield
        with self._guard:
            calls, node = self._waiting.get(entry), internals.running_node()
            # Checkpointing that is not reentrant repeats calls under the nodes of the first graph.
            if calls and node is not None and not internals.is_built_in(node):
                later = (
                    at for at, e in enumerate(calls) if e.node_number > internals.number_of(node)
                )
                outputs = calls.pop(next(later, -1)).outputs
                for place, tensor in enumerate(tensors_in(output)):
                    if place in outputs:
                        self._hook(tensor, outputs[place])

    def _hook(self, tensor: Tensor, gradients: Gradients) -> None:
        """An in-place operation cuts a view's node out of the graph, but not that of its base."""
        if tensor.grad_fn is None:
            return
        base = internals.base_of(tensor)
        if base is None or base.grad_fn is None or not (is_plain(base) and is_plain(tensor)):
            self._add_hook(tensor, gradients, lambda gradient: gradient)
            return
        # It shares the count of writes, without keeping the memory.
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
        version, strides = internals.version_of(counter), base.stride()
        view = (tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())

        def own(gradient: Tensor) -> Tensor | None:
            return gradient if internals.version_of(counter) == version else None

        def part_of_base(gradient: Tensor) -> Tensor | None:
            if internals.version_of(counter) == version:
                return None
            if gradient.stride() != strides or gradient.storage_offset():
                gradient = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
            return gradient.as_strided(*view)

        self._add_hook(tensor, gradients, own)
        self._add_hook(base, gradients, part_of_base)

    def _add_hook(self, tensor: Any, gradients: Gradients, pick: Callable[[Tensor], Any]) -> None:
        hook = partial(self._measure, self._sample, tensor.output_nr, pick, gradients)
        tensor.grad_fn.register_prehook(hook)

    @internals.never_compiled
    def _measure(
        self, sample: int, place: int, pick: Callable[[Tensor], Any], into: Gradients, given: Any
    ) -> None:
        if sample == self._sample and given[place] is not None and not internals.in_transform():
            with self._guard:
                if (gradient := pick(given[place].detach())) is not None:
                    local = gradient if type(gradient) is Tensor else local_activation(gradient)
                    into.append((self._backward.finished, self._meter.measure(local)))
