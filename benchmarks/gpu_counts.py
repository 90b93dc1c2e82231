"""The launches and bytes of one sample on a GPU, counted on tensors that have only a shape.

The real `watch` runs on real models on the meta device. Only what needs values is replaced: the
kernels themselves, their self-check, and the download.
"""

import contextlib
import math
import tempfile
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.measure import report
from layerboard.backends.torch import internals, meter, streams
from layerboard.backends.torch.fused import jobs, launcher, self_check
from layerboard.backends.torch.fused.batches import FusedBatches
from layerboard.session.sample import SampleBuilder
from layerboard.stats.reading import Reading
from layerboard.torch import watch

KINDS = ["weights", "activations", "gradients", "updates"]
# Their first argument is hardly read, or not at all.
_PICKING = ("index_select", "gather", "new_", "_like")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self._known, self._depth = Counter(), {}, 0

    def around(self, function):
        def counted(*args, **kwargs):
            self._depth += 1
            try:
                with self if self._depth == 1 else contextlib.nullcontext():
                    return function(*args, **kwargs)
            finally:
                self._depth -= 1

        return counted

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.name(), kwargs or {}
        if operation.is_view or any(each in name for each in ("unsafe_view", "lift", "empty")):
            return operation(*args, **kwargs)
        # Working out a result's shape is slow, and the plain path repeats itself.
        key = name, repr(tree_map_only(torch.Tensor, _layout, (args, kwargs)))
        if key not in self._known:
            result = operation(*args, **kwargs)
            read = args[any(each in name for each in _PICKING) :]
            self._known[key] = result, sum(map(_bytes_of, tree_leaves((read, result))))
        result, moved = self._known[key]
        self.counts.update(launches=1, moved=moved)
        return result


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _bytes_of(tensor):
    if not isinstance(tensor, torch.Tensor):
        return 0
    lengths = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.element_size()


def count_sample(model, batch, is_fused):
    counting, measure, change, launch = (
        Counting(),
        meter.Meter.measure,
        meter.Meter.change,
        launcher.launch,
    )
    counts = counting.counts

    def measuring(self, tensor, axis=None):
        counts.update(tensors=1, bytes=_bytes_of(tensor))
        return measure(self, tensor, axis)

    def changing(*args):
        counts.update(tensors=1)
        return change(*args)

    def launching(group, variant):
        counts.update(launches=3, moved=2 * sum(_bytes_of(job.tensor) for job in group))
        return launch(group, variant)

    def job_for(tensor, axis, given, dtype):
        layout = jobs.layout_of(tuple(tensor.shape), tensor.stride(), axis)
        return launcher.Job(tensor, axis, given, layout, Reading(dtype))

    counted = [
        (meter.Meter, "measure", measuring),
        (meter.Meter, "change", changing),
        (meter.Meter, "keep", meter.Meter.keep),
        (meter.Meter, "collect", meter.Meter.collect),
        (FusedBatches, "launch_waiting", FusedBatches.launch_waiting),
        (internals, "norms", internals.norms),
    ]
    replaced = [
        (meter, "_plain", torch.Tensor.detach),
        (meter, "FUSED_DEVICES", ("meta",) * is_fused),
        (launcher, "job_for", job_for),
        (launcher, "launch", launching),
        (launcher, "run_kernels", lambda *_: None),
        (self_check, "check", lambda *_: None),
        (streams, "download", lambda tensor: np.ones(tensor.numel())),
        (SampleBuilder, "commit", lambda sample, *_: sample.collect()),
        *((owner, name, counting.around(function)) for owner, name, function in counted),
    ]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tokens = torch.zeros(batch, dtype=torch.long, device="meta")
    mask = torch.zeros(batch[0], 1, batch[1], batch[1], dtype=model.dtype, device="meta")
    with contextlib.ExitStack() as stack:
        for each in replaced:
            stack.enter_context(mock.patch.object(*each))
        # What else a step looks at, such as its loss, has no value here.
        stack.enter_context(warnings.catch_warnings(record=True))
        logdir = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(watch(model, optimizer, logdir=logdir, kinds=KINDS, every=1))
        optimizer.zero_grad()
        model(tokens, attention_mask=mask, use_cache=False).logits.sum().backward()
        optimizer.step()
        return counts.copy()


def models():
    with torch.device("meta"):
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
    return {"GPT-2 small, 8 x 1,024": (gpt, (8, 1024)), "Llama 7B, 1 x 4,096": (llama, (1, 4096))}


def main():
    for name, (model, batch) in models().items():
        fused, plain = (count_sample(model, batch, is_fused) for is_fused in (True, False))
        report(f"{name}: a sample", f"{fused['tensors']:,} tensors, {fused['bytes'] / 1e9:.1f} GB")
        for path, counts in (("plain", plain), ("fused", fused)):
            each, reads = counts["launches"] / counts["tensors"], counts["moved"] / counts["bytes"]
            for figure, ratio in (
                (f"{counts['launches']:,} launches, {each:.1f} a tensor", each),
                (f"{counts['moved'] / 1e9:,.1f} GB moved, {reads:.1f} reads", reads),
            ):
                report(f"{name}: {path}", figure, *(("<= 3", ratio <= 3) * (counts is fused)))


if __name__ == "__main__":
    main()
