"""Rules that turn stored statistics into findings."""

__all__: list[str] = []
