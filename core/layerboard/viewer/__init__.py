"""The viewer."""

__all__: list[str] = []
