"""Seeing into a loop with a `GradientTape`, which calls its layers and optimizers by itself."""

__all__: list[str] = []
