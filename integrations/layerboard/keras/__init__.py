"""The keras adapter."""
