"""Choosing what a replay returns from its trace, and telling the user what it cannot."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from layerboard.backends.jax.step import trees
from layerboard.backends.jax.step.evaluation import Node
from layerboard.backends.jax.step.forward import Forward
from layerboard.backends.jax.step.inventory import Inventory, name_of
from layerboard.backends.jax.step.marks import LossLabel, ModuleLabel
from layerboard.backends.jax.step.norms import is_whole_norm, lineage_of
from layerboard.backends.jax.step.trace import Tensor, Trace
from layerboard.backends.jax.step.trees import Keys, Path
from layerboard.backends.jax.step.updates import Updates
from layerboard.session.session import Session


@jax.tree_util.register_static
@dataclass(eq=False)
class Shown:
    """What a trace has shown. It holds no array, so it serves for every run of that trace."""

    inventory: Inventory
    # Where the step's results have the loss.
    loss_keys: Keys | None
    # Where they have what may be the gradient's norm.
    norm_keys: list[Keys]
    # Whether the step has clipped the gradients itself, before an optimizer got them.
    is_clipped: bool
    # The layer that gives the predictions, and the function that ends them.
    origin: tuple[str, str | None]
    returns_gradients: bool


class Captured(NamedTuple):
    """The result of a replay."""

    shown: Shown
    tensors: list[Tensor]
    gradients: dict[Path, Any]
    rates: list[Tensor]
    inputs: list[Any]
    targets: list[Any]
    # Either is None if it is not known.
    predictions: Any
    loss: Any


def capture(trace: Trace, session: Session) -> Captured:
    inventory = Inventory(session.selection)
    forward, updates = Forward(trace, inventory), Updates(trace, inventory)
    loss_keys, loss = _loss_of(trace)
    inputs = [each.value for each in forward.inputs] if session.wants("data") else []
    targets, predictions = _around_loss(trace, forward, loss) if inputs and loss else ([], None)
    origin = forward.origin_of(predictions) if predictions else ("", None)
    returns_gradients = any(each.is_backward for each in trace.after.values())
    if trace.after and not returns_gradients:  # or the user is about to get an error
        _report_what_is_missing(trace, updates, session)
    roots, clipped = lineage_of(trace.graph)
    norm_keys = [keys for keys, node in trace.scalars.items() if node in roots]
    is_clipped = not clipped.isdisjoint(updates.gradients.values())
    if is_clipped:  # so a sample does not know the true value
        count = sum(each is not None for each in updates.gradients.values())
        norm_keys = [x for x in norm_keys if is_whole_norm(trace.scalars[x], roots, count)]
    gradients = updates.gradients if session.wants("gradients") else {}
    return Captured(
        Shown(inventory, loss_keys, norm_keys, is_clipped, origin, returns_gradients),
        [each for each in (*forward.tensors, *updates.tensors) if session.wants(each.kind)],
        {path: node and node.value for path, node in gradients.items()},
        updates.rates,
        inputs,
        targets,
        predictions and predictions.value,
        loss and loss.value.mean(),
    )


def _loss_of(trace: Trace) -> tuple[Keys | None, Node | None]:
    """One of the step's results, or else the one number that it differentiates."""
    # A loss varies smoothly with the weights, unlike an accuracy, and comes of no gradient.
    smooth, late = set(trace.before.values()), set[Node]()
    for node in trace.graph.nodes:
        if node.is_backward or not late.isdisjoint(node.parents):
            late.add(node)
        elif not smooth.isdisjoint(node.parents) and node.is_real:
            smooth.add(node)
    keys = trees.keys_of_loss([keys for keys, node in trace.scalars.items() if node in smooth])
    if keys is not None:
        return keys, trace.scalars[keys]
    differentiated = [node for _, node in trace.marks(LossLabel)]
    return None, differentiated[0] if len(differentiated) == 1 else None


def _around_loss(trace: Trace, forward: Forward, loss: Node) -> tuple[list[Any], Node | None]:
    """The targets, which reach the loss other than through the model; and the predictions."""
    of_modules = {node for _, node in trace.marks(ModuleLabel)}
    near = set(loss.ancestors(lambda each: each not in of_modules))
    outputs = [each for each in forward.layers if each in near]
    if not outputs or not outputs[-1].value.shape:
        return [], None
    near.difference_update(trace.before.values())
    targets, size = [], len(outputs[-1].value)
    for value in (each.value for each in trace.graph.inputs if each in near):
        if value.shape and jax.numpy.issubdtype(value.dtype, np.number):
            if len(value) == size:
                targets.append(value)
            elif np.prod(value.shape[:2]) == size:  # under `pmap`
                targets.append(value.reshape(size, *value.shape[2:]))
    return targets, outputs[0] if len(outputs) == len(targets) == 1 else None


def _report_what_is_missing(trace: Trace, updates: Updates, session: Session) -> None:
    graph, warn = trace.graph, session.notices.warn
    if graph.repeats_side_effects:
        warn(
            "the step has callbacks with a result, or inside a loop or branch, which happen "
            "twice on each sampled step, as it is replayed. To avoid that, pass replay=False."
        )
    hidden = {name_of(x.label.path) for x in graph.unreachable if type(x.label) is ModuleLabel}
    if hidden and session.wants("activations"):
        warn(
            f"the output of {', '.join(sorted(hidden)[:8])} cannot be logged, as it is made "
            "inside `cond`, `while_loop` or an older JAX's `pmap`. To silence this, leave "
            "activations out of `kinds`."
        )
    if session.wants("gradients") and not updates.gradients:
        warn(
            "no gradients were seen in a step. They are read where the step makes one update "
            "of the weights in its first argument, outside any `cond` or `scan`. To silence "
            "this, leave gradients out of `kinds`."
        )
    elif updates.updates_others:
        warn(
            "the step also updates weights that are not in its first argument, and so are not "
            "logged. To log several networks, pass them as one: {'generator': g, 'critic': d}."
        )
    elif session.wants("activations") and not any(each.is_backward for each in graph.nodes):
        warn(
            "the step does not compute its own gradients, so activations and the loss are not "
            "logged. Watch a jitted function that computes them and makes the update, or leave "
            "activations out of `kinds` to silence this."
        )
