"""Runs the rules over a run's samples, live or from its files.

A rule says what one sample shows. The engine waits until that symptom has lasted, lists it under
its cause if it has one, and notes when it has gone. It reads nothing but tables, so the findings
from a run's files are the same as those during training.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from layerboard.diagnosis.finding import Finding
from layerboard.diagnosis.ignoring import is_ignored_in
from layerboard.diagnosis.network import Network
from layerboard.diagnosis.rule import Check, Group, Rule, Symptom
from layerboard.diagnosis.rules import BY_NAME, non_finite
from layerboard.diagnosis.snapshot import Past, Snapshot, rearranged
from layerboard.diagnosis.spikes import Spikes
from layerboard.model.arrays import Array
from layerboard.model.tables import Model, Table
from layerboard.notices import warn

SAMPLES_TO_CLEAR = 2
# A rule's last finding takes in whatever else it finds and never clears, so a run's are bounded.
MOST_PER_RULE = 5
_MOST_NAMED = 3
# The samples of a burst are too close together to show that a symptom lasts.
_STEPS_APART = 20

OnError = Callable[[str, Exception], None]
_T = TypeVar("_T")


@dataclass
class _Streak:
    """A check's latest symptom and, by layer, for how many samples and since when it has shown."""

    check: Check
    symptom: Symptom
    samples: Array
    since: Array
    # The step of the latest sample that has added to `samples`.
    counted_at: int
    # The latest weight-damaging symptom that came just before it, and the next sample's step.
    trigger: "tuple[_Streak, int] | None" = None

    @property
    def onset(self) -> int:
        return int(self.since[self.symptom.layers].min())


@dataclass(eq=False)
class _Record:
    """A finding, and what is needed to tell when it clears. `check` is None for `non-finite`."""

    finding: Finding
    check: Check | None
    onset: int
    # How many samples in a row have been free of the symptom, and the step of the first.
    clean_samples: int = 0
    clean_since: int = 0
    # An event that had passed without harm when it was reported, and so has nothing to clear.
    is_harmless: bool = False

    @property
    def is_open(self) -> bool:
        return self.finding.cleared_step is None and not self.is_harmless


