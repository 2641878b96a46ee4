"""Transforms, which apply to any env."""
