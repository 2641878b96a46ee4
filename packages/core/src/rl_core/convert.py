"""Checking and converting what an env hands us."""

__all__: list[str] = []
