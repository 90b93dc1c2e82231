"""Measuring each array library's tensors where they lie.

`torch`, `tensorflow` and `jax` each have `to_numpy(tensor)` and a `Meter`, whose methods
`meter.BaseMeter` describes. A tensor in host memory goes to the core at once. One on an accelerator
goes to `batches`, which takes `copies` of it and runs the arithmetic of `reduction` on them, all
through the library's `Ops`.
"""

__all__: list[str] = []
