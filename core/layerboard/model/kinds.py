"""The kinds of tensor that are logged.

A kind is declared here and nowhere else. The option `kinds`, tags, tables, the stored format and
the search for a NaN's origin all follow from `KINDS`.
"""

from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    """When in a training step a tensor gets its values. A NaN spreads in this order."""

    DATA = -1
    START = 0
    FORWARD = 1
    BACKWARD = 2
    UPDATE = 3


class Kind(NamedTuple):
    # Follows the tag of the parameter or the output that the tensor belongs to.
    suffix: str
    phase: Phase
    # Whether it is logged when the user does not pass `kinds`.
    is_default: bool = True
    # Whether each forward or backward pass has its own, so that those of one step are merged.
    is_per_pass: bool = False
    # The kind that `kinds` names to get this one, if it is no choice itself.
    goes_with: str = ""


# A new kind goes last: tables keep their rows in this order, after the activations.
KINDS = {
    "weights": Kind("", Phase.START),
    "activations": Kind("", Phase.FORWARD, is_per_pass=True),
    "gradients": Kind("/gradients", Phase.BACKWARD),
    "updates": Kind("/updates", Phase.UPDATE),
    "data": Kind("", Phase.DATA),
    "buffers": Kind("", Phase.START),
    "attention": Kind("", Phase.FORWARD, is_per_pass=True),
    "activation_gradients": Kind("/gradients", Phase.BACKWARD, is_default=False, is_per_pass=True),
    "optimizer_state": Kind("", Phase.UPDATE, is_default=False),
    "experts": Kind("", Phase.FORWARD, goes_with="activations"),
    "taps": Kind("", Phase.FORWARD, is_per_pass=True, goes_with="activations"),
}
CHOICES = tuple(name for name, kind in KINDS.items() if not kind.goes_with)
DEFAULT_KINDS = tuple(name for name in CHOICES if KINDS[name].is_default)
# These mean nothing in a step that the loss scaler skipped.
SCALED_KINDS = tuple(name for name, kind in KINDS.items() if kind.phase >= Phase.BACKWARD)

# What follows the layer in the tags of the kinds "attention" and "experts".
LOGITS, ENTROPY, SHARES = "attention_logits", "attention_entropy", "expert_shares"
