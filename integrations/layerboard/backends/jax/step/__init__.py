"""Seeing into a training step that the user has written, over pytrees, Flax and Optax.

`replay` traces the step while `taps` leave `marks` in it, and runs that trace in an `evaluation`.
`capture` chooses what the replay returns, and `sampler` fills a sample from that. `losses` and
`norms` are followed at every step.
"""

__all__: list[str] = []
