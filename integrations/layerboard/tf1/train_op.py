"""Reading the update, the gradients and the learning rate from a train op that the user built."""

from collections import defaultdict
from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from layerboard.tf1.gradients import (
    GRADIENT_OF,
    PASSING_ON,
    Gradient,
    Pairs,
    before_clipping,
    tensors_of,
)
from layerboard.tf1.subgraph import Subgraph, ancestors, is_write, scope_of, variable_behind
from layerboard.tf1.training_step import TrainingStep


class TrainOp:
    """An op from `apply_gradients`. Writes that the loss `needs` are no part of its update."""

    def __init__(
        self, op: tf.Operation, variables: Sequence[tf.Variable], needs: set[tf.Operation]
    ) -> None:
        self.op, self._variables, self._needs = op, variables, needs
        self._subgraph = Subgraph([op], control=True)
        self._writes = {
            variable.op.name: [
                use
                for use, slot in self._subgraph.uses(variable)
                if slot == 0 and is_write(use) and use not in needs
            ]
            for variable in variables
        }
        self.update = [write for writes in self._writes.values() for write in writes]

    def minimizes(self, loss: tf.Tensor, pairs: Pairs | None) -> bool:
        """Whether it applies this loss's gradients. A GAN, say, has train ops that do not."""
        if pairs:
            return any(each.op in self._subgraph for each in tensors_of(pairs))
        found = (GRADIENT_OF.search(op.name) for op in self._subgraph)
        differentiated = {each[1] for each in found if each}
        updated = {each.op for each in self._variables if self._writes[each.op.name]}
        terms, missing, has_term = [loss.op], [], False
        while terms:
            term = terms.pop()
            scopes = term.name.split("/")
            if any("/".join(scopes[at:]) in differentiated for at in range(len(scopes))):
                has_term = True
            elif term.type in PASSING_ON:
                terms += [each.op for each in term.inputs]
            elif term.type != "StopGradient":
                missing.append(term)
        # Every term of a sum must be there: one alone may be another op's loss.
        return has_term and updated.isdisjoint(ancestors(missing))

    def training(self, losses: Sequence[tf.Tensor], pairs: Pairs | None) -> TrainingStep:
        """Without `pairs`, the gradients are read off the ops that apply them."""
        inputs = self._inputs()
        if pairs:  # some may be for another op to apply
            pairs = [pair for pair in pairs if pair[0] is None or self._writes[pair[1].op.name]]
        training = TrainingStep.given(losses, pairs or [])
        untraced = []
        for variable in () if pairs else self._variables:
            if (gradient := _gradient_among(inputs[variable.op.name])) is not None:
                training.pairs.append((gradient, variable))
            elif self._writes[variable.op.name]:
                untraced.append(variable)
            elif variable.op not in self._needs:
                training.pairs.append((None, variable))
        if not pairs:
            training.unclipped, training.clipping = before_clipping(training.pairs), "after"
        training.untraced = untraced
        rates = (each[key] for each in inputs.values() for key in ("lr", "alpha") if key in each)
        training.learning_rate = next(rates, None)
        counted = variable_behind(self.op.inputs[0]) if self.op.inputs else None
        counters = [each for each in tf.global_variables() if each.op.name == counted]
        if counters:
            training.global_step, training.increments = counters[0], True
        return training

    def _inputs(self) -> dict[str, dict[str, tf.Tensor]]:
        """For each variable, the inputs of its update, under the names that `Apply` ops use."""
        # Optimizers first sum the rows of a sparse gradient, in the scope of the update.
        summed = {
            scope_of(op.name): {"grad": op.inputs[0], "indices": op.inputs[1].op.inputs[0]}
            for op in self._subgraph
            if op.type == "UnsortedSegmentSum" and op.inputs[1].op.type == "Unique"
        }
        inputs: dict[str, dict[str, tf.Tensor]] = defaultdict(dict)
        for name, writes in self._writes.items():
            for op in filter(self.op.graph.is_fetchable, writes):
                if "Apply" in op.type:
                    names = (argument.name for argument in op.op_def.input_arg)
                    inputs[name] |= zip(names, op.inputs, strict=True)
                else:
                    inputs[name] |= summed.get(scope_of(op.name)) or _sparse_descent(op)
        return inputs


def _sparse_descent(op: tf.Operation) -> dict[str, tf.Tensor]:
    """Plain gradient descent alone sums no rows: it scatters them, times the rate."""
    if "Scatter" not in op.type or op.inputs[2].op.type != "Mul":
        return {}
    rows, rate = op.inputs[2].op.inputs
    if op.type == "ResourceScatterAdd" and rows.op.type == "Neg":
        rows = rows.op.inputs[0]
    elif op.type != "ScatterSub":
        return {}
    return {"grad": rows, "indices": op.inputs[1], "lr": rate}


def _gradient_among(inputs: dict[str, tf.Tensor]) -> Gradient | None:
    values = inputs.get("grad", inputs.get("delta"))
    return tf.IndexedSlices(values, inputs["indices"]) if "indices" in inputs else values
