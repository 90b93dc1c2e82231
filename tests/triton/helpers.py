import numpy as np
import torch

from layerboard.backends.torch.meter import Meter

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def tensor_of(array):
    bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(DEVICE)


def measured(tensors, axes=None):
    """In place, and in as few launches as can be. A fallback to the plain path is an error."""
    meter = Meter()
    meter._notices.strict = True
    with meter.together():
        readings = list(map(meter.measure, tensors, axes or [None] * len(tensors)))
    assert not any(each._waiting or each._reduced for each in meter._batches.values())
    meter.collect()
    return readings
