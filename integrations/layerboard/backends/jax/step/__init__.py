"""Seeing into a training step that the user has written, over pytrees, Flax and Optax.

`replay` traces the step with the `taps` on. `capture` chooses from that `trace` what the replay
returns, and `sampler` fills a sample from it. `losses` and `norms` are followed at every step.
"""

__all__: list[str] = []
