"""Choosing the tensors of a training step that are logged, and making a sample of their values."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from layerboard.backends.tensorflow.meter import Meter, sliceable
from layerboard.model.layers import Layer, Parameter, ParameterId
from layerboard.model.tags import MOST_ACTIVATIONS, Tags
from layerboard.session.sample import NormPart, SampleBuilder
from layerboard.session.session import Session
from layerboard.tf1 import graph_def, replicas
from layerboard.tf1.backward import Backward, OutputGradient
from layerboard.tf1.gate import Gate
from layerboard.tf1.gradients import Gradient
from layerboard.tf1.inventory import GraphLayer, Inventory, is_readable
from layerboard.tf1.subgraph import ancestors, is_updated
from layerboard.tf1.surroundings import Surroundings, surroundings_of
from layerboard.tf1.training_step import TrainingStep

Read = Callable[[tf.Variable], tf.Tensor]
Admit = Callable[[tf.Tensor], tf.Tensor]


class _Slices(NamedTuple):
    values: tf.Tensor
    indices: tf.Tensor
    dense_shape: tf.Tensor


class Tensors(NamedTuple):
    """Symbolic while the graph is built, and then with the values of one step."""

    weights: dict[ParameterId, tf.Tensor]
    # One for each replica.
    activations: dict[tuple[str, int], list[tf.Tensor]]
    activation_gradients: dict[tuple[str, int], list[tf.Tensor]]
    gradients: dict[ParameterId, Any]
    # The gradients that make up the whole model's norm, where those above do not.
    for_norm: list[Any]
    facts: dict[str, tf.Tensor]
    buffers: dict[ParameterId, tf.Tensor]
    inputs: list[tf.Tensor]
    # The predictions and the targets of each loss function.
    losses: list[tuple[tf.Tensor, tf.Tensor]]


class Sampler:
    """`tensors` builds the reads of a step, and `begin` makes a sample of their values."""

    def __init__(self, training: TrainingStep, run: Session) -> None:
        self.training = training
        self._run = run
        self._meter = Meter()
        trained = [*(variable for _, variable in training.pairs), *training.untraced]
        self._trained = {variable.op.name for variable in trained}
        inventory = Inventory(training.loss, trained)
        # Of all layers, logged or not. They tell this model's runs from another's.
        self.shapes = [
            tuple(each.shape.as_list())
            for layer in inventory.layers
            for each in layer.variables.values()
        ]
        self._layers = [layer for layer in inventory.layers if _is_selected(layer, run)]
        self._calls = inventory.calls(self._layers)
        self._variables = {
            (layer.name, name): variable
            for layer in self._layers
            for name, variable in layer.variables.items()
        }
        by_variable = {variable.op.name: gradient for gradient, variable in training.pairs}
        self._gradients = {
            key: by_variable[variable.op.name]
            for key, variable in self._variables.items()
            if variable.op.name in by_variable
        }
        outputs = {
            (layer.name, number): output
            for layer in self._layers
            if layer.is_readable
            for number, output in enumerate(layer.outputs[:MOST_ACTIVATIONS])
        }
        self._outputs = outputs if run.wants("activations") else {}
        self._output_gradients: dict[tuple[str, int], list[OutputGradient]] = {}
        if run.wants("activation_gradients"):
            with run.notices.guard("find the gradients of the activations"):
                self._find_output_gradients(outputs)
        self._buffers = {
            (layer.name, name): variable
            for layer in self._layers
            for name, variable in layer.buffers.items()
            if run.wants("buffers")
        }
        self._around = Surroundings([], [])
        if run.wants("data"):
            with run.notices.guard("find the inputs and the loss function"):
                self._around = surroundings_of(training.loss, self._layers)
        needed = ancestors(training.tensors())
        self._in_use = {key for key, variable in self._variables.items() if variable.op in needed}
        self._unit_axes = {layer.name: layer.unit_axis for layer in self._layers}
        self._is_described = False
        self._give_notices()

    def _find_output_gradients(self, outputs: dict[tuple[str, int], tf.Tensor]) -> None:
        training, backward = self.training, Backward(self.training)
        sides = [
            (each, replicas.counterparts(training.loss, each)) for each in training.other_losses
        ]
        trained = {name for (name, _), gradient in self._gradients.items() if gradient is not None}
        missing: dict[str, None] = {}
        for key, output in outputs.items():
            every = [(training.loss, output), *((loss, of(output)) for loss, of in sides)]
            found = [backward.gradient(*each) for each in every]
            if all(each and is_readable(each.scaled) for each in found):
                self._output_gradients[key] = list(filter(None, found))
            elif key[0] in trained and backward.leads_to_a_loss(output):
                missing[key[0]] = None
        if missing:
            self._run.notices.warn(
                f"the gradient of the output of {', '.join(missing)} is not logged, as it was not "
                "found among the ops of one call of tf.gradients or compute_gradients. To silence "
                "this, leave 'activation_gradients' out of kinds."
            )

    def _new_sample(self, step: int, final: bool = False) -> SampleBuilder:
        """The first one describes the model, as the graph may grow until then."""
        if not self._is_described:
            self._is_described = True
            self._freeze_foreign_variables()
            layers = [self._description(each) for each in self._layers]
            self._run.describe(layers, self._calls, self._graph_def())
        return self._run.sample(step, self._meter, final)

    def _graph_def(self) -> Callable[[], bytes] | None:
        """Serialized now: a job that waits to be written must not keep the graph alive."""
        if self._run.options.logdir:
            with self._run.notices.guard("write the graph"):
                return partial(bytes, graph_def.stripped(self.training.loss.graph))
        return None

    def _freeze_foreign_variables(self) -> None:
        """Report a variable that only other ops change as frozen, and not as lacking a gradient.

        It is a second model's, a target network's, or left from a notebook cell's last run.
        """
        for key, gradient in list(self._gradients.items()):
            if gradient is None and is_updated(replicas.copies(self._variables[key])[0]):
                del self._gradients[key]
                self._trained.remove(self._variables[key].op.name)

    def tags(self) -> set[str]:
        """The tags of the logged tensors, to keep the user's summaries from clashing with them."""
        trained = [key for key, gradient in self._gradients.items() if gradient is not None]
        logged: dict[str, Iterable[tuple[str, str | int]]] = {
            "weights": self._variables,
            "activations": self._outputs,
            "activation_gradients": self._output_gradients,
            "gradients": trained,
            "updates": trained,
            "buffers": self._buffers,
        }
        tags = Tags()
        return {
            tags.key(kind, *each).tag
            for kind in filter(self._run.wants, logged)
            for each in logged[kind]
        }

    def weights(self, read: Read, wanted_for: str) -> dict[ParameterId, tf.Tensor]:
        """The weights that the kind `wanted_for` is measured from, if it is logged."""
        if not self._run.wants(wanted_for):
            return {}
        return {
            key: read(variable) if key in self._in_use else _if_initialized(variable, read)
            for key, variable in self._variables.items()
            if wanted_for == "weights" or variable.op.name in self._trained
        }

    def tensors(self, read: Read, admit: Admit) -> Tensors:
        training = self.training
        gradients = {
            key: _admitted(gradient, self._variables[key], admit)
            for key, gradient in self._gradients.items()
            if gradient is not None and self._run.wants("gradients")
        }
        unclipped = training.unclipped or training.pairs
        whole = [pair for pair in unclipped if pair[0] is not None]
        is_covered = len(gradients) == len(whole) and unclipped is training.pairs
        counterparts = [
            replicas.counterparts(training.loss, other) for other in training.other_losses
        ]
        activations = {
            key: [admit(output), *(admit(counterpart(output)) for counterpart in counterparts)]
            for key, output in self._outputs.items()
        }
        facts = {name: getattr(training, name) for name in ("learning_rate", "loss_scale")}
        facts["loss"] = training.scalar_loss()
        return Tensors(
            self.weights(read, "weights") or self.weights(read, "updates"),
            activations,
            {
                key: [x.unscaled(admit) for x in each]
                for key, each in self._output_gradients.items()
            },
            gradients,
            [] if is_covered else [_admitted(*pair, admit) for pair in whole],
            {name: admit(tensor) for name, tensor in facts.items() if tensor is not None},
            {key: _if_initialized(variable, read) for key, variable in self._buffers.items()},
            [admit(each) for each in self._around.inputs],
            [(admit(each.predictions), admit(each.targets)) for each in self._around.losses],
        )

    def begin(self, step: int, tensors: Tensors, with_updates: bool = False) -> SampleBuilder:
        """The sample of a step, up to its update."""
        training, sample = self.training, self._new_sample(step)
        for name, value in tensors.facts.items():
            setattr(sample.facts, name, float(value))
        sample.facts.clipping = training.clipping
        sample.skips_overflow = training.skips_overflow
        for name_and_number, outputs in tensors.activations.items():
            unit_axis = self._unit_axes[name_and_number[0]]
            for output in outputs:
                sample.add("activations", name_and_number, output, unit_axis)
        for name_and_number, outputs in tensors.activation_gradients.items():
            for output in outputs:
                sample.add("activation_gradients", name_and_number, output)
        sample.before_update(
            (key, weight, with_updates and self._variables[key].op.name in self._trained)
            for key, weight in self._initialized(tensors.weights)
        )
        for key, gradient in self._gradients.items():
            if gradient is None or key in tensors.gradients:
                sample.add("gradients", key, _restored(tensors.gradients.get(key)))
        for key, buffer in self._initialized(tensors.buffers):
            sample.add("buffers", key, buffer)
        self._add_batch(sample, tensors)
        if not training.untraced:
            whole = [self._meter.measure(_restored(each)) for each in tensors.for_norm]
            whole = whole or list(sample.readings.get("gradients", {}).values())
            sample.add_to_norm(NormPart(whole, training.unclipped is not None))
        return sample

    def final(self, step: int, weights: dict[ParameterId, tf.Tensor]) -> SampleBuilder:
        sample = self._new_sample(step, final=True)
        sample.before_update((key, weight, False) for key, weight in self._initialized(weights))
        return sample

    def _add_batch(self, sample: SampleBuilder, tensors: Tensors) -> None:
        sample.add_inputs(map(sliceable, tensors.inputs))
        sample.add_targets(targets for _, targets in tensors.losses)
        for call, (predictions, targets) in zip(self._around.losses, tensors.losses, strict=True):
            if predictions.shape.rank:
                predictions, targets = sliceable(predictions), sliceable(targets)
                sample.add_loss(call._replace(predictions=predictions, targets=targets))

    def _initialized(self, weights: dict[ParameterId, tf.Tensor]) -> list[tuple[ParameterId, Any]]:
        items = weights.items()
        return [(key, each) for key, each in items if key in self._in_use or each.shape != [0]]

    def _description(self, layer: GraphLayer) -> Layer:
        shape = layer.outputs[0].shape if layer.outputs and layer.is_readable else None
        # Leaving a variable out of the optimizer's list is how graph code freezes it.
        parameters = tuple(
            Parameter(
                name,
                tuple(variable.shape.as_list()),
                variable.dtype.base_dtype.name,
                trainable=variable.op.name in self._trained,
            )
            for name, variable in layer.variables.items()
        )
        return Layer(
            layer.name,
            layer.type,
            layer.kind,
            layer.activation,
            layer.followed_by,
            None if shape is None or shape.rank is None else tuple(shape.as_list()),
            parameters,
        )

    def _give_notices(self) -> None:
        self._run.warn_of_unmatched_patterns()
        if not self._run.wants("activations"):
            return
        trained = {name for (name, _), gradient in self._gradients.items() if gradient is not None}
        reasons = {
            "is computed inside a loop, a branch, a function or XLA, where it cannot be read": [
                each.name for each in self._layers if not (each.is_readable or each.is_part_of_cell)
            ],
            "was not recognized among the ops that lead to the loss": [
                each.name for each in self._layers if each.lacks_output and each.name in trained
            ],
        }
        for reason, names in reasons.items():
            if names:
                self._run.notices.warn(
                    f"the output of {', '.join(names)} {reason}. Weights and gradients are logged. "
                    "To silence this, leave 'activations' out of kinds."
                )


