"""On torch, a hook on each output is given its gradient."""

from functools import partial
from typing import Any

import torch

from layerboard.backends.device.attention import Library
from layerboard.backends.torch.ops import wide
from layerboard.keras_common.probe import Probe, Receiver


class TorchProbe(Probe):
    softmaxes = ((torch, "softmax"), (torch.nn.functional, "softmax"))
    top_ks = ((torch, "topk"), (torch.Tensor, "topk"))
    argmaxes = ((torch, "argmax"), (torch.Tensor, "argmax"))

    def library(self, like: Any) -> Library:
        arange = partial(torch.arange, device=like.device)
        return Library(torch, torch.Tensor.size, lambda each: each.to(wide(each.dtype)), arange)

    def detached(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            value = self._watched.library.ops.convert_to_tensor(value)
        return value.detach()

    def follow(self, layer: str, output: Any, receive: Receiver | None) -> None:
        # A hook on a leaf, such as a weight that a layer returns, would outlive the step.
        if receive and output.grad_fn:
            output.register_hook(partial(_on_gradient, receive))


def _on_gradient(receive: Receiver, gradient: torch.Tensor | None) -> None:
    # A pass that builds a graph, as for a gradient penalty, is a part of the loss.
    if gradient is not None and not torch.is_grad_enabled():
        receive(gradient, None)
