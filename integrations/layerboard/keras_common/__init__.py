"""Sampling a step of Keras's layers, losses and optimizers, whichever loop trains them."""

__all__: list[str] = []
