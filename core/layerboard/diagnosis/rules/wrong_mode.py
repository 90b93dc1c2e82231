"""Finds a model that is trained in eval mode, or evaluated in train mode.

Example: validation calls `model.eval()`, and nothing calls `model.train()` again. The finding is:

    wrong-mode in dropout at step 200: The model is trained in eval mode, in which this layer
    does not do its job. It was in train mode at step 32.
"""

import numpy as np

from layerboard.diagnosis.rule import Check, Explanation, Rule, Symptom
from layerboard.diagnosis.snapshot import Past, Snapshot, State
from layerboard.model.layers import ROOT

# Passes without gradients that come more often than this are part of training.
FEWEST_STEPS_APART = 5


class Modes(State):
    last_step_in_train_mode: int | None = None
    last_step = 0
    was_evaluated_in_train_mode = was_evaluated_otherwise = False

    def add(self, now: Snapshot) -> None:
        facts, steps = now.facts, now.step - self.last_step
        self.last_step = now.step
        if facts.layers_in_train_mode:
            self.last_step_in_train_mode = now.step
        count = facts.evaluations_in_train_mode
        self.was_evaluated_in_train_mode |= count > 0
        # The last may come right after the last sample.
        is_frequent = FEWEST_STEPS_APART * (count - facts.final) > steps
        self.was_evaluated_otherwise |= is_frequent or facts.evaluations_in_eval_mode > 0


def trained_in_eval_mode(now: Snapshot, past: Past) -> Symptom | None:
    """Every such layer is in eval mode, and not because the user has set just those.

    Layers in a frozen part do not count. Nor do norms that were in eval mode from the start with
    statistics from elsewhere, which is a usual way to fine-tune.
    """
    facts, last_step = now.facts, past.state(Modes).last_step_in_train_mode
    if not facts.layers_in_eval_mode or facts.layers_in_train_mode or facts.model_in_train_mode:
        return None
    if facts.has_other_optimizers and last_step is None:  # many GANs are written so on purpose
        return None
    for name in facts.layers_in_eval_mode:
        if (at := now.network.position.get(name)) is None or not _is_in_trained_part(now, at):
            continue
        is_norm = now.network.layers[at].kind == "normalization"
        if is_norm and last_step is None and not _has_initial_statistics(now, name):
            continue
        since = "" if last_step is None else f" It was in train mode at step {last_step:,}."
        words = Explanation(
            f"The model is trained in eval mode, in which this layer does not do its job.{since}",
            "Pass training=True to the model in your train_step."
            if facts.model_in_train_mode is None
            else "Call model.train() before training, and again after each validation.",
            {"mode": "eval", "last_step_in_train_mode": last_step, "expected": "train"},
        )
        return Symptom.of(np.array([at]), words, samples=2)
    return None


def evaluated_in_train_mode(now: Snapshot, past: Past) -> Symptom | None:
    """Passes without gradients come now and then, always in train mode.

    Those in every step, as for pseudo-labels, are part of training. So are a GAN's.
    """
    facts, modes = past.latest.facts, past.final_state(Modes, now)
    if not modes.was_evaluated_in_train_mode or modes.was_evaluated_otherwise:
        return None
    if facts.has_other_optimizers:
        return None
    layers, evidence = facts.layers_in_train_mode, {"mode": "train", "expected": "eval"}
    if now.facts.has_stuck_dropout:
        words = Explanation(
            "The model applies dropout even in eval mode, so its results are noisy.",
            "Pass training=self.training to F.dropout, or make an nn.Dropout in __init__.",
            evidence,
        )
        return Symptom.of(now.network.whole_model, words)
    words = Explanation(
        "The model is evaluated in train mode, in which dropout gives noisy results, and a batch "
        "norm learns from the held-out data.",
        "Call model.eval() before validating or predicting, and model.train() afterwards.",
        evidence,
    )
    return Symptom.of(now.network.at(layers[0] if layers else ROOT), words)


def _is_in_trained_part(now: Snapshot, layer: int) -> bool:
    """Whether it, or a layer that feeds it, is trained."""
    parameters = now.network.parameters
    in_line = now.network.in_line_with(layer)[parameters.layer] & (parameters.layer <= layer)
    return bool((parameters.trainable & ~parameters.named(now.facts.unoptimized) & in_line).any())


def _has_initial_statistics(now: Snapshot, layer: str) -> bool:
    keys, rows = now.table.index.keys, now.table.index.rows_of["buffers"]
    spreads = [now.table.rows["std"][row] for row in rows if keys[row].layer == layer]
    return bool(spreads) and not any(spreads)


CHECKS = [
    Check(trained_in_eval_mode, priority=8, causes=["overfitting"], is_setup=True),
    # It does not affect training, so it is no cause of anything there.
    Check(evaluated_in_train_mode, priority=170, runs_at_end=True),
]
RULE = Rule("wrong-mode", CHECKS, measure="activations", section="loop", state=Modes)
