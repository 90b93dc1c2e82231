"""`optimize_loss` and `create_train_op`, as `tf.contrib` had them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from layerboard.notices import Notices
from layerboard.session.options import Keywords, Options
from layerboard.tf1 import gradients, internals, replicas
from layerboard.tf1.gate import our_scope
from layerboard.tf1.gradients import Pairs
from layerboard.tf1.monitor import Monitor
from layerboard.tf1.on_demand import OnDemandMonitor
from layerboard.tf1.scheduled import ScheduledMonitor
from layerboard.tf1.training_step import TrainingStep
from layerboard.tf1.watcher import Watcher, checked_loss, parse_options, register

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPTIMIZERS: dict[Any, Any] = {
    "Adagrad": tf.train.AdagradOptimizer,
    "Adam": tf.train.AdamOptimizer,
    "Ftrl": tf.train.FtrlOptimizer,
    "Momentum": partial(tf.train.MomentumOptimizer, momentum=0.9),
    "RMSProp": tf.train.RMSPropOptimizer,
    "SGD": tf.train.GradientDescentOptimizer,
}
_SUMMARIES = ("learning_rate", "loss", "gradients", "gradient_norm", "global_gradient_norm")
_DEFAULT_SUMMARIES = ("loss", "learning_rate", "global_gradient_norm")
_GRAPH_STEP = 0


def optimize_loss(
    loss: tf.Tensor,
    global_step: tf.Variable | None,
    learning_rate: float | tf.Tensor | None,
    optimizer: Any,
    gradient_noise_scale: float | None = None,
    gradient_multipliers: Mapping[Any, Any] | None = None,
    clip_gradients: float | Callable[[Pairs], Pairs] | None = None,
    learning_rate_decay_fn: Callable[[tf.Tensor, tf.Variable], tf.Tensor] | None = None,
    update_ops: Iterable[tf.Operation] | None = None,
    variables: Sequence[tf.Variable] | None = None,
    name: str | None = None,
    summaries: Sequence[str] | None = None,
    colocate_gradients_with_ops: bool = False,
    increment_global_step: bool = True,
    **options: "Unpack[Keywords]",
) -> tf.Tensor:
    """Build a train op as `tf.contrib.layers.optimize_loss` did, and summarize every layer.

    Args:
        loss: A scalar.
        global_step: The variable that counts updates. None takes the graph's, if it has one.
        learning_rate: A float, a scalar tensor, or None if `optimizer` brings its own.
        optimizer: A `tf.train.Optimizer`, its class, a function that makes one from the rate, or
            one of Adagrad, Adam, Ftrl, Momentum, RMSProp and SGD.
        gradient_noise_scale: The scale of truncated normal noise added to each gradient.
        gradient_multipliers: Factors, by variable or by `variable.name`, applied after the noise.
        clip_gradients: A limit on the global norm, or a function from pairs to pairs.
        learning_rate_decay_fn: From the rate and the global step to the rate in use.
        update_ops: What else runs on each step. By default, the `UPDATE_OPS` collection.
        variables: Those to train. By default, all trainable ones.
        name: The scope of the new ops and of the classic tags, in place of `OptimizeLoss`.
        summaries: Classic ones: any of learning_rate, loss, gradients, gradient_norm and
            global_gradient_norm.
        colocate_gradients_with_ops: Passed on to `compute_gradients`.
        increment_global_step: False for all but one of the train ops that make up a step.
        **options: layerboard's. With `logdir`, the train op writes a run by itself; without, the
            layers' summaries join `merge_all()`.

    Returns:
        The loss before the update, as a tensor that also makes the update.

    Example:
        >>> train_op = optimize_loss(loss, global_step, 1e-3, "Adam", logdir="logs/run")
    """
    parsed = parse_options(options)
    loss = checked_loss(loss, "optimize_loss")
    if loss.shape.rank != 0:
        raise ValueError(f"loss must be a scalar, not of shape {loss.shape}. Pass its mean.")
    wanted = _checked_summaries(summaries)
    if not (
        clip_gradients is None or isinstance(clip_gradients, float) or callable(clip_gradients)
    ):
        raise ValueError(f"clip_gradients must be a float or a function, not {clip_gradients!r}")
    if global_step is None:
        global_step = tf.train.get_global_step(loss.graph)
    else:
        tf.train.assert_global_step(global_step)

    with loss.graph.as_default(), tf.variable_scope(name, "OptimizeLoss"):
        earlier_summaries = len(tf.get_collection(tf.GraphKeys.SUMMARIES))
        rate = _rate_tensor(learning_rate)
        if rate is not None and learning_rate_decay_fn is not None:
            if global_step is None:
                raise ValueError("learning_rate_decay_fn needs a global_step, and there is none")
            rate = learning_rate_decay_fn(rate, global_step)
            if "learning_rate" in wanted:
                tf.summary.scalar("learning_rate", rate)
        optimizer = _made_optimizer(optimizer, rate)
        pairs = optimizer.compute_gradients(
            loss,
            tf.trainable_variables() if variables is None else variables,
            colocate_gradients_with_ops=colocate_gradients_with_ops,
        )
        if gradient_noise_scale is not None:
            pairs = gradients.with_noise(pairs, gradient_noise_scale)
        if gradient_multipliers is not None:
            pairs = gradients.multiplied(pairs, gradient_multipliers, lambda each: each.name)
        unclipped = pairs
        if isinstance(clip_gradients, float):
            pairs = gradients.clipped_together(pairs, clip_gradients)
        elif clip_gradients is not None:
            pairs = list(clip_gradients(list(pairs)))
        training = TrainingStep(loss, pairs, unclipped, global_step=global_step)
        training.increments = increment_global_step and global_step is not None
        _add_classic_summaries(training, wanted)

        monitor, first = _monitored(training, optimizer, earlier_summaries, parsed)
        with tf.control_dependencies(first):
            update = optimizer.apply_gradients(
                pairs, global_step if increment_global_step else None, name="train"
            )
        if update_ops is None:
            update_ops = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        return _train_tensor(loss, update, update_ops, monitor)


def create_train_op(
    total_loss: tf.Tensor,
    optimizer: tf.train.Optimizer,
    global_step: Any = _GRAPH_STEP,
    update_ops: Iterable[tf.Operation] | None = None,
    variables_to_train: Sequence[tf.Variable] | None = None,
    clip_gradient_norm: float | Callable[[Pairs], Pairs] | None = 0,
    summarize_gradients: bool = False,
    gate_gradients: int = tf.train.Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    gradient_multipliers: dict[Any, Any] | bool | None = None,
    check_numerics: bool = True,
    *,
    transform_grads_fn: Callable[[Pairs], Pairs] | None = None,
    **options: "Unpack[Keywords]",
) -> tf.Tensor:
    """Build a train op as `slim.learning.create_train_op` did, and summarize every layer.

    It also takes the arguments of `tf.contrib.training.create_train_op`, by name or by position.

    Args:
        total_loss: What to minimize.
        optimizer: A `tf.train.Optimizer`.
        global_step: The variable that counts updates, or None for none. By default the graph's,
            which is made if need be.
        update_ops: What else runs on each step. By default, the `UPDATE_OPS` collection.
        variables_to_train: By default, all trainable variables.
        clip_gradient_norm: If positive, a limit on the norm of each gradient by itself.
        summarize_gradients: Add the classic summaries of each gradient, under `summarize_grads`.
        gate_gradients: Passed on to `compute_gradients`, as are the next two.
        aggregation_method: See above.
        colocate_gradients_with_ops: See above.
        gradient_multipliers: Factors, by variable or by `variable.op.name`.
        check_numerics: Raise `InvalidArgumentError` on a non-finite loss, before the update.
        transform_grads_fn: From the (gradient, variable) pairs to those that are applied.
        **options: layerboard's, as for `optimize_loss`.

    Returns:
        The loss before the update, as a tensor that also makes the update.

    Example:
        >>> train_op = create_train_op(loss, tf.train.AdamOptimizer(), logdir="logs/run")
    """
    parsed = parse_options(options)
    loss = checked_loss(total_loss, "create_train_op")
    # The two functions differ in their sixth and their eleventh argument.
    if callable(clip_gradient_norm):
        if transform_grads_fn:
            raise TypeError("transform_grads_fn is given twice: by name, and as the sixth argument")
        transform_grads_fn, clip_gradient_norm = clip_gradient_norm, None
    if isinstance(gradient_multipliers, bool):
        check_numerics, gradient_multipliers = gradient_multipliers, None
    with loss.graph.as_default():
        if isinstance(global_step, int) and global_step == _GRAPH_STEP:
            global_step = tf.train.get_or_create_global_step()
        update_ops = _checked_update_ops(update_ops)
        pairs = optimizer.compute_gradients(
            loss,
            _checked_variables(variables_to_train),
            gate_gradients=gate_gradients,
            aggregation_method=aggregation_method,
            colocate_gradients_with_ops=colocate_gradients_with_ops,
        )
        if gradient_multipliers:
            _check_multipliers(gradient_multipliers, pairs)
            with tf.name_scope("multiply_grads"):
                pairs = gradients.multiplied(pairs, gradient_multipliers, lambda each: each.op.name)
        unclipped = pairs
        if clip_gradient_norm is not None and clip_gradient_norm > 0:
            with tf.name_scope("clip_grads"):
                pairs = gradients.clipped_each(pairs, clip_gradient_norm)
        if transform_grads_fn:
            pairs = list(transform_grads_fn(list(pairs)))
        earlier_summaries = len(tf.get_collection(tf.GraphKeys.SUMMARIES))
        if summarize_gradients:
            with tf.name_scope("summarize_grads"):
                _summarize_each(pairs, "{.op.name}_gradient", "{.op.name}_gradient_norm")

        training = TrainingStep(loss, pairs, unclipped, global_step=global_step)
        training.increments, training.halts_on_nan = global_step is not None, check_numerics
        monitor, first = _monitored(training, optimizer, earlier_summaries, parsed)
        with tf.name_scope("train_op") as scope, tf.control_dependencies(first):
            if check_numerics:
                loss = tf.check_numerics(loss, "LossTensor is inf or nan")
                first = [loss.op]
        with tf.control_dependencies(first):
            update = optimizer.apply_gradients(pairs, global_step=global_step)
        with tf.name_scope(scope):
            train_op = _train_tensor(loss, update, update_ops, monitor)
        tf.add_to_collection(tf.GraphKeys.TRAIN_OP, train_op)
        return train_op


def _monitored(
    training: TrainingStep, optimizer: tf.train.Optimizer, earlier_summaries: int, options: Options
) -> tuple[Monitor, list[tf.Operation]]:
    """The monitor of a step, and the ops that its update must wait for."""
    classic = tf.get_collection(tf.GraphKeys.SUMMARIES)[earlier_summaries:]
    graph, whole = training.loss.graph, training.of_all_replicas()

    def build() -> tuple[Monitor, list[tf.Operation]]:
        monitor = (ScheduledMonitor if options.logdir else OnDemandMonitor)(graph, options)
        with our_scope(graph):
            _read_optimizer(optimizer, whole, monitor.notices)
        return monitor, monitor.before(whole, classic)

    return replicas.once(build)


def _read_optimizer(optimizer: Any, training: TrainingStep, notices: Notices) -> None:
    """Fill in the learning rate and the loss scale."""
    with notices.guard("read the learning rate", internals.DRIFT):
        if (rate := internals.learning_rate(optimizer)) is not None:
            training.learning_rate = tf.convert_to_tensor(rate, dtype_hint=tf.float64)
    if isinstance(optimizer, tf.mixed_precision.MixedPrecisionLossScaleOptimizer):
        training.skips_overflow = True  # so that an unknown scale's overflows are not faults
        with notices.guard("read the loss scale", internals.DRIFT):
            scale = internals.loss_scale(optimizer)
            training.loss_scale = scale()
            training.skips_overflow = isinstance(scale, tf.mixed_precision.DynamicLossScale)


def _train_tensor(
    loss: tf.Tensor, update: tf.Operation, update_ops: Iterable[tf.Operation], monitor: Monitor
) -> tf.Tensor:
    last, watcher = replicas.once(lambda: (monitor.after([update]), Watcher(monitor)))
    # The original makes the loss itself wait for the update ops, so that its summary runs them.
    with tf.control_dependencies([update, *update_ops, *last]):
        train_op = tf.identity(loss, name="control_dependency")
    register(train_op, watcher)
    return train_op


def _checked_summaries(summaries: Sequence[str] | None) -> Sequence[str]:
    for each in summaries or ():
        if each not in _SUMMARIES:
            raise ValueError(f"summaries cannot hold {each!r}: choose from {', '.join(_SUMMARIES)}")
    return _DEFAULT_SUMMARIES if summaries is None else summaries


def _rate_tensor(rate: object) -> Any:
    if rate is None or (isinstance(rate, tf.Tensor) and rate.shape.rank == 0):
        return rate
    if not isinstance(rate, float) or rate < 0:
        raise ValueError(
            f"learning_rate must be a float of 0 or more, a scalar tensor or None, not {rate!r}"
        )
    initializer = tf.constant_initializer(rate)
    return tf.get_variable("learning_rate", [], initializer=initializer, trainable=False)


def _made_optimizer(given: Any, rate: Any) -> tf.train.Optimizer:
    if isinstance(given, str) or (
        isinstance(given, type) and issubclass(given, tf.train.Optimizer)
    ):
        if rate is None:
            raise ValueError(f"optimizer={given!r} needs a learning_rate, and it is None")
        if isinstance(given, str) and given not in _OPTIMIZERS:
            raise ValueError(f"optimizer cannot be {given!r}: choose from {', '.join(_OPTIMIZERS)}")
        return _OPTIMIZERS.get(given, given)(learning_rate=rate)
    made = given
    if callable(given) and not isinstance(given, tf.train.Optimizer):
        made = given() if rate is None else given(rate)
    if not isinstance(made, tf.train.Optimizer):
        raise ValueError(
            "optimizer must be a tf.compat.v1.train.Optimizer, its class, its name or a function "
            f"that returns one, and {made!r} is not. Keras's optimizers do not work here."
        )
    return made


def _add_classic_summaries(training: TrainingStep, wanted: Sequence[str]) -> None:
    if "loss" in wanted:
        tf.summary.scalar("loss", training.loss)
    norms = {"gradient_norm": training.unclipped or []}
    if training.pairs is not training.unclipped:
        norms["clipped_gradient_norm"] = training.pairs
    if "global_gradient_norm" in wanted or "gradient_norm" in wanted:
        for name, pairs in norms.items():
            if any(gradient is not None for gradient, _ in pairs):
                norm = gradients.global_norm(gradient for gradient, _ in pairs)
                tf.summary.scalar(f"global_norm/{name}", norm)
    _summarize_each(
        training.pairs,
        "gradients/{.name}" if "gradients" in wanted else None,
        "gradient_norm/{.name}" if "gradient_norm" in wanted else None,
    )


def _summarize_each(pairs: Pairs, histogram: str | None, norm: str | None) -> None:
    """`histogram` and `norm` make a tag from a variable."""
    for gradient, variable in pairs:
        if gradient is not None and histogram:
            gradients.summarize_values(histogram.format(variable).replace(":", "_"), gradient)
        if gradient is not None and norm:
            tag = norm.format(variable).replace(":", "_")
            tf.summary.scalar(tag, gradients.global_norm([gradient]))


def _checked_update_ops(given: Iterable[tf.Operation] | None) -> list[tf.Operation]:
    collected: list[tf.Operation] = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    update_ops = collected if given is None else list(given)
    if left_out := {each.name for each in collected} - {each.name for each in update_ops}:
        tf.logging.warning("update_ops leaves out these of UPDATE_OPS: %s", sorted(left_out))
    return update_ops


def _checked_variables(given: Sequence[tf.Variable] | None) -> list[tf.Variable]:
    trainable = tf.trainable_variables()
    variables = list(trainable if given is None else given)
    for variable in variables:
        if not variable.trainable and not any(variable is each for each in trainable):
            raise AssertionError(
                f"variables_to_train holds {variable.name}, which is not trainable"
            )
    if not variables:
        raise AssertionError("there are no variables to train")
    return variables


def _check_multipliers(multipliers: object, pairs: Pairs) -> None:
    if not isinstance(multipliers, dict):
        raise ValueError(f"gradient_multipliers must be a dict, not {multipliers!r}")
    for gradient, variable in pairs:
        if gradient is None and (variable in multipliers or variable.op.name in multipliers):
            raise ValueError(
                f"gradient_multipliers names {variable.op.name}, on which the loss does not depend"
            )
