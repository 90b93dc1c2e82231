"""The statistics of CUDA tensors as Triton kernels, which read each tensor twice where it lies.

`jobs` describes a tensor to the `kernels`, and `launcher` runs them on many jobs at once. `batches`
gathers the jobs, and goes back to the plain path if that or the `self_check` fails.
"""

__all__: list[str] = []