def _admitted(gradient: Gradient, variable: tf.Variable, admit: Admit) -> Any:
    """The sum of a gradient's terms, one for each replica."""
    terms = gradient if isinstance(gradient, tuple) else (gradient,)
    if not isinstance(terms[0], tf.IndexedSlices):
        return reduce(tf.add, map(admit, terms))
    # An int32 tensor lives on the host, whatever the device of its op.
    indices = [tf.cast(admit(each.indices), tf.int64) for each in terms]
    values = [admit(each.values) for each in terms]
    shape = tf.constant(variable.shape.as_list(), tf.int64)
    return _Slices(tf.concat(values, 0), tf.concat(indices, 0), shape)


def _if_initialized(variable: tf.Variable, read: Read) -> tf.Tensor:
    """Empty if not. Reading it would fail a step that has no need of this variable."""
    gate = Gate(tf.is_variable_initialized(variable))
    with tf.control_dependencies([gate.opened]):
        weight = read(variable)
    return gate.choose(weight, tf.zeros([0], weight.dtype))


def _restored(gradient: Any) -> Any:
    return tf.IndexedSlices(*gradient) if isinstance(gradient, _Slices) else gradient


def _is_selected(layer: GraphLayer, run: Session) -> bool:
    """Apply `include` and `exclude`. A graph has no layer objects, so a class matches by name."""
    patterns = (*(run.options.include or ()), *run.options.exclude)
    classes = [each for each in patterns if isinstance(each, type) and each.__name__ == layer.type]
    return run.selection.admits(layer.name, classes)
