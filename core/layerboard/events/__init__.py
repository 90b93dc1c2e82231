"""TensorBoard's event files: writing them and reading them back."""

__all__: list[str] = []
