"""From an array to its statistics."""

__all__: list[str] = []
