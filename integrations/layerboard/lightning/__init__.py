"""The lightning adapter."""
