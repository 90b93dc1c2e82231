"""Finds a NaN or an infinity, and names the tensor in which it began.

Example: one input value in the batch of step 2 is NaN. The finding is:

    non-finite in (data) at step 2: (data)/inputs has 1 NaN of 2,048 values, and they were in the
    batch before the model saw it.

A NaN makes every other statistic meaningless, so this rule has no checks. The engine asks it first,
and runs the other rules only on samples that are finite.
"""

from itertools import pairwise

import numpy as np

from layerboard.diagnosis.finding import Finding
from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Rule
from layerboard.model.kinds import KINDS, SCALED_KINDS, Phase
from layerboard.model.layers import ROOT
from layerboard.model.tables import Table

RULE = Rule("non-finite", [], measure="non-finite", severity="error")

_TRACE = "Pass trace_nan=True to check every step and pin the first one to its layer and phase."
_LIKELY = (
    "Look for a missing value in one batch, and for a sqrt, log, norm or division at 0: in the "
    "backward pass they give NaN while the loss is still finite."
)
_SPREAD = " One step spreads them to all weights, so they may have begun elsewhere."
# By the phase in which it began: the evidence's `phase`, the end of the message, and the advice.
_PHASES = {
    Phase.DATA: (
        "data",
        "they were in the batch before the model saw it",
        "Drop or fill the missing values in the data, and check any division in its preparation.",
    ),
    Phase.FORWARD: (
        "forward",
        "this is the first layer of the forward pass to give them",
        "Check this layer's input (the batch itself, if it comes first) and any log, sqrt, exp or "
        "division on the way to it.",
    ),
    Phase.BACKWARD: (
        "gradients",
        "the backward pass meets them here first",
        "Check what lies between this layer and the next, or the loss and its targets if it is the "
        "last: sqrt, log, norm and division have no finite slope at 0.",
    ),
    Phase.UPDATE: (
        "weights",
        "the optimizer's update is where they begin",
        "Check the optimizer's epsilon (1e-8 is 0 in float16), its learning rate and its state.",
    ),
    Phase.START: (
        "weights",
        "they were in the weights before this step began",
        "Check the initializer or the checkpoint, and any code that writes to the weights.",
    ),
}
# By where the adapter saw a loss that is not finite begin: the message, and the phase's advice.
_ORIGINS = {
    "data": ("The batch of that step has NaN in its inputs or targets.", Phase.DATA),
    "forward": ("No weight was NaN yet, so it began in that step's forward pass.", Phase.FORWARD),
    "gradients": (
        "The loss before it was finite, but that step's backward pass or update put NaN in the "
        "weights, of this layer and of none after it.",
        Phase.BACKWARD,
    ),
}
_BEFORE_THE_LOSS = (Phase.DATA, Phase.FORWARD)
_IN_A_BUFFER = (
    "buffers",
    "this running statistic keeps them, and spoils every output in evaluation",
    "Reset the layer's running statistics or load an earlier checkpoint. Look for an earlier batch "
    "that was empty, had a single example or overflowed: a skipped update does not protect them.",
)


def is_broken(table: Table) -> bool:
    """Whether a sample holds a NaN or an infinity that is a fault.

    Two kinds are not. An infinite activation or weight that leads to no NaN and no infinite
    gradient is a mask. And a loss scaler overflows on purpose, to find its scale; only once that
    has fallen below 1 is the scale not to blame.
    """
    rows, rows_of = table.rows, table.index.rows_of
    if not (np.count_nonzero(rows["nan"]) or np.count_nonzero(rows["inf"])):
        return False
    if any(rows["nan"][rows_of[kind]].any() for kind in ("weights", "activations", "buffers")):
        return True
    if table.facts.skipped and (table.facts.loss_scale or 1) >= 1:
        return False
    # What is masked out may have any gradient, so that of an activation counts only for the origin.
    kinds = (kind for kind in SCALED_KINDS if kind != "activation_gradients")
    return any((rows["nan"] + rows["inf"] > 0)[rows_of[kind]].any() for kind in kinds)


def is_non_finite(table: Table) -> bool:
    """Whether a sample is broken, or was taken because the loss was not finite."""
    return table.facts.non_finite_loss_step is not None or is_broken(table)


