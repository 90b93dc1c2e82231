"""What adapters talk to: options, schedule, tags and run folders."""

__all__: list[str] = []
