"""What the Training panel shows: the curves and facts of the loss, the optimizer and the loop."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from layerboard.model.losses import is_validation_loss, loss_tag
from layerboard.model.setup import LossTerm, Summary
from layerboard.model.tables import Table
from layerboard.reading.series import Scalars
from layerboard.viewer.loss import Loss

SECTIONS = (
    "loss",
    "learning_rate",
    "gradient_norm",
    "weight_norm",
    "data",
    "loss_function",
    "loop",
)
_MOST_CURVES, _MOST_GROUPS = 5, 6
_EXPECTED = {"log": "log-probabilities"}
Rows = list[tuple[str, str]]


def wanted(tags: Collection[str]) -> list[str]:
    loss = loss_tag(tags)
    return [tag for tag in tags if tag == loss or _section_of(tag)]


def split(scalars: Mapping[str, Scalars]) -> tuple[Loss | None, list[Loss]]:
    """The training loss, and the other curves."""
    curves = {tag: Loss(tag, each.steps, each.values) for tag, each in scalars.items()}
    return curves.pop(loss_tag(scalars) or "", None), list(curves.values())


def curves_by_section(
    loss: Loss | None, others: Sequence[Loss], tables: Sequence[Table]
) -> dict[str, list[Loss]]:
    sections: dict[str, list[Loss]] = {"loss": [loss]} if loss else {}
    for curve in others:
        if section := _section_of(curve.tag):
            sections.setdefault(section, []).append(curve)
    # Where the groups have rates of their own, the plain tag only repeats the first.
    rates = sections.get("learning_rate", [])
    rates[:] = [each for each in rates if each.tag != "layerboard/learning_rate"] or rates
    sections = {name: curves[:_MOST_CURVES] for name, curves in sections.items()}
    if loss and (guess := _constant_guess(tables)):
        sections["loss"].append(guess)
    return sections


def facts_of(table: Table) -> dict[str, Any]:
    """Rows of a term and its description, by section."""
    terms = [row for term in table.facts.losses for row in _loss_function(term)]
    return {"step": table.step, "loss_function": terms, "loop": _loop(table)}


def _section_of(tag: str) -> str | None:
    if is_validation_loss(tag):
        return "loss"
    ours, name, *_ = *tag.split("/"), ""
    return name if ours == "layerboard" and name in SECTIONS and name != "loss" else None


def _constant_guess(tables: Sequence[Table]) -> Loss | None:
    """What a model that ignores its inputs would reach, where the loss is one plain term."""
    terms = {table.step: table.facts.losses[0] for table in tables if len(table.facts.losses) == 1}
    guesses = {step: e.constant_guess for step, e in terms.items() if not e.is_partial}
    known = {step: guess for step, guess in guesses.items() if guess}
    steps, values = np.array(list(known)), np.array(list(known.values()))
    return Loss("constant guess", steps, values) if known else None


def _loss_function(term: LossTerm) -> Rows:
    expects = f", which expects {_EXPECTED.get(term.expects, term.expects)}" * bool(term.expects)
    activation = None if term.activation == "linear" else term.activation
    source = " through ".join(filter(None, (term.layer, activation)))
    rows = [
        ("function", term.name + expects),
        ("fed by", source),
        ("predictions", _described(term.predictions)),
        ("targets", _described(term.targets)),
    ]
    return [row for row in rows if row[1]]


def _described(values: Summary) -> str:
    sums = "; each row sums to 1" * values.sums_to_one
    return f"shape {tuple(values.shape)}, from {values.low:.3g} to {values.high:.3g}{sums}"


def _loop(table: Table) -> Rows:
    facts, rows = table.facts, []
    for group in facts.groups[:_MOST_GROUPS]:
        rate = "" if group.learning_rate is None else f", rate {group.learning_rate:.3g}"
        decay = f", weight decay {group.weight_decay:.3g}" * bool(group.weight_decay)
        rows.append(("optimizer", group.optimizer + rate + decay))
    if facts.stale_gradients is not None:
        rows.append(("old gradients", "still there" if facts.stale_gradients else "cleared"))
    if facts.model_in_train_mode is not None:
        rows.append(("mode", "train" if facts.model_in_train_mode else "eval"))
    scale = facts.loss_scale
    rows += [
        ("in eval mode", _listed(facts.layers_in_eval_mode)),
        ("evaluated", "in train mode" * bool(facts.evaluations_in_train_mode)),
        ("loss scale", f"{scale:g}{', step skipped' * facts.skipped}" if scale else ""),
        ("no gradient", _listed(facts.disconnected)),
        ("in no optimizer", _listed(facts.unoptimized)),
        ("unregistered", _listed([str(tuple(shape)) for shape in facts.unregistered])),
    ]
    return [row for row in rows if row[1]]


def _listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