class OriginSearch:
    """Finds where a NaN began, with the help of what the finite samples before it showed."""

    def __init__(self) -> None:
        # The tags that held infinities in finite samples, or missing values that did no harm.
        self._masks: set[str] = set()
        self._last_finite_step: int | None = None

    def add_finite(self, table: Table) -> None:
        self._last_finite_step = table.step
        bad = np.flatnonzero(table.rows["inf"] + table.rows["nan"])
        if len(bad) and not (table.facts.skipped or table.facts.final):
            self._masks.update(table.index.tags[row] for row in bad)

    def finding(self, table: Table, network: Network) -> Finding:
        """The finding for a sample that `is_non_finite`."""
        loss_step, first = table.facts.non_finite_loss_step, self._first_row(table, network)
        if table.facts.non_finite_origin and loss_step is not None and loss_step < table.step:
            return _from_origin(table, network, loss_step)
        # A bad batch or an infinite activation explains a non-finite loss, even in a skipped step.
        if first is None or not (is_broken(table) or _phase_of(table, first) in _BEFORE_THE_LOSS):
            return _in_the_loss(table, table.step if loss_step is None else loss_step)
        key, row, last_finite = table.index.keys[first], table.rows[first], self._last_finite_step
        words = _IN_A_BUFFER if key.kind == "buffers" else _PHASES[_phase_of(table, first)]
        phase, origin, advice = words
        nan, inf, count = int(row["nan"]), int(row["inf"]), int(row["count"])
        seen = " and ".join(f"{n:,} {name}" for n, name in [(nan, "NaN"), (inf, "infinite")] if n)
        message = f"{key.tag} has {seen} of {count:,} values, and {origin}."
        evidence = {"phase": phase, "tensor": key.tag, "nan": nan, "inf": inf, "count": count}
        evidence |= {"expected": 0, "last_finite_step": last_finite}

        step = table.step
        unseen = last_finite is not None and step - last_finite > 1 and not table.facts.traced
        if loss_step is not None and loss_step < step:
            step = evidence["non_finite_loss_step"] = loss_step
            message = f"The loss was not finite at step {step}. At step {table.step}, {message}"
            if key.kind == "weights":
                message += _SPREAD
            advice = f"{_LIKELY if key.kind == 'weights' else advice} {_TRACE}"
        elif unseen and key.kind == "weights":
            message += f" All was finite at step {last_finite}, so it may have begun elsewhere."
            advice = f"{_LIKELY} {_TRACE}"
        label = network.label(key.layer)
        return Finding(
            RULE.name, RULE.severity, key.layer, step, evidence, advice, None, message, label
        )

    def _first_row(self, table: Table, network: Network) -> int | None:
        """The first row with a NaN, or an infinity that is no mask, in the order of a step.

        A step begins with the batch and the weights. It computes the activations from the first
        layer on, then the gradients from the last layer back, then the updates. Whatever comes
        later in that order has merely inherited the fault. A buffer goes with its layer's output,
        as the same pass may have written it, and the targets cannot have spoiled any output.
        """
        keys, rows = table.index.keys, table.rows
        is_bad = rows["nan"] + rows["inf"] > 0

        def place(row: int) -> tuple[float, float]:
            key, phase = keys[row], _phase_of(table, row)
            depth = network.position.get(key.layer, len(network.layers))
            if key.kind == "buffers":
                return Phase.FORWARD, depth - 0.5
            if key.kind in ("taps", "attention"):  # they come before their layer's output
                return phase, depth - 0.25
            if key.kind == "activation_gradients":  # and this before its parameters' gradients
                return phase, -depth - 0.25
            if key.kind == "data" and key.tensor.startswith("targets") and not has_bad_weights:
                return Phase.FORWARD, np.inf
            return phase, -depth if phase is Phase.BACKWARD else depth

        has_bad_weights = rows["nan"][table.index.rows_of["weights"]].any()
        in_order = sorted((row for kind in KINDS for row in table.index.rows_of[kind]), key=place)
        # An infinity that the next layer does not inherit is a mask too.
        outputs = [row for row in in_order if keys[row].kind == "activations"]
        absorbed = {row for row, after in pairwise(outputs) if not is_bad[after]}
        for row in in_order:
            kind, is_mask = keys[row].kind, keys[row].tag in self._masks or row in absorbed
            if kind in ("data", "taps", "activation_gradients") and is_mask:
                continue
            # A mask that is added to scores has only zeros besides, and a buffer may be a bound.
            is_mask |= kind in ("buffers", "taps") or (kind == "data" and rows["norm"][row] == 0)
            if rows["nan"][row] or (is_bad[row] and not is_mask):
                return int(row)
        return None


def _phase_of(table: Table, row: int) -> Phase:
    return KINDS[table.index.keys[row].kind].phase


def _from_origin(table: Table, network: Network, step: int) -> Finding:
    """By the next step's sample, the NaN has spread too far to tell more."""
    phase, layer = table.facts.non_finite_origin
    seen, advised = _ORIGINS[phase]
    message, advice = f"The loss was not finite at step {step}. {seen}", _PHASES[advised][2]
    if phase == "forward":
        advice = f"Look for an overflow, or a log, sqrt or division at 0. {_TRACE}"
    evidence = {"phase": phase, "non_finite_loss_step": step, "sampled_step": table.step}
    label = network.label(layer)
    return Finding(RULE.name, RULE.severity, layer, step, evidence, advice, None, message, label)


def _in_the_loss(table: Table, step: int) -> Finding:
    """The finding for a loss that was not finite at `step`, where no logged tensor shows why."""
    message = f"The loss was not finite. No logged tensor shows it at step {table.step}."
    advice = "Check that batch and its targets, and any log or division in the loss."
    advice = advice if table.facts.traced else f"{advice} {_TRACE}"
    evidence = {"phase": "forward", "non_finite_loss_step": step, "sampled_step": table.step}
    return Finding(RULE.name, RULE.severity, ROOT, step, evidence, advice, None, message)