class Diagnosis:
    """The findings of one run, which is given to it sample by sample.

    A rule that raises is switched off. It keeps its findings so far, and the others go on.

    Args:
        ignore: Rules, or "rule:layer-glob", to leave out besides what the run itself ignores.
        on_error: Called once for each rule that raises, with its name and the exception, at the end
            of `observe`. What it raises propagates. The default gives a `LayerboardWarning`.
        rules: The rules to run. `non-finite` always does.
    """

    def __init__(
        self,
        ignore: Collection[str] = (),
        *,
        on_error: OnError | None = None,
        rules: Collection[Rule] = BY_NAME.values(),
    ) -> None:
        self._ignore, self._on_error = ignore, on_error or _warn_of_failure
        self._states = [(rule, rule.state) for rule in rules if rule.state]
        checks = (check for rule in rules for check in rule.checks)
        self._checks = sorted(checks, key=lambda check: check.priority)
        self._model, self._network = Model(), Network(())
        self._past: Past | None = None
        self._nan_origin = non_finite.OriginSearch()
        self._streaks: dict[Check, _Streak] = {}
        self._records: list[_Record] = []
        self._unjudged_signals: dict[str, Array] = {}
        self._failed: set[Rule] = set()
        self._unreported_errors: list[tuple[str, Exception]] = []

    @property
    def findings(self) -> list[Finding]:
        """The likeliest cause first: the set-up, damage to weights, a NaN, the rest, and `info`."""

        def rank(record: _Record) -> tuple[bool, int, int]:
            check, is_info = record.check, record.finding.severity == "info"
            if check and check.is_setup:
                return is_info, -1, check.priority
            return is_info, 1 if check is None else 0 if check.damages_weights else 2, record.onset

        return self._shown(sorted(self._records, key=rank))

    @property
    def spikes(self) -> dict[int, int]:
        """The first and last step of each spike in the loss."""
        return dict(self._past.state(Spikes).spans) if self._past else {}

    def wants_follow_up(self, step: int) -> bool:
        """Whether this step's sample showed something new that only needs to be seen again."""
        is_judged = self._past is not None and self._past.latest.step == step
        return is_judged and any(self._is_suspected(each) for each in self._showing())

    def observe(self, model: Model, table: Table) -> list[Finding]:
        """Judge one more sample, and return the findings that are new."""
        self._set_model(table.model or model)
        known = set(self._records)
        signals, self._unjudged_signals = self._unjudged_signals, {}
        for name, values in table.signals.items():
            signals[name] = np.concatenate([signals[name], values]) if name in signals else values
        with np.errstate(all="ignore"):
            # A NaN hides every other symptom, and a skipped step or the final weights show none.
            if self._attempt(non_finite.RULE, non_finite.is_non_finite, table):
                self._report_non_finite(table)
            else:
                self._attempt(non_finite.RULE, self._nan_origin.add_finite, table)
                if table.facts.skipped or table.facts.final:
                    self._unjudged_signals = signals
                    if table.facts.final:
                        self._judge_end(Snapshot(self._network, table, signals))
                else:
                    self._judge(Snapshot(self._network, table, signals))
        while self._unreported_errors:
            self._on_error(*self._unreported_errors.pop(0))
        return self._shown([each for each in self._records if each not in known])

    def _attempt(self, rule: Rule, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """Call a function that runs a rule's code. If it raises, switch the rule off."""
        try:
            return function(*arguments)
        except Exception as error:
            if rule not in self._failed:
                self._failed.add(rule)
                self._unreported_errors.append((rule.name, error))
            self._checks = [each for each in self._checks if each.rule is not rule]
            self._states = [each for each in self._states if each[0] is not rule]
            return None

    def _set_model(self, model: Model) -> None:
        """If the layers have changed, rearrange all that is kept by layer, parameter or output."""
        if model is not self._model and model.layers != self._model.layers:
            old, new = self._network, Network(model.layers)
            if self._past:
                for rule, state in self._states:
                    self._attempt(rule, self._past.state(state).move_to, old, new)
                self._past.move_to(old, new)
            for streak in self._streaks.values():
                streak.samples = rearranged(streak.samples, old.names, new.names)
                streak.since = rearranged(streak.since, old.names, new.names)
                if old.names != new.names:
                    streak.symptom = streak.symptom._replace(layers=streak.symptom.layers[:0])
                    streak.trigger = None
            self._network = new
        self._model = model

    def _report_non_finite(self, table: Table) -> None:
        """Report where a NaN begins and what led to it, unless an earlier one is still open."""
        for record in self._records:
            if record.check is None and record.is_open:
                record.clean_samples = 0
                return
        found = self._attempt(non_finite.RULE, self._nan_origin.finding, table, self._network)
        now, phase = Snapshot(self._network, table), found.evidence["phase"] if found else None
        if self._past is None and phase not in (None, "data"):
            first = [
                e
                for e in self._checks
                if e.is_setup or (e.explains_overflow and phase == "forward")
            ]
            self._run(first, now, Past(now))
        # A cause that has not lasted yet will not be seen again: report it now.
        causes = [
            each
            for each in self._showing()
            if each.check.damages_weights
            or (each.check.is_setup and Group.DIVERGENCE in each.check.causes and phase != "data")
        ]
        self._report(causes, self._past.latest.step if self._past else table.step, at_once=True)
        if found:
            self._records.append(_Record(found, None, found.step))

    def _judge(self, now: Snapshot) -> None:
        past = self._past = self._past or Past(now)
        past.add(now)
        for rule, state in self._states:
            self._attempt(rule, lambda kind: past.state(kind).add(now), state)
        self._run(self._checks, now, past)
        for record in self._records:
            rule = record.check.rule if record.check else non_finite.RULE
            if record.is_open and rule not in self._failed and rule.severity != "info":
                self._attempt(rule, self._clear_if_gone, record, now.step)
        self._report(self._showing(), now.step)

    def _judge_end(self, now: Snapshot) -> None:
        """The streaks are left as they are, since training may go on."""
        if any(record.check is None and record.is_open for record in self._records):
            return
        streaks, past = self._streaks, self._past or Past(now)
        checks = [each for each in self._checks if each.runs_at_end]
        mistakes = [e for e in self._showing() if e.check.is_setup and e.check not in checks]
        self._run(checks, now, past)
        for streak in self._showing():
            if np.all(streak.symptom.proven):
                self._attempt(streak.check.rule, self._report_one, streak, mistakes, now.step, True)
            elif streak.check.is_setup:
                mistakes.append(streak)
        self._streaks = streaks

    def _run(self, checks: Sequence[Check], now: Snapshot, past: Past) -> None:
        streaks = [self._attempt(each.rule, self._next_streak, each, now, past) for each in checks]
        self._streaks = {each.check: each for each in streaks if each}

    def _next_streak(self, check: Check, now: Snapshot, past: Past) -> _Streak | None:
        """Run a check, and continue its previous streak in the layers where it still shows."""
        if (symptom := check.judge(now, past)) is None:
            return None
        size, layers = len(self._network.names), symptom.layers
        samples, since = np.zeros(size, int), np.full(size, now.step)
        if symptom.began is not None:
            since[:] = symptom.began
        samples[layers] = 1
        trigger, counted_at = None, now.step
        if len(layers) and (before := self._streaks.get(check)):
            is_apart = check.follows_up and now.step - before.counted_at >= _STEPS_APART
            counts = is_apart or not now.facts.follow_up
            counted_at = now.step if counts else before.counted_at
            going_on = layers[before.samples[layers] > 0]
            samples[going_on] = before.samples[going_on] + counts
            if symptom.began is None:
                since[going_on] = before.since[going_on]
            trigger = before.trigger if len(going_on) else None
        damaging = [] if check.damages_weights else self._showing(only_damaging=True)
        if causes := [each for each in damaging if self._explains(each.check, check)]:
            cause = causes[0]
            # What began after an event was seen to have passed is not its doing.
            is_over = cause.symptom.passed is not None
            trigger = (trigger or (cause, cause.counted_at)) if is_over else (cause, now.step)
        return _Streak(check, symptom, samples, since, counted_at, trigger)

    def _showing(self, only_damaging: bool = False) -> list[_Streak]:
        """The streaks whose symptom is in some layer, in order of priority."""
        streaks = [each for each in self._streaks.values() if len(each.symptom.layers)]
        streaks = [e for e in streaks if not e.check.damages_weights or self._heeded(e).any()]
        return [each for each in streaks if each.check.damages_weights or not only_damaging]

    def _report(self, showing: list[_Streak], step: int, at_once: bool = False) -> None:
        """Make a finding of each symptom that has lasted, and that nothing else explains."""

        def order(streak: _Streak) -> float:
            check = streak.check
            return -np.inf if check.is_setup else np.inf if check.blame_last else streak.onset

        showing.sort(key=order)
        for at, streak in enumerate(showing):
            self._attempt(streak.check.rule, self._report_one, streak, showing[:at], step, at_once)

    def _report_one(self, streak: _Streak, before: list[_Streak], step: int, at_once: bool) -> None:
        check, symptom, layers = streak.check, streak.symptom, streak.symptom.layers
        if record := self._record_of_event(streak):
            if not record.is_harmless:
                record.finding = _with_outcome(record.finding, symptom)
            return
        lasted = streak.samples[layers] >= symptom.samples
        lasted &= (step - streak.since[layers] >= symptom.steps) & symptom.proven
        if not (left := self._fold(streak, (lasted | at_once) & self._heeded(streak))).any():
            return
        # A cause that has yet to be confirmed holds back its consequences too.
        for cause in before:
            if not self._explains(cause.check, check):
                continue
            awaits_harm = cause.check.is_setup or cause.symptom.began is not None
            if awaits_harm and left.any():  # this is the harm that confirms it
                self._attempt(cause.check.rule, self._report_one, cause, [], step, True)
                left = self._fold(streak, left)
            else:
                left &= ~self._reach(cause.check, cause.symptom.layers[0])[layers]
        if left.any() and (trigger := self._trigger_of(streak, layers[left])):
            self._attempt(trigger.check.rule, self._open_trigger, trigger, step)
            left = self._fold(streak, left)
        while left.any():
            root = int(left.argmax())
            is_last = self._count(check.rule.name) + 1 >= MOST_PER_RULE
            with_it = left & (is_last | self._reach(check, layers[root])[layers])
            self._open(streak, root, layers[with_it], step)
            left &= ~with_it

    def _is_suspected(self, streak: _Streak) -> bool:
        check, layers = streak.check, streak.symptom.layers
        if not check.follows_up or self._is_ignored(check.rule.name):
            return False
        new = (streak.samples[layers] < streak.symptom.samples) & self._heeded(streak)
        for record in self._records:
            cause, layer = record.check, self._network.position.get(record.finding.layer)
            if cause and record.is_open and (cause is check or self._explains(cause, check)):
                new &= ~self._reach(cause, layer)[layers]
        return bool(new.any())

    def _trigger_of(self, streak: _Streak, layers: Array) -> _Streak | None:
        """A weight-damaging symptom too brief to be reported, if `streak` began right after it."""
        if streak.trigger is None:
            return None
        trigger, step_after = streak.trigger
        has_room = self._count(trigger.check.rule.name) < MOST_PER_RULE
        # An event shows in the same step as its damage, and a sample's update in the next.
        earliest = trigger.onset + (trigger.symptom.began is None)
        began_with_it = earliest <= streak.since[layers].min() <= step_after
        return trigger if began_with_it and has_room else None

    def _open_trigger(self, trigger: _Streak, step: int) -> None:
        """An event that seemed to have passed without harm is reported anew, as a warning."""
        if (passed := self._record_of_event(trigger)) is None:
            self._open(trigger, 0, trigger.symptom.layers, step)
        else:
            self._records.remove(passed)
            severity = trigger.check.rule.severity
            finding = replace(passed.finding, severity=severity, step=step)
            self._records.append(_Record(finding, passed.check, passed.onset))

    def _record_of_event(self, streak: _Streak) -> _Record | None:
        event = streak.check, streak.symptom.began
        return next((each for each in self._records if (each.check, each.onset) == event), None)

    def _fold(self, streak: _Streak, chosen: Array) -> Array:
        """List the chosen layers under the open findings that explain them, and return the rest."""
        check, name, layers = streak.check, streak.check.rule.name, streak.symptom.layers
        for record in self._records:
            cause, finding = record.check, record.finding
            if not (cause and record.is_open and chosen.any()):
                continue
            if cause is check or self._explains(cause, check):
                reached = self._reach(cause, self._network.position.get(finding.layer))[layers]
                known = finding.evidence.get("consequences", [])
                is_new = name not in (finding.rule, *known)
                if is_new and not cause.blame_last and (chosen & reached).any():
                    evidence = finding.evidence | {"consequences": [*known, name]}
                    record.finding = replace(finding, evidence=evidence)
                chosen = chosen & ~reached
        return chosen & (self._count(name) < MOST_PER_RULE)

    def _open(self, streak: _Streak, root: int, layers: Array, step: int) -> None:
        """Make one finding for `layers`, in the words for entry `root` of the symptom's layers."""
        if (rule := streak.check.rule) in self._failed:
            return
        message, advice, evidence = streak.symptom.explain(root)
        name, *others = dict.fromkeys(self._network.names[each] for each in layers)
        evidence["since_step"] = onset = int(streak.since[layers[0]])
        if others:
            evidence |= {"also_in": others[:_MOST_NAMED], "layers_affected": 1 + len(others)}
            more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
            message += f" It also shows in {', '.join(others[:_MOST_NAMED])}{more}."
        finding = Finding(rule.name, rule.severity, name, step, evidence, advice, None, message)
        finding = replace(finding, label=self._network.label(name), since_step=onset)
        if is_harmless := streak.symptom.passed is not None:
            finding = replace(finding, severity="info")
        self._records.append(_Record(finding, streak.check, onset, is_harmless=is_harmless))

    def _clear_if_gone(self, record: _Record, step: int) -> None:
        """Count a finite sample for or against an open finding, and clear it after enough."""
        finding = record.finding
        shows = record.check and self._still_shows(record.check, finding.layer)
        record.clean_since = record.clean_since if record.clean_samples else step
        record.clean_samples = 0 if shows else record.clean_samples + 1
        if record.clean_samples >= SAMPLES_TO_CLEAR and self._count(finding.rule) < MOST_PER_RULE:
            severity = "info" if finding.severity == "warning" else finding.severity
            record.finding = replace(finding, severity=severity, cleared_step=record.clean_since)
            may_have_harmed = not (record.check and record.check.blame_last)
            if self._past and may_have_harmed and not self._is_ignored(finding.rule):
                self._past.cleared.append(finding.rule)

    def _still_shows(self, check: Check, layer_name: str) -> bool:
        """Whether the latest sample shows a finding's symptom, or the damage that it did."""
        layer, own = self._network.position.get(layer_name), self._streaks.get(check)
        if own and (
            layer in own.symptom.lingering
            or (self._reach(check, layer)[own.symptom.layers] & self._heeded(own)).any()
        ):
            return True
        effects = self._showing() if check.damages_weights else []
        return any(self._explains(check, each.check) for each in effects)

    def _explains(self, cause: Check, effect: Check) -> bool:
        # Ignoring a rule also silences its consequences, except for damage to the weights: a user
        # who accepts large updates should still hear of the units that they have killed.
        checks = cause.rule.checks if cause.is_setup else [cause]
        damages_weights = any(each.damages_weights for each in checks)
        is_ignored_damage = damages_weights and self._is_ignored(cause.rule.name)
        return cause.explains(effect) and not is_ignored_damage and cause.rule not in self._failed

    def _reach(self, check: Check, layer: int | None) -> Array:
        """Which layers a symptom in `layer` can affect."""
        if check.is_local and layer is not None:
            return self._network.in_line_with(int(layer))
        return np.ones(len(self._network.names), bool)

    def _count(self, rule: str) -> int:
        return sum(record.finding.rule == rule for record in self._records)

    def _shown(self, records: Sequence[_Record]) -> list[Finding]:
        entries = (*self._ignore, *self._model.ignore)
        found = (each.finding for each in records if not self._is_ignored(each.finding.rule))
        return [each for each in found if not is_ignored_in(each.layer, each.rule, entries)]

    def _heeded(self, streak: _Streak) -> Array:
        """Which of a symptom's layers no "rule:layer-glob" covers."""
        entries, rule = (*self._ignore, *self._model.ignore), streak.check.rule.name
        names = (self._network.names[each] for each in streak.symptom.layers)
        return np.array([not is_ignored_in(name, rule, entries) for name in names], bool)

    def _is_ignored(self, rule: str) -> bool:
        return rule in self._ignore or rule in self._model.ignore


def diagnose(
    model: Model,
    tables: Sequence[Table],
    ignore: Collection[str] = (),
    *,
    on_error: OnError | None = None,
) -> list[Finding]:
    """The findings of a whole run. `ignore` and `on_error` are those of `Diagnosis`."""
    diagnosis = Diagnosis(ignore, on_error=on_error)
    for table in tables:
        diagnosis.observe(model, table)
    return diagnosis.findings


def _with_outcome(finding: Finding, event: Symptom) -> Finding:
    """One that has passed still stands for as long as its consequences do."""
    if event.passed is None:
        return finding
    message, _, evidence = event.explain(0)
    finding = replace(finding, message=message, evidence=finding.evidence | evidence)
    if "consequences" in finding.evidence:
        return finding
    return replace(finding, severity="info", cleared_step=event.passed)


def _warn_of_failure(rule: str, error: Exception) -> None:
    warn(f"skipped the rule {rule}: {type(error).__name__}: {error}")
