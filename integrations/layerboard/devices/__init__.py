"""Measuring each array library's tensors where they lie.

Every module here has `to_numpy(tensor)` and a `Meter`, with these methods:

- `measure(tensor, unit_axis=None)` returns a `Reading` of the tensor as it is now. On an
  accelerator the reading stays empty until `collect`.
- `keep(weight)` returns a bounded copy of a weight, and `change(weight, kept)` the reading of its
  update since.
- `collect()` fills every reading made so far, with one transfer per device.
"""

__all__: list[str] = []
