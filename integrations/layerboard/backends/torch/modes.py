"""Which layers act otherwise in training."""

from typing import Any

import torch
from torch import nn

from layerboard.backends.torch.inventory import Entry

# In inference these take a fused path, with other rounding, unless a function mode is active.
FUSED_IN_INFERENCE = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
KINDS_WITH_MODES = frozenset({"dropout", "normalization", "recurrent", "attention"})


def may_be_fused(module: nn.Module, args: Any) -> bool:
    if module.training or not isinstance(module, FUSED_IN_INFERENCE):
        return False
    if not isinstance(module, nn.MultiheadAttention) or not torch.is_grad_enabled():
        return True
    return not any(getattr(e, "requires_grad", False) for e in (*args[:3], *module.parameters()))


def has_modes(entry: Entry, module: nn.Module) -> bool:
    own = vars(module)
    if entry.kind == "normalization":
        return bool(own.get("track_running_stats"))
    if isinstance(module, nn.RNNBase):
        return bool(module.dropout) and module.num_layers > 1
    if isinstance(module, nn.MultiheadAttention):
        return bool(module.dropout)
    rate = own.get("p", own.get("drop_prob")) if entry.kind == "dropout" else None
    return isinstance(rate, float) and rate > 0


def is_active_dropout(function: object, kwargs: dict[str, Any] | None) -> bool:
    """For a function mode, to which `F.dropout` and its kind pass their settings by keyword."""
    is_dropout = "dropout" in getattr(function, "__name__", "")
    return is_dropout and bool(kwargs and kwargs.get("training") and kwargs.get("p"))
