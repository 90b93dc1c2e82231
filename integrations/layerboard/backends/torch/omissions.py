"""Telling the user which activations are missing, and why."""

from functools import cache

import torch

from layerboard.backends.torch import internals
from layerboard.backends.torch.inventory import Entry, Inventory
from layerboard.backends.torch.observer import Observer
from layerboard.notices import say
from layerboard.session.sample import SampleBuilder
from layerboard.session.session import Session

_OR_SILENCE = "or leave activations out of kinds=."
_MOST_NAMED = 5


class Omissions:
    def __init__(self, inventory: Inventory, observer: Observer, session: Session) -> None:
        self._inventory, self._observer, self._session = inventory, observer, session
        self._samples_without_forward = 0
        if internals.missing:
            session.notices.warn(
                f"torch {torch.__version__} lacks {', '.join(internals.missing)}, so "
                f"{' and '.join(sorted(set(internals.missing.values())))} cannot be logged. The "
                "rest is. Upgrade layerboard, or use a release of torch that it names."
            )
        if (
            session.wants("data")
            and session.ranks.is_first
            and not internals.can_read_saved_tensors
        ):
            _say_targets_are_hidden()

    def check(self, sample: SampleBuilder) -> None:
        """Call after each sampled step."""
        session = self._session
        if not (sample.wants("activations") and session.ranks.is_first and internals.can_see_calls):
            return
        if self._inventory.has_scripted_blocks:
            session.notices.warn(
                "the layers inside a TorchScript module give no activations. Watch the model "
                f"before scripting it for export, {_OR_SILENCE}"
            )
        if not self._observer.saw_forward:
            # The first sample may have begun after its forward pass.
            self._samples_without_forward += session.options.replay
            if self._samples_without_forward > 1:
                session.notices.warn(self._why_no_forward(), key="no forward pass")
        elif names := self._never_called(sample):
            more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
            session.notices.warn(
                f"there are gradients but no activations for {', '.join(names[:_MOST_NAMED])}"
                f"{more}, since no call was seen. That happens if the model uses a layer's weights "
                "directly, calls layer.forward(x) in place of layer(x), or calls it from a "
                "compiled function. Training is not affected.",
                key="layers never called",
            )

    def _why_no_forward(self) -> str:
        if self._observer.saw_call:
            return (
                "the model was called, but no backward pass reached its outputs before an update, "
                "so there are no activations. That happens under no_grad, and where the gradients "
                f"come from torch.func or are set by hand. Call loss.backward(), {_OR_SILENCE}"
            )
        return (
            "no call of the model was seen, so there are no activations. Call it as model(x), "
            "compile the model rather than a function around it, and use DistributedDataParallel "
            f"rather than DataParallel; {_OR_SILENCE}"
        )

    def _never_called(self, sample: SampleBuilder) -> list[str]:
        unseen = [
            each
            for each in self._inventory.entries.values()
            if each.is_layer and not each.was_called and not _is_accounted_for(each)
        ]
        if not unseen or not sample.readings["activations"]:
            return []
        gradients = sample.readings.get("gradients", {})
        trained = {key[0] for key, each in gradients.items() if each["norm"] > 0}
        # A layer that only lends its weights to another, as a shared embedding does, lacks nothing.
        entries = self._inventory.entries.values()
        used = {key for each in entries if each.was_called for key in _weight_ids(each)}
        return [e.name for e in unseen if e.name in trained and not _weight_ids(e) <= used]


def _is_accounted_for(entry: Entry) -> bool:
    """Whether a layer around it stands for it, or its compiled or scripted code hides it."""
    around: Entry | None = entry
    while around is not None:
        module = around.module()
        is_opaque = around.compiled or module is None or internals.is_scripted(module)
        if is_opaque or (around is not entry and around.whole):
            return True
        around = around.parent
    return False


def _weight_ids(entry: Entry) -> set[int]:
    module = entry.module()
    return set() if module is None else set(map(id, module.parameters(recurse=False)))


@cache
def _say_targets_are_hidden() -> None:
    say(
        f"torch {torch.__version__} does not show what the loss function is given, so the "
        "targets are not logged, and the rules on outputs, targets and batch mixing find "
        "nothing. Upgrade torch to have them."
    )
