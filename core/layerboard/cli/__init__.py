"""The cli."""

__all__: list[str] = []
