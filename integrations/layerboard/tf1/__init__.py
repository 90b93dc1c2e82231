"""The tf1 adapter."""
